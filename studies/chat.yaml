# An interactive chat service on one GPU: how many requests a second can it carry while replies
# begin within half a second and stream faster than anyone reads?

server:
  model: Qwen/Qwen3-8B
  max-model-len: 8192

workload:
  prompt_tokens: 1024         # the whole prompt, system prompt included
  shared_prefix_tokens: 512   # the system prompt, which the prefix cache can serve
  output_tokens: 256
  load: capacity              # each trial is scored at the highest rate that meets the slo

slo:
  ttft: 500ms
  tpot: 50ms
  attainment: 0.95            # the share of requests that must meet both limits

# The planner proposes the space for this model, card and workload.
# `optiserve validate` shows it, with a reason for each setting.
tune: auto

optimization:
  budget: 1h                  # finalist reruns are inside it, and the study may well end sooner

hardware:
  price_per_gpu_hour: 2.50    # put in your own, for the cost of a million tokens in the report
