"""The studies whose runs are kept, and a driver that stops one at a chosen launch.

As a program: `studies.py FILE SIGNAL LAUNCH`. It is run by `record.py`, under the released code.
"""

import os
import signal
import sys
import time

SECRET = {"SERVICE_TOKEN": "tok-4f9c2b7e81d05a36"}

_SIMULATED = """\
engine: {kind: simulated, gpu: H100, count: 2}
server: {model: Qwen/Qwen3-8B, max-num-seqs: 4}
"""

CAPACITY = f"""\
experiment: {{seed: 7}}
{_SIMULATED}\
workload: {{prompt_tokens: 2048, output_tokens: 256, load: capacity}}
slo: {{ttft: 2s, tpot: 50ms}}
tune: {{max-num-seqs: [8]}}
benchmark: {{repeats: 1}}
optimization: {{budget: 30m, trials: 1}}
analysis: {{finalist_validation: {{top_k: 1, rounds: 1}}, drift_threshold: 0.5}}
"""

UNSEEDED = f"""\
{_SIMULATED}\
env: {{SERVICE_TOKEN: {SECRET["SERVICE_TOKEN"]}}}
workload: {{prompt_tokens: 256, output_tokens: 16, requests: 32, load: {{concurrency: 16}}}}
slo: {{ttft: 5s, tpot: 100ms}}
tune:
  max-num-seqs: {{min: 8, max: 32, step: 8}}
  enable-prefix-caching: [true, false]
tune_env: {{VLLM_USE_FLASHINFER_SAMPLER: ["0", "1"]}}
benchmark: {{repeats: 2}}
optimization: {{trials: 5}}
analysis: {{finalist_validation: {{top_k: 1}}}}
execution: {{mode: local_parallel}}
"""

PLANNED = f"""\
experiment: {{seed: 3}}
{_SIMULATED}\
workload: {{prompt_tokens: 256, output_tokens: 16, requests: 32, load: {{concurrency: 16}}}}
slo: {{ttft: 5s, tpot: 100ms}}
tune: {{auto: true, max-num-seqs: [8, 16]}}
benchmark: {{repeats: 2}}
optimization: {{trials: 3}}
analysis: {{finalist_validation: {{top_k: 1}}}}
"""

REAL = """\
experiment: {seed: 1}
server:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max-model-len: 1024
  dtype: float32
  enforce-eager: true
  distributed-executor-backend: uni
env: {VLLM_CPU_KVCACHE_SPACE: "1"}
workload: {prompt_tokens: 32, output_tokens: 8, requests: 8, load: {concurrency: 4}}
slo: {ttft: 60s, tpot: 10s}
tune: {max-num-seqs: [2]}
benchmark: {repeats: 1}
analysis: {finalist_validation: {top_k: 1, rounds: 1}}
"""

# Each kept run: its study, the signal that stops it and at which launch, and the kept run that
# it goes on from.
KEPT = {
    "real-interrupted": (REAL, signal.SIGINT, 4, None),
    "real": (REAL, 0, 0, "real-interrupted"),
    "capacity": (CAPACITY, 0, 0, None),
    "killed-in-search": (UNSEEDED, signal.SIGKILL, 5, None),
    "interrupted-in-finalists": (PLANNED, signal.SIGINT, 6, None),
}


def drive(file, stop_signal, launch):
    import optiserve
    from optiserve.study.observer import Observer

    class Stop(Observer):
        launches = 0

        def started(self, worker, trial):
            self.launches += 1
            if self.launches == launch:
                os.kill(os.getpid(), stop_signal)
                time.sleep(2)  # a simulated trial would be over before the signal is handled

    print(optiserve.__file__, flush=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        print(optiserve.run_study(file, observer=Stop()))
    except KeyboardInterrupt:
        print("Interrupted.")


if __name__ == "__main__":
    drive(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
