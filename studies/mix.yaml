# Chat and batch work on one server. Each class is judged by its own slo, and a load holds only
# while both do. The report shows each class, and names the one that gives way first.

experiment:
  seed: 1

engine: {kind: simulated, gpu: H100}   # remove this line to tune a real server

server:
  model: Qwen/Qwen3-8B
  max-model-len: 32768

workload:
  # A class takes any of a workload's keys, so it may be a `trace` or a `dataset` too.
  mix:
    - name: chat
      share: 0.8              # of the requests
      prompt_tokens: {median: 600, p95: 2500}
      output_tokens: {median: 150, p95: 500}
      slo: {ttft: 500ms, tpot: 30ms}
    - name: summaries
      share: 0.2
      prompt_tokens: {mean: 8000, stdev: 3000, max: 24000}
      output_tokens: 200
      slo: {e2e: 30s}         # nobody watches these stream
  load: capacity              # the requests a second of both classes together

tune:
  max-num-batched-tokens: {values: [512, 1024, 2048, 8192], log: true}
  # The most that one prompt may take of a step, so that a chat can pass a document.
  long-prefill-token-threshold: {values: [0, 512]}

optimization:
  trials: 6
