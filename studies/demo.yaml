# `make demo` runs this study on simulated GPUs, so it needs no GPU, no vLLM and no download.
# The traffic has long prompts and short answers, as in retrieval-augmented chat. With vLLM's
# defaults a new prompt is read in one step, which stalls every answer in progress.

experiment:
  seed: 1

engine: {kind: simulated, gpu: H100, count: 2}

# No flag is fixed, so the baseline has vLLM's own defaults for the card.
server:
  model: Qwen/Qwen3-8B

workload:
  prompt_tokens: 3072
  output_tokens: 96
  load: capacity # each configuration is scored at the highest rate that it carries inside the SLO

slo:
  ttft: 2s
  tpot: 30ms

tune:
  max-num-batched-tokens: {values: [256, 384, 512, 640, 768, 1024, 2048, 4096, 8192], log: true}
  max-num-seqs: {values: [8, 16, 32, 64, 128, 256], log: true}
  gpu-memory-utilization: {values: [0.3, 0.6, 0.9]}

optimization:
  trials: 30

benchmark:
  racing: false # simulated time is free, so all 30 trials are measured in full

execution:
  mode: local_parallel # one worker for each of the two GPUs

hardware:
  price_per_gpu_hour: 3.0
