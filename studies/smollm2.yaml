# `make study`: a real study that is small enough for two CPU cores, and runs on a GPU as it is.
server:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max-model-len: 1024
  # Few CPUs compute bfloat16 natively, and compiling takes them minutes for every launch.
  # On a GPU, remove both lines.
  dtype: float32
  enforce-eager: true
  distributed-executor-backend: uni # one process fewer to start; already the default on one GPU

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
