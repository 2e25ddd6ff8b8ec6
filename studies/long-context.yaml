# Retrieval-augmented answers: long prompts and short replies. Prefill and the KV cache are the
# limits, so the token budget and the cache's data type are what is worth tuning.

server:
  model: Qwen/Qwen3-8B
  max-model-len: 32768

benchmark:
  # A trial's goodput is the geometric mean of these two, so neither size outweighs the other.
  runs:
    - name: few-passages
      workload: {prompt_tokens: 4096, output_tokens: 256, load: capacity}
    - name: many-passages
      workload: {prompt_tokens: 16384, output_tokens: 256, load: capacity}

slo:
  ttft: 4s
  tpot: 80ms

tune:
  # A large budget shortens the wait for a first token; a small one steadies the other streams.
  max-num-batched-tokens: {min: 2048, max: 32768, log: true}
  # The most that one prompt may take of a step, so that short prompts can pass a long one.
  long-prefill-token-threshold: {values: [0, 2048, 8192]}
  max-num-seqs: {values: [16, 32, 64, 128]}
  # FP8 doubles the tokens that fit, and can change the replies.
  kv-cache-dtype: {values: [auto, fp8]}

optimization:
  trials: 24

# A finalist with an FP8 cache must continue these prompts as the baseline does, or it cannot win.
# Use prompts from your own traffic, and add `command:` to run your own evaluation too.
quality:
  prompts:
    - "The lease began on 3 March 2021 and runs for five years. It therefore ends on"
    - "Revenue was 120 in the first quarter and 150 in the second. In percent, it grew by"
    - "Backups run nightly and are kept for 30 days. A file deleted 45 days ago is"
    - "Ana is taller than Ben, and Ben is taller than Cy. The shortest of the three is"
  max_tokens: 48
