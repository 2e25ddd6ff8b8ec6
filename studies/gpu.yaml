# `make study` where there is an NVIDIA GPU: questions about retrieved documents, on one card of
# 16 GB or more. The model needs no access token, and is a download of 8 GB.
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

optimization: {budget: 90m} # the finalists' reruns are inside it
