# `make demo` runs this study on a simulated H100, so it needs no GPU, no vLLM and no download.
# The traffic has long prompts and short answers, as in retrieval-augmented chat. With vLLM's
# defaults a new prompt is read in one step, which stalls every answer in progress.
server: {model: Qwen/Qwen3-8B}
workload: {prompt_tokens: 3072, output_tokens: 96}
slo: {ttft: 2s, tpot: 30ms}
tune: auto

# Without these two lines, the same study runs on your own GPU.
engine: {kind: simulated, gpu: H100}
experiment: {seed: 1}
