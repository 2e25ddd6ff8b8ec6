"""Study files with every documented key, and command lines with every option."""

import json
import shlex

QUICK = """\
experiment: {name: quick, seed: 1}
engine: {kind: simulated, gpu: H100}
server: {model: Qwen/Qwen3-8B, max-num-seqs: 4}
workload: {prompt_tokens: 128, output_tokens: 8, requests: 32, load: {concurrency: 16}}
slo: {ttft: 5s, tpot: 100ms}
tune: {max-num-seqs: [8, 16]}
tune_env: {VLLM_USE_FLASHINFER_SAMPLER: ["0"]}
benchmark: {repeats: 2}
analysis: {finalist_validation: {top_k: 1}}
"""

HOPELESS = """\
engine: {kind: simulated, gpu: H100}
server: {model: Qwen/Qwen3-8B}
workload: {prompt_tokens: 128, output_tokens: 8, requests: 32, load: {concurrency: 16}}
slo: {ttft: 1ms}
"""

EVERY_KEY = {
    "one-machine.yaml": """\
schema_version: 1
experiment: {name: every-key, output_dir: results, seed: 5}
server: {model: org/model, config: native.yaml, tp: 1, lora-modules: [sql=org/sql]}
env: {VLLM_LOGGING_LEVEL: INFO}
tune:
  max-num-seqs: {values: [64, 128], reason: A note.}
  gpu-memory-utilization: {min: 0.8, max: 0.95, step: 0.05}
  max-num-batched-tokens: {min: 1024, max: 16384, log: true}
  enable-chunked-prefill: [true, false]
  long-prefill-token-threshold: {values: [0, 2048], when: {enable-chunked-prefill: true}}
tune_env: {VLLM_USE_FLASHINFER_SAMPLER: ["0", "1"]}
workload:
  prompt_tokens: 512
  output_tokens: 64
  shared_prefix_tokens: 128
  adapters: [sql]
  load: {rate: 4}
  requests: 100
slo: {ttft: 500ms, tpot: 50ms, e2e: 1m, attainment: 90%}
benchmark:
  engine: guidellm
  repeats: 4
  min_repeats: 2
  warmup_repeats: 1
  max_failure_percentage: 2
  racing: false
  adaptive_repeats: {minimum_relative_score: 0.6}
optimization:
  objectives:
    - {metric: goodput, direction: maximize}
    - {metric: time_to_first_token_ms, statistic: p95, maximize: false}
    - {metric: end_to_end_latency_ms, percentile: 99}
  constraints:
    - {metric: time_per_output_token_ms, statistic: p99, max: 200ms}
    - {metric: time_to_first_token_ms, percentile: 50, max: 100}
    - {metric: requests_per_second, min: 2 req/s}
  sampler: nsga2
  trials: 12
  budget: 1h30m
  storage: postgresql://tuner@localhost/studies
  warm_start: [earlier]
baseline: {enabled: true}
analysis:
  finalist_validation: {top_k: 3, rounds: 3, repeats: 2}
  drift_threshold: 0.1
  llm_summary: {model: any}
execution:
  mode: local_parallel
  max_parallel_trials: 2
  gpu_allocation:
    strategy: explicit
    allow_sharing: false
    workers: [{name: a, devices: [0]}, {name: b, devices: [1]}]
  ports: {min: 8100, max: 8199}
  host: 127.0.0.1
  health_path: /health
  shutdown_grace: 5s
  drain_grace: 6s
  retry: {max_attempts: 2}
  vllm_command: [serve-in-a-box, vllm]
  stop_command: [stop-the-box]
engine: {kind: vllm}
quality: {allow_lossy: true, prompts: [Hello], max_tokens: 16, command: [evaluate], timeout: 5m}
hardware: {price_per_gpu_hour: 2.5}
timeouts: {startup: 10m, benchmark: 20m}
logging: {level: debug}
""",
    "cluster.yaml": """\
server: {model: org/model}
tune: {max-num-seqs: [64, 128]}
benchmark:
  accept_any_request_failures: true
  runs:
    - name: prompts
      workload: {dataset: prompts.jsonl, output_tokens: 16, load: {concurrency: 4}}
      request_format: /v1/chat/completions
      temperature: 0.5
    - name: own-options
      profile: {kind: concurrent, streams: 2}
      constraints: [{kind: max_requests, count: 8}]
      data: [{kind: synthetic_text, prompt_tokens: 32, output_tokens: 16}]
optimization: {objective: {metric: output_tokens_per_second}}
baseline: {enabled: false}
analysis: {finalist_validation: false}
execution:
  mode: cluster
  address: 127.0.0.1:6379
  gpu_allocation: {workers: [{name: a, devices: [0], node: first}]}
""",
    "vllm-bench.yaml": """\
server: {model: org/model}
tune: {max-num-seqs: [64, 128]}
benchmark:
  engine: vllm
  runs: [{name: random, args: {dataset-name: random, num-prompts: 8}}]
optimization: {maximize: total_tokens_per_second}
execution: {mode: local_parallel, gpu_allocation: {gpus_per_trial: 1}}
""",
    "automatic.yaml": """\
engine: {kind: simulated, gpu: H100, count: 2}
server: {model: Qwen/Qwen3-8B}
optimization: {mode: auto, calibration: {max_concurrency: 64}}
""",
    "four-lines.yaml": """\
server: {model: Qwen/Qwen3-8B}
workload: {prompt_tokens: 1024, output_tokens: 256}
slo: {ttft: 500ms, tpot: 50ms}
tune: auto
""",
}

FIRST_STUDY = "study quick.yaml"
_PLAN = "plan --model Qwen/Qwen3-8B --gpu H100"
_TRAFFIC = "--prompt-tokens 128 --output-tokens 16"

# In order: later lines use what earlier ones made.
CALLS = [
    "--version",
    "-h",
    f"init new.yaml --model Qwen/Qwen3-8B --gpu H100 --gpus 1 {_TRAFFIC}",
    "init new.yaml --model Qwen/Qwen3-8B --gpu H100",
    "init new.yaml --force --gpu H100 --from 'vllm serve Qwen/Qwen3-8B --max-num-seqs 8'",
    "plan quick.yaml",
    f"{_PLAN} --gpu-memory 79 --vllm-version 0.35.0 --set max-num-seqs=8 --json",
    f"{_PLAN} {_TRAFFIC} --concurrency 4 --json",
    f"{_PLAN} --gpu-memory 10 --json",
    f"{_PLAN} --measure",
    "validate quick.yaml",
    "validate quick.yaml --json",
    "validate misspelt.yaml",
    FIRST_STUDY,
    "study quick.yaml --resume runs/quick",
    "study hopeless.yaml --new",
    "study quick.yaml --resume runs/hopeless",
    "study misspelt.yaml",
    "study",
    "report runs/quick --ttft 1s --tpot none --e2e 9s --attainment 90% -o looser",
    "report looser --max-failure-percentage 1 --min-repeats 1 --output loosest",
    "report absent",
    "export runs/quick --format vllm-config --trial 1 -o first.yaml",
    "export runs/quick/latest --output command.txt",
    "export runs/quick --format helm-chart",
    "export runs/hopeless",
    "dashboard runs/quick --port 0 --storage sqlite:///absent.db",
    "replay runs/quick/latest/results.csv --maximize score --sampler grid",
    "replay table.csv --params a,b --maximize speed --trials 2 --seeds 2 --noise 0.01 "
    "--warm-start table.csv --json",
    "replay table.csv --params a,b --maximize absent",
]

words = shlex.split


def write_files(folder):
    (folder / "earlier").mkdir(parents=True)
    files = {
        **EVERY_KEY,
        "quick.yaml": QUICK,
        "hopeless.yaml": HOPELESS,
        "misspelt.yaml": QUICK.replace("slo:", "sol:"),
        "native.yaml": "max-model-len: 4096\n",
        "prompts.jsonl": json.dumps({"prompt": "Name three rivers."}) + "\n",
        "table.csv": "a,b,speed\n1,1,10\n1,2,12\n2,1,15\n2,2,19\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
