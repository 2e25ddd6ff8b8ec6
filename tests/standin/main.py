"""The stand-in's commands. It needs the standard library alone."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

from tests.standin import faults, flags, journal

START_FAILURES = {
    "crash": "RuntimeError: the stand-in was told to crash",
    "oom_at_start": "ValueError: No available memory for the cache blocks.",
    "address_in_use": "OSError: [Errno 98] Address already in use",
}


def main():
    argv = sys.argv[1:]
    if argv in (["--version"], ["-v"]):
        print(os.environ.get("STANDIN_VERSION", "0.35.0"))
    elif argv[:2] == ["bench", "serve"]:
        from tests.standin import bench

        bench.main(argv[2:])
    elif argv[:1] != ["serve"]:
        print(f"vllm: error: invalid choice: {argv}", file=sys.stderr)
        sys.exit(2)
    elif any(word.startswith("--help") for word in argv):
        journal.note("help")
        print(flags.serve_parser().format_help())
    else:
        serve(argv)


def serve(argv):
    given = {}
    try:
        given = flags.parse(argv[1:])
    finally:
        devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        kept = ("VLLM_", "CUDA_", "OMP_", "STANDIN_", "PATH", "HOME")
        journal.note(
            "launch",
            argv=argv,
            flags=given,
            devices=devices.split(",") if devices else [],
            port=given.get("port", 8000),
            env={name: value for name, value in os.environ.items() if name.startswith(kept)},
            cores=sorted(os.sched_getaffinity(0)),
        )
    launchers = [entry["pid"] for entry in journal.read("launch")]
    staged = faults.staged({**given, "launch": launchers.index(os.getpid()) + 1})
    engine = start_child("engine", stubborn="stubborn_engine" in staged)

    from tests.standin import server

    def end(status):
        os.kill(engine, signal.SIGTERM)
        journal.note("exit", status=status)
        os._exit(status)

    def die(line):
        server.log("Traceback (most recent call last):", "ERROR")
        server.log(line, "ERROR")
        end(1)

    stubborn = "stubborn_server" in staged
    signal.signal(signal.SIGTERM, signal.SIG_IGN if stubborn else lambda *_: end(0))
    server.log(f"vLLM API server version {os.environ.get('STANDIN_VERSION', '0.35.0')}")
    read = {name.replace("-", "_"): value for name, value in given.items()}
    read.pop("api_key", None)
    server.log(f"non-default args: {read}")
    if path := os.environ.get("STANDIN_SAYS"):
        with Path(path).open() as file:
            shutil.copyfileobj(file, sys.stdout)
        sys.stdout.flush()
    time.sleep(float(os.environ.get("STANDIN_STARTUP", "0")))
    if "slow_start" in staged:
        time.sleep(float(staged["slow_start"] or 900))
    if cause := start_failure(given, staged, devices):
        server.log("Traceback (most recent call last):", "ERROR")
        server.log(cause, "ERROR")
        print("RuntimeError: Engine core initialization failed. See root cause above.", flush=True)
        end(1)
    try:
        server.Server(given, staged, die).run()
    except OSError as error:
        die(f"OSError: [Errno {error.errno}] {os.strerror(error.errno)}")


def start_failure(given, staged, devices):
    for name, line in START_FAILURES.items():
        if name in staged:
            return staged[name] or line
    seats, budget = given.get("max-num-seqs", 1), given.get("max-num-batched-tokens", 1 << 30)
    if budget < seats:
        return (
            f"ValueError: max_num_batched_tokens ({budget}) must be greater than or equal to "
            f"max_num_seqs ({seats})."
        )
    world = 1
    for kind in ("tensor", "pipeline", "data"):
        world *= given.get(f"{kind}-parallel-size", 1)
    if devices and world > (count := len(devices.split(","))):
        return (
            f"ValueError: World size ({world}) is larger than the number of available GPUs "
            f"({count}) in this node."
        )
    return None


def start_child(event, stubborn):
    """Fork a process that idles, whatever becomes of its parent, and return its pid."""
    parent = os.getpid()
    started, tell = os.pipe()
    if pid := os.fork():
        os.read(started, 1)
        return pid
    if stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    journal.note(event, server=parent)
    os.write(tell, b".")
    time.sleep(900)
    os._exit(0)
