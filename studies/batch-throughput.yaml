# A batch job, with nobody waiting for a reply. The study looks for the most tokens a second at
# which requests still end before the client's timeout.

server:
  model: Qwen/Qwen3-8B
  max-model-len: 4096

workload:
  prompt_tokens: 2048
  output_tokens: 512
  load: {concurrency: 512}    # enough streams that the server always has work
  requests: 2048

tune:
  max-num-seqs: {min: 64, max: 512, log: true}                  # 64, 128, 256, 512
  max-num-batched-tokens: {min: 4096, max: 16384, step: 4096}   # both ends are included
  gpu-memory-utilization: {min: 0.85, max: 0.95, step: 0.05}

optimization:
  maximize: output_tokens_per_second
  constraints:
    - {metric: end_to_end_latency_ms, statistic: p99, max: 240s}
  trials: 16

benchmark:
  # By default one failed request disqualifies a trial. A batch job retries a few.
  max_failure_percentage: 0.5
