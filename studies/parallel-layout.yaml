# How to lay a large model over four GPUs: tensor parallel, pipeline parallel, or both?
# A trial takes TP x PP GPUs, and layouts that need more than four are left out.

server:
  model: Qwen/Qwen3-32B
  max-model-len: 8192
  tensor-parallel-size: 4     # the baseline; each trial overrides it

workload:
  prompt_tokens: 2048
  output_tokens: 256
  load: capacity

slo:
  ttft: 1s
  tpot: 50ms

tune:
  tensor-parallel-size: {values: [1, 2, 4]}
  pipeline-parallel-size:
    values: [1, 2]
    when: {tensor-parallel-size: [1, 2]}
  max-num-batched-tokens: {values: [2048, 8192]}

optimization:
  # More GPUs nearly always serve more, so the layouts are compared by what each GPU serves.
  maximize: goodput_per_gpu
  sampler: grid

execution:
  mode: local_parallel
  gpu_allocation:
    workers:
      - {name: node, devices: [0, 1, 2, 3]}
