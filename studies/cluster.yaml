# A large search on an existing Ray cluster. Each trial keeps its GPUs on one node, the nodes need
# no shared disk, and a lost node's trial is run again elsewhere.

experiment:
  name: qwen3-32b-cluster
  seed: 1

server:
  model: Qwen/Qwen3-32B
  max-model-len: 8192
  tensor-parallel-size: 2

workload:
  prompt_tokens: 1024
  output_tokens: 256

slo:
  ttft: 800ms
  tpot: 50ms

# The planner proposes the search space, and the entry beside `auto` is added to it.
tune:
  auto: true
  max-num-seqs: {min: 32, max: 512, log: true}

optimization:
  trials: 80
  budget: 6h
  # SQLite in the run folder is the default. To share the study, name a database. Its password
  # can come from PGPASSWORD, and is written to no file.
  # storage: postgresql+psycopg://optiserve@localhost/studies

execution:
  mode: cluster
  address: ${RAY_ADDRESS:-auto}   # auto: the cluster that this machine has joined
  max_parallel_trials: 8
  gpu_allocation:
    gpus_per_trial: 2

timeouts:
  startup: 20m
