# Agents send their whole history again after each tool call, so nearly every prompt token can
# come from the prefix cache, for as long as the cache holds the session.
# `optiserve traffic studies/data/made-up-agents.jsonl` describes the sessions.

experiment:
  seed: 1

engine: {kind: simulated, gpu: L40S}   # remove this line to tune a real server

server:
  model: Qwen/Qwen3-8B
  max-model-len: 32768

workload:
  # These sessions are made up. Put in your own, as one file or as a folder with a file for each.
  # Prompts share exactly the recorded blocks, and each turn waits for the reply before it.
  trace: data/made-up-agents.jsonl
  load: capacity              # more sessions start, and each keeps its own pauses

slo:
  ttft: 2s
  tpot: 60ms

tune:
  # FP8 keeps twice as many sessions through their pauses. It can change the replies, so on a real
  # server give `quality` some prompts of your own, as long-context.yaml does.
  kv-cache-dtype: {values: [auto, fp8]}
  # A session that was evicted is read again in full, in steps of this size.
  max-num-batched-tokens: {values: [512, 1024, 4096], log: true}

optimization:
  trials: 5
