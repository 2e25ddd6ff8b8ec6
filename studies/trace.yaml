# Tunes on a request log, with its own lengths and bursts: how much more of this very traffic
# can one GPU carry? `optiserve traffic studies/data/made-up-log.csv` describes the log.

experiment:
  seed: 1

engine: {kind: simulated, gpu: H100}   # remove this line to tune a real server

server:
  model: Qwen/Qwen3-8B
  max-model-len: 16384        # longer requests are left out, and counted

workload:
  # This log is made up. Put in your own: CSV, JSON Lines or Parquet, with a time and two token
  # counts for each request. A relative path starts at this file's folder.
  trace: data/made-up-log.csv
  load: capacity              # speeds the log up, bursts and all; {scale: 2} would fix twice its rate

slo:
  ttft: 2s
  tpot: 20ms

tune:
  # In a burst, a large budget clears the queue sooner, and stalls the replies under way.
  max-num-batched-tokens: {values: [256, 512, 1024, 2048, 4096], log: true}

optimization:
  trials: 5
