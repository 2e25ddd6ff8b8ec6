# `make study` runs this where there is an NVIDIA GPU, which needs 16 GB or more. The traffic is
# questions about retrieved documents. The model is a download of 8 GB, and needs no access token.
server:
  model: Qwen/Qwen3-4B
  max-model-len: 4096

workload:
  prompt_tokens: 2048
  output_tokens: 128
  load: capacity # each trial is scored at the highest rate that meets the slo, whatever the card

slo: {ttft: 2s, tpot: 80ms}

# The planner proposes the space for the card that it finds.
tune: auto

optimization: {budget: 90m} # this includes the finalists' reruns
