# Chat as people really use it: most messages are short, a few are very long, and each turn
# carries the conversation so far. The long ones decide how much a server can carry.
# `optiserve traffic studies/long-tailed-chat.yaml` shows the lengths that come of this.

experiment:
  seed: 1

engine: {kind: simulated, gpu: H100}   # remove this line to tune a real server

server:
  model: Qwen/Qwen3-8B
  max-model-len: 32768        # a turn that would pass this is left out, and counted

workload:
  # Log-normal lengths. `optiserve traffic http://HOST:8000` fits them to a running vLLM.
  prompt_tokens: {median: 900, p95: 5000, max: 16000}   # with the system prompt
  output_tokens: {median: 150, p95: 600, max: 2000}
  shared_prefix_tokens: 400   # the system prompt, which the prefix cache can serve
  prefix_groups: 8            # eight products, each with a system prompt of its own
  turns: {median: 2, p95: 6, max: 10}
  think_time: {median: 8s, p95: 30s}   # from the end of a reply to the next message
  burstiness: 0.7             # 1 is Poisson, and less is burstier
  load: capacity              # each trial is scored at the highest rate that meets the slo

slo:
  ttft: 1s
  tpot: 30ms

tune:
  # A large budget reads a long prompt sooner; a small one steadies the replies under way.
  max-num-batched-tokens: {values: [512, 1024, 2048, 8192], log: true}
  # The most that one prompt may take of a step, so that short prompts can pass a long one.
  long-prefill-token-threshold: {values: [0, 512]}

optimization:
  trials: 6
