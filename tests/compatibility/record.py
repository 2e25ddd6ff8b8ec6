"""Keeps what a release stores and offers, for the tests beside this file to hold later code to.

    cd tests
    PYTHONPATH=CHECKOUT python -m compatibility.record RELEASE WORK_FOLDER [RUN...]

CHECKOUT holds the release's source, RELEASE names the new folder under `releases/`, and real
vLLM must be on PATH. A run that is already in WORK_FOLDER is not made again. With RUN names, only
those are made, and nothing is recorded.

Each run becomes an archive of its study file and its `runs` folder. `report.html` and the lock
file are left out. In every other file, compressed ones included, the work folder, the Python
and vLLM environments, the checkout, the home folder, the host's name and its kernel's version are
replaced by the neutral names in `_neutral_names`. Nothing else is changed. `study.db` is kept
byte for byte, once it is seen to hold none of them. `recorded.json` is what the release itself
then reads from those archives, and the surface that it offers.
"""

import gzip
import io
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import optiserve

from . import observed, studies

CHECKOUT = Path(optiserve.__file__).parents[1]
_LEFT_OUT = ("report.html", ".lock")


def make(name, work):
    text, stop_signal, launch, earlier = studies.KEPT[name]
    folder = work / name
    if folder.exists():
        return
    # Every run is made in one place, so that the paths that it stores can be replaced.
    place = work / f"making-{earlier or name}"
    if earlier:
        shutil.copytree(work / earlier, place, symlinks=True)
    place.mkdir(parents=True, exist_ok=True)
    (place / "chat.yaml").write_text(text)
    driver = [sys.executable, "-P", studies.__file__, "chat.yaml", str(int(stop_signal))]
    status = subprocess.run([*driver, str(launch)], cwd=place).returncode
    assert status in (0, -stop_signal), f"{name} ended with {status}"
    place.rename(folder)


def pack(name, work, archive):
    names = _neutral_names(work / f"making-{studies.KEPT[name][3] or name}")
    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for path in sorted((work / name).rglob("*")):
            entry = tarfile.TarInfo(str(path.relative_to(work / name)))
            if path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
                packed.addfile(entry)
            elif path.is_dir():
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                packed.addfile(entry)
            elif path.name not in _LEFT_OUT:
                content = _scrubbed(path, names)
                entry.size = len(content)
                packed.addfile(entry, io.BytesIO(content))


def _neutral_names(place):
    names = {
        place: "/srv/tuning",
        Path(shutil.which("vllm")).parents[1]: "/opt/vllm",
        sys.prefix: "/opt/optiserve",
        sys.base_prefix: "/opt/python",
        CHECKOUT: "/opt/optiserve/src",
        os.environ.get("OPTISERVE_CACHE_DIR"): "/var/cache/optiserve",
        Path.home(): "/home/user",
        socket.gethostname(): "localhost",
        platform.platform(): "Linux",
    }
    ours = sorted((str(name) for name in names if name), key=len, reverse=True)
    neutral = {str(name): other for name, other in names.items()}
    return {name.encode(): neutral[name].encode() for name in ours}


def _scrubbed(path, names):
    original = path.read_bytes()
    content = plain = gzip.decompress(original) if path.suffix == ".gz" else original
    for name, neutral in names.items():
        content = re.sub(rb"(?<![\w.-])%b(?![\w-])" % re.escape(name), neutral, content)
    if content == plain:
        return original
    assert path.suffix != ".db", f"{path} names this machine"
    return gzip.compress(content, mtime=0) if path.suffix == ".gz" else content


def main(release, work, only):
    assert not Path(__file__).is_relative_to(CHECKOUT), "PYTHONPATH must name the release"
    for name in only or studies.KEPT:
        make(name, work)
    if only:
        return
    target = Path(__file__).with_name("releases") / release
    target.mkdir(parents=True, exist_ok=True)
    for name in studies.KEPT:
        pack(name, work, target / f"{name}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        recorded = observed.everything(target, Path(scratch).resolve())
    (target / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve(), sys.argv[3:])
