"""What a user sees of optiserve, as plain data. A release records it, and the tests compare.

Only the documented surface is used here, so that this file works under every release.
"""

import contextlib
import csv
import hashlib
import inspect
import io
import json
import math
import runpy
import signal
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import optiserve

from . import usage

FRAMES = ("trials", "finalists", "repeats", "requests")
VERDICT = ("outcome", "winner", "gain", "gain_interval", "summary", "notes")
FIGURES = "history importance load_curve front objective_front finalists time_spent"
STUDY_FOLDER = "runs/chat"


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str


def command(*arguments):
    """Run `python -m optiserve` in this process, which spares its imports."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in stopping}
    status = 0
    try:
        with mock.patch.multiple(
            sys, argv=["optiserve", *map(str, arguments)], stdout=out, stderr=err
        ):
            runpy.run_module("optiserve", run_name="__main__")
    except SystemExit as ended:
        status = ended.code or 0
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return Finished(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def unpack(archive, folder):
    """Afterwards `folder` holds `chat.yaml` and its `runs`."""
    with tarfile.open(archive) as packed:
        packed.extraction_filter = lambda member, path: member  # our own files, with one link
        packed.extractall(folder)


def leaves(value, path=""):
    """Each value in nested data, with its dotted path. The items of a list share one path."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list | tuple) and value:
        for item in value:
            yield from leaves(item, f"{path}[]")
    else:
        yield path, value


def json_fields(text):
    """Each field that holds a value, with its JSON type."""
    kinds = {bool: "boolean", int: "number", float: "number", str: "string"}
    found = {(path, kinds.get(type(value))) for path, value in leaves(json.loads(text))}
    return sorted({f"{path}: {kind}" if kind else path for path, kind in found})


def frame_contents(frame):
    """A digest of each column, which changes with any cell."""

    def plain(cell):
        if cell is None or isinstance(cell, str):
            return cell
        return None if math.isnan(cell) else f"{float(cell):.9g}"

    def digest(column):
        return hashlib.sha256(json.dumps([*map(plain, column)]).encode()).hexdigest()[:10]

    return {"rows": len(frame), **{f"column {name}": digest(frame[name]) for name in frame}}


def run_contents(folder):
    run = optiserve.load_run(folder)
    contents = {
        "run": {"status": run.status, "folder": run.folder.name, "model": run.config.model},
        "verdict": {name: getattr(run.verdict, name) for name in VERDICT},
        "optuna_study": {
            str(trial.number): [trial.state.name, trial.params, trial.values]
            for trial in run.optuna_study.trials
        },
        **{name: frame_contents(getattr(run, name)) for name in FRAMES},
    }
    return json.loads(json.dumps(contents))


def table_columns(folder):
    with (Path(folder) / "results.csv").open() as table:
        return next(csv.reader(table))


def rescored(folder):
    """The scores under a limit that some of the run's requests miss."""
    requests = optiserve.load_run(folder).requests
    limit = f"{requests.e2e_ms.median():.3f}ms"
    done = command("report", folder, "--e2e", limit, "--attainment", "0.01", "-o", "rescored")
    assert done.status == 0, done.stderr
    run = optiserve.load_run("rescored")
    judged = {name: getattr(run, name)[["trial", "state", "score"]] for name in FRAMES[:2]}
    return {
        **{name: frame_contents(frame) for name, frame in judged.items()},
        "requests": {"rows": len(run.requests), "met": int(run.requests.met.sum())},
    }


def signatures():
    """Each documented function's parameters: name, kind and default."""
    from optiserve.report import figures

    functions = {
        name: getattr(optiserve, name) for name in ("load_config", "run_study", "load_run")
    }
    functions |= {f"figures.{name}": getattr(figures, name) for name in FIGURES.split()}
    return {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
    }


def options():
    """Each command's options, as its help lists them."""
    import typer.main

    from optiserve.cli.main import app

    program = typer.main.get_command(app)
    return {
        name: sorted(word for each in one.params for word in each.opts if word.startswith("-"))
        for name, one in {"": program, **program.commands}.items()
    }


def study_values(name):
    """What `load_config` makes of one of the files in `usage`, in the working directory."""
    values = {}
    for path, value in leaves(optiserve.load_config(name).model_dump(mode="json")):
        values.setdefault(path, []).append(json.dumps(value).replace(str(Path.cwd()), "."))
    return {path: ", ".join(each) for path, each in values.items()}


def call(line):
    """The exit status of one of the command lines in `usage`, and the JSON that it makes."""
    arguments = usage.words(line)
    done = command(*arguments)
    seen = {"status": done.status}
    if "--json" in arguments:
        seen["fields"] = json_fields(done.stdout)
    if line == usage.FIRST_STUDY:
        run = optiserve.load_run("runs/quick")
        seen["fields"] = json_fields((run.folder / "result.json").read_text())
        seen["fields"] += [f"results.csv {name}" for name in table_columns(run.folder)]
        seen["fields"] += [f"{name} {column}" for name in FRAMES for column in getattr(run, name)]
    return seen


def everything(archives, work):
    runs = {}
    for archive in sorted(archives.glob("*.tar.xz")):
        name = archive.name.removesuffix(".tar.xz")
        unpack(archive, work / name)
        with contextlib.chdir(work / name):
            runs[name] = {"contents": run_contents(STUDY_FOLDER)}
            runs[name]["command"] = command("export", STUDY_FOLDER).stdout
            assert command("report", STUDY_FOLDER).status == 0
            runs[name]["table"] = " ".join(table_columns(f"{STUDY_FOLDER}/latest"))
            runs[name]["rescored"] = rescored(STUDY_FOLDER)
    usage.write_files(work / "usage")
    with contextlib.chdir(work / "usage"):
        return {
            "runs": runs,
            "names": optiserve.__all__,
            "signatures": signatures(),
            "options": options(),
            "studies": {name: study_values(name) for name in usage.EVERY_KEY},
            "calls": {line: call(line) for line in usage.CALLS},
        }
