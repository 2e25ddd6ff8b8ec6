import os
import queue
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from optiserve.processes.process import Process

# A parent, a child that ignores SIGTERM, and a daemon: in a session of its own, its parent gone.
FAMILY = """
import os, signal, time
def stay():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(120)
    os._exit(0)
if not os.fork():
    stay()
if not os.fork():
    os.setsid()
    os._exit(0) if os.fork() else stay()
os.wait()
os.write(1, b"%d\\n" % os.getpid())
time.sleep(120)
"""


def python(code):
    return [sys.executable, "-S", "-c", code]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def family():
    lines = queue.Queue()
    with Process(python(FAMILY), os.environ, lines.put, grace=0.1) as process:
        yield process, sorted(int(lines.get(timeout=60)) for _ in range(3))


def test_output_and_status_are_delivered(tmp_path):
    code = "import os; os.write(1, b'a\\rb\\n'); os.write(2, os.getcwdb() + b'\\xff'); exit(3)"
    lines = []
    with Process(python(code.replace("exit", "os._exit")), {}, lines.append, cwd=tmp_path) as p:
        assert p.wait(60) == 3
    assert lines == p.tail() == ["a", "b", f"{tmp_path}\ufffd"]


def test_a_missing_program_is_named():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        Process(["no-such-program"], os.environ)


def test_stop_ends_stubborn_children_and_daemons(family):
    process, pids = family
    assert process.pids() == pids
    process.stop()
    assert process.poll() == -signal.SIGTERM
    assert not any(map(alive, pids))
    assert process.pids() == []


def test_orphans_are_ended_and_a_stranger_of_the_same_name_is_not(family):
    process, pids = family
    with subprocess.Popen(python("import sys; sys.stdin.read()"), stdin=subprocess.PIPE) as other:
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait(60) == -signal.SIGKILL
        assert len(process.pids()) == 2
        process.stop()
        assert not any(map(alive, pids))
        assert other.poll() is None


def test_the_tree_dies_with_its_owner_and_the_stop_command_runs(tmp_path):
    stopped = tmp_path / "stopped"
    owner_code = f"""
import os, time
from optiserve.processes.process import Process
Process({python(FAMILY)!r}, os.environ, lambda line: print(line, flush=True), grace=0.1,
        stop_command=["touch", {str(stopped)!r}])
time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", owner_code], stdout=subprocess.PIPE) as owner:
        pids = [int(owner.stdout.readline()) for _ in range(3)]
        # Ray kills an actor's direct children first, so the watcher must not be among them.
        assert eventually(lambda: not psutil.Process(owner.pid).children())
        owner.kill()
    assert eventually(stopped.exists)
    assert not any(map(alive, pids))


def test_a_killed_watcher_takes_the_command_with_it():
    with Process(python("import time; time.sleep(120)"), {}) as process:
        psutil.Process(process.pid).parent().kill()
        assert process.wait(60) == -signal.SIGKILL
        assert not alive(process.pid)


def test_cores_and_the_open_file_limit_are_set():
    core = max(os.sched_getaffinity(0))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        process = Process(python("import time; time.sleep(120)"), {}, cores=[core])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with process:
        assert os.sched_getaffinity(process.pid) == {core}
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE)[0] == min(hard, 65535)
