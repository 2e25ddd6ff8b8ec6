# Some of vLLM's choices are made by environment variables. `tune_env` searches them as `tune`
# searches flags, and the exported deployment carries the winner's.

server:
  model: Qwen/Qwen3-8B
  max-model-len: 4096

# For every trial, over your own environment. Values are text, so quote them.
env:
  VLLM_LOG_STATS_INTERVAL: "5"

tune_env:
  VLLM_USE_FLASHINFER_SAMPLER: {values: ["0", "1"]}
  OMP_NUM_THREADS: {values: [1, 4]}

tune:
  async-scheduling: {values: [true, false]}   # false becomes --no-async-scheduling

# GuideLLM's own options pass through, for a load that `workload` cannot describe.
benchmark:
  runs:
    - name: mixed-lengths
      request_format: /v1/chat/completions
      profile: {kind: concurrent, streams: [16, 64]}
      constraints:
        - {kind: max_duration, seconds: 1m}
      data:
        - {kind: synthetic_text, prompt_tokens: 512, prompt_tokens_stdev: 128, output_tokens: 256}

slo:
  ttft: 1s
  tpot: 40ms

optimization:
  # Change one setting at a time from the baseline, to see what each of them is worth.
  sampler: one_at_a_time
