# One base model that serves several LoRA adapters. Each adapter slot costs memory that the
# KV cache would have had; too few slots make requests wait while adapters are swapped.

server:
  model: Qwen/Qwen3-8B
  max-model-len: 4096
  enable-lora: true
  max-lora-rank: 16           # the largest rank among your adapters
  max-cpu-loras: 4
  # Set ADAPTERS to the folder that holds them.
  lora-modules:
    - support=${ADAPTERS:-/srv/adapters}/support
    - sales=${ADAPTERS:-/srv/adapters}/sales
    - legal=${ADAPTERS:-/srv/adapters}/legal
    - sql=${ADAPTERS:-/srv/adapters}/sql

workload:
  prompt_tokens: 512
  output_tokens: 128
  adapters: [support, sales, legal, sql]   # requests go to these in turn, not to the base model
  load: capacity

slo:
  ttft: 500ms
  tpot: 50ms

tune:
  max-loras: {values: [1, 2, 4]}
  max-num-seqs: {values: [64, 128, 256]}
  max-num-batched-tokens: {values: [2048, 4096, 8192]}

optimization:
  trials: 12
