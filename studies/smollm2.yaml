# `make study` runs this where there is no GPU. It tunes real vLLM, and fits on two CPU cores.
server:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max-model-len: 1024
  # Few CPUs compute bfloat16 natively, and compiling takes them minutes for every launch.
  dtype: float32
  enforce-eager: true
  distributed-executor-backend: uni # one process fewer to start

env:
  VLLM_CPU_KVCACHE_SPACE: 1 # GiB; the CPU build would take nearly all memory

workload:
  prompt_tokens: 64
  output_tokens: 16
  requests: 24
  load: {concurrency: 8}

slo: {ttft: 10s, tpot: 1s}

# The baseline keeps vLLM's own defaults for these.
tune:
  max-num-batched-tokens: {values: [128, 256]}
  max-num-seqs: {values: [4, 8]}

optimization: {sampler: tpe, trials: 3}
benchmark: {repeats: 2}
analysis:
  finalist_validation: {top_k: 1}
