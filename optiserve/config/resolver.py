"""From a file's sections to `StudyConfig`'s fields: spellings, paths, defaults that span sections."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optiserve.config.benchmark import Workload
from optiserve.config.document import read_document, read_text
from optiserve.config.fields import Problem, listed, lowered, suggestion
from optiserve.config.flag_names import flag_value, long_name
from optiserve.config.study import Origin, StudyConfig

SECTIONS = {"schema_version", "workload", *StudyConfig.model_fields}
SECTIONS -= {"model", "auto_tune", "notices", "origin"}
AUTO_TRIALS = 30
DEFAULT_STREAMS = 32

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?|\w+://.+", re.ASCII)
_DATA_FILES = (".json", ".jsonl", ".csv", ".txt", ".parquet", ".arrow")


@contextmanager
def inside(*path: str | int) -> Iterator[None]:
    """Place any `Problem` of the block under `path`."""
    try:
        yield
    except Problem as problem:
        raise Problem(str(problem), *path, *problem.path) from None


def section(data: dict[str, Any], name: str) -> dict[str, Any]:
    """The mapping at `name`, created if it was absent or empty."""
    if data.get(name) is None:
        data[name] = {}
    found = data[name]
    if not isinstance(found, dict):
        raise Problem("must be a mapping: `key: value` lines, indented under it.", name)
    return found


def default(mapping: dict[str, Any], key: str, value: object) -> None:
    if mapping.get(key) is None:
        mapping[key] = value


@dataclass
class Resolver:
    """Rewrites a study's data in place. A `stored` study is resolved without looking at any file."""

    data: dict[str, Any]
    origin: Origin
    name: str
    base: Path
    stored: bool = False
    notices: list[str] = field(default_factory=list)

    def resolve(self) -> dict[str, Any]:
        for key in self.data:
            if key not in SECTIONS:
                hint = "It belongs under `server`." if key == "model" else suggestion(key, SECTIONS)
                raise Problem(f"unknown section. {hint}", key)
        if self.data.pop("schema_version", 1) not in (1, "1", None):
            raise Problem("must be 1, or be left out.", "schema_version")
        self._experiment()
        self._execution()
        self._server()
        self._tune()
        self._environment()
        self._runs()
        self._search()
        self._analysis()
        if not self.data.get("slo"):
            self.data.pop("slo", None)
        return self.data

    def notice(self, path: str, message: str) -> None:
        self.notices.append(f"{self.origin.where(path)}: {message}")

    def _moved(self, old: str, new: str) -> None:
        """Let errors about `new` point at the line where `old` was written."""
        lines = self.origin.lines
        if old != new and old in lines:
            moved = [path for path in lines if path == old or path.startswith(old + ".")]
            lines.update({new + path.removeprefix(old): lines[path] for path in moved})

    def _path(self, written: object, base: Path) -> Path:
        if not isinstance(written, str | Path) or not str(written).strip():
            raise Problem("must be a path.")
        return Path(os.path.normpath(base / os.path.expanduser(written)))  # noqa: PTH111

    def _experiment(self) -> None:
        experiment = section(self.data, "experiment")
        default(experiment, "name", re.sub(r"[^\w.-]+", "-", self.name).strip(".-")[:60] or "study")
        default(experiment, "output_dir", "runs")
        with inside("experiment", "output_dir"):
            experiment["output_dir"] = self._path(experiment["output_dir"], Path.cwd())

    def _execution(self) -> None:
        execution = section(self.data, "execution")
        if lowered(execution.get("mode") or "sequential") == "sequential":
            for key in ("max_parallel_trials", "gpu_allocation", "ports"):
                if execution.pop(key, None):
                    message = f"execution.{key} has no effect without `mode: local_parallel`."
                    self.notice(f"execution.{key}", message)
        if isinstance(retry := execution.get("retry"), dict):
            for key in sorted(retry.keys() - {"max_attempts"}):
                del retry[key]
                message = f"execution.retry.{key} is ignored. The only key there is max_attempts."
                self.notice(f"execution.retry.{key}", message)
        for key in ("vllm_command", "stop_command"):
            words = listed(execution.get(key))
            if isinstance(words, list) and words and re.match(r"~|\.\.?/", str(words[0])):
                first, *rest = words if isinstance(execution[key], list) else words[0].split()
                execution[key] = [str(self._path(first, self.base)), *rest]

    def _flags(self, written: dict[str, Any], place: str) -> Iterator[tuple[str, bool, str]]:
        """Each key's long name, whether the key negates it, and the key."""
        seen: dict[str, str] = {}
        for key in written:
            with inside(place, key):
                name, negated = long_name(key)
                if seen.setdefault(name, key) != key:
                    raise Problem(f"is the same flag as {seen[name]}. Keep one of them.")
            self._moved(f"{place}.{key}", f"{place}.{name}")
            yield name, negated, key

    def _settings(self, written: dict[str, Any], place: str) -> dict[str, Any]:
        settings = {}
        for name, negated, key in self._flags(written, place):
            with inside(place, key):
                settings[name] = flag_value(name, written[key], negated)
        return settings

    def _server(self) -> None:
        server = self._settings(section(self.data, "server"), "server")
        base = self.base
        if (native := server.pop("config", None)) is not None:
            with inside("server", "config"):
                path = self._path(native, base)
                if not os.path.isfile(path):  # noqa: PTH113
                    raise Problem(f"{path} is not a file. Paths count from the study's folder.")
            written = read_document(read_text(path), str(path), None).data
            with inside("server"):
                inherited = self._settings(written, "config")
            inherited.pop("config", None)
            base = base if "model" in server else path.parent
            server = inherited | server
        with inside("server", "model"):
            self.data["model"] = self._model(server.pop("model", None), base)
        self.data["server"] = server

    def _model(self, written: object, base: Path) -> str:
        if not isinstance(written, str) or not written.strip():
            raise Problem("is needed: a Hub id such as Qwen/Qwen3-8B, or a folder.")
        written = written.strip()
        if self.stored:
            return written
        path = self._path(written, base)
        if os.path.exists(path):  # noqa: PTH110
            return str(path.resolve())
        if _HUB_ID.fullmatch(written):
            return written
        execution = self.data["execution"]
        if lowered(execution.get("mode")) == "cluster" or execution.get("vllm_command"):
            self.notice("server.model", f"{path} is not here, so it must exist where vLLM runs.")
            return str(path)
        raise Problem(f"{path} does not exist, and {written!r} is not a Hub id. Check the path.")

    def _tune(self) -> None:
        if lowered(self.data.get("tune")) == "auto":
            self.data["tune"] = {"auto": True}
        written = section(self.data, "tune")
        self.data["auto_tune"] = written.pop("auto", False)
        if not isinstance(self.data["auto_tune"], bool):
            raise Problem("must be true or false.", "tune", "auto")
        tune = self.data["tune"] = {}
        for name, negated, key in self._flags(written, "tune"):
            with inside("tune", key):
                tune[name] = entry = self._entry(written[key])
                if isinstance(entry.get("values"), list):
                    entry["values"] = [flag_value(name, each, negated) for each in entry["values"]]
                for bound in entry.keys() & {"min", "max", "step"}:
                    with inside(bound):
                        entry[bound] = flag_value(name, entry[bound], negated)

    def _entry(self, written: object) -> dict[str, Any]:
        entry = {"values": written} if isinstance(written, list) else written
        if not isinstance(entry, dict):
            raise Problem("needs `values: [...]`, or `min`, `max` and `step`.")
        conditions = {}
        for key, values in section(entry, "when").items():
            with inside("when", key):
                name, negated = long_name(key)
                allowed = values if isinstance(values, list) else [values]
                conditions[name] = [flag_value(name, value, negated) for value in allowed]
        return {**entry, "when": conditions}

    def _environment(self) -> None:
        env, tuned = section(self.data, "env"), section(self.data, "tune_env")
        for name in env:
            env[name] = str(self._variable("env", name, env[name]))
        for name in tuned:
            with inside("tune_env", name):
                tuned[name] = entry = self._entry(tuned[name])
            if isinstance(values := entry.get("values"), list):
                checked = [self._variable("tune_env", name, value) for value in values]
                entry["values"] = list({str(value): value for value in checked}.values())

    def _variable(self, place: str, name: str, value: object) -> object:
        if not name or "=" in name or not name.isprintable():
            raise Problem("is not the name of a variable. Write NAME: value.", place, name)
        if not isinstance(value, str | int | float):
            raise Problem('needs text or a number, such as "0,1" or "".', place, name)
        if isinstance(value, bool):
            message = f"{name} is sent as {value}. Quote the value to send it as it is written."
            self.notice(f"{place}.{name}", message)
            return str(value)
        return (
            os.path.expanduser(value)
            if str(value).startswith("~/") and isinstance(value, str)
            else value
        )  # noqa: PTH111

    def _runs(self) -> None:
        benchmark, workload = section(self.data, "benchmark"), self.data.pop("workload", None)
        if workload:
            if benchmark.get("runs"):
                raise Problem("stands for one of benchmark.runs. Move it in there.", "workload")
            benchmark["runs"] = [{"name": "workload", "workload": workload}]
            self._moved("workload", "benchmark.runs.0.workload")
        elif lowered(section(self.data, "optimization").get("mode")) == "auto":
            self._runs_for_auto_mode(benchmark)
        if not benchmark.get("runs"):
            raise Problem(
                "is needed, such as {prompt_tokens: 1024, output_tokens: 256}.", "workload"
            )
        for index, run in enumerate(
            benchmark["runs"] if isinstance(benchmark["runs"], list) else []
        ):
            if not isinstance(run, dict):
                continue
            place = f"benchmark.runs.{index}"
            if short := run.keys() & Workload.model_fields.keys():
                for key in short:
                    self._moved(f"{place}.{key}", f"{place}.workload.{key}")
                self._workload(run, place)
            elif isinstance(run.get("workload"), dict):
                self._workload(run["workload"], f"{place}.workload")

    def _workload(self, workload: dict[str, Any], place: str) -> None:
        if not workload.get("load") and not self.data.get("slo"):
            workload["load"] = {"concurrency": DEFAULT_STREAMS}
            self.notice(place, f"with no load and no slo, the load is {DEFAULT_STREAMS} streams.")
        if isinstance(dataset := workload.get("dataset"), str) and not self.stored:
            with inside(*place.split("."), "dataset"):
                path = self._path(dataset, self.base)
                if os.path.exists(path):  # noqa: PTH110
                    workload["dataset"] = str(path)
                elif dataset.endswith(_DATA_FILES) or not _HUB_ID.fullmatch(dataset):
                    raise Problem(f"{path} does not exist. Paths count from the study's folder.")

    def _runs_for_auto_mode(self, benchmark: dict[str, Any]) -> None:
        """vllm-optimizer's three sizes of request, at a load that is given and not calibrated."""
        if benchmark.get("runs"):
            return
        with inside("optimization"):
            streams = section(self.data["optimization"], "calibration").get("max_concurrency", 64)
        context = self.data["server"].get("max-model-len")
        context = context if isinstance(context, int) and context > 1 else 2048 + 128
        default(benchmark, "engine", "vllm")
        benchmark["runs"] = []
        for name, prompt, output in (("small", 128, 32), ("medium", 512, 64), ("large", 2048, 128)):
            output = min(output, context // 2)
            sizes = {"prompt_tokens": min(prompt, context - output), "output_tokens": output}
            fixed = (
                {} if self.data.get("slo") else {"requests": 256, "load": {"concurrency": streams}}
            )
            benchmark["runs"].append({"name": name, "workload": sizes | fixed})
        if not self.data.get("slo"):
            message = (
                f"the load is {streams} streams, not calibrated. Add an slo to have it searched."
            )
            self.notice("optimization.mode", message)

    def _search(self) -> None:
        optimization = section(self.data, "optimization")
        self._auto_mode(optimization)
        self._objectives(optimization)
        if self.data["auto_tune"] and lowered(optimization.get("sampler")) not in (
            "grid",
            "one_at_a_time",
        ):
            default(optimization, "trials", AUTO_TRIALS)
        bounded = optimization.get("trials") or optimization.get("budget")
        default(optimization, "sampler", "auto" if bounded else "grid")
        if (earlier := optimization.get("warm_start")) is not None:
            with inside("optimization", "warm_start"):
                folders = earlier if isinstance(earlier, list) else [earlier]
                optimization["warm_start"] = [self._earlier_run(folder) for folder in folders]
        benchmark, objectives = self.data["benchmark"], optimization.get("objectives")
        if isinstance(objectives, list) and len(objectives) > 1:
            if benchmark.get("racing"):
                self.notice("benchmark.racing", "racing is off: a front has no single leader.")
            benchmark["racing"] = False
        default(benchmark, "racing", lowered(optimization["sampler"]) == "auto")

    def _earlier_run(self, written: object) -> Path:
        """Runs are written under the working directory, so they are also looked for there."""
        places = [self._path(written, base) for base in (self.base, Path.cwd())]
        found = next((path for path in places if self.stored or os.path.exists(path)), None)  # noqa: PTH110
        if found is None:
            raise Problem(f"{places[0]} does not exist. Name the folder of an earlier run.")
        return found

    def _auto_mode(self, optimization: dict[str, Any]) -> None:
        mode, calibration = optimization.pop("mode", None), optimization.pop("calibration", None)
        if mode is None and calibration:
            raise Problem("needs `mode: auto`.", "optimization", "calibration")
        if mode is None:
            return
        if lowered(mode) != "auto":
            raise Problem("can only be auto.", "optimization", "mode")
        self.data["auto_tune"] = True
        default(self.data["experiment"], "seed", 42)
        default(optimization, "sampler", "tpe")
        if lowered(optimization["sampler"]) != "grid":
            default(optimization, "trials", 20)
        self.notice(
            "optimization.mode", "`mode: auto` is `tune: auto`: the planner proposes the space."
        )

    def _objectives(self, optimization: dict[str, Any]) -> None:
        given = {
            key: optimization.pop(key, None) for key in ("maximize", "objective", "objectives")
        }
        keys = [key for key, value in given.items() if value is not None]
        if len(keys) > 1:
            raise Problem(f"cannot stand beside `{keys[0]}`. Keep one.", "optimization", keys[1])
        if keys == ["objectives"]:
            optimization["objectives"] = listed(given["objectives"])
        elif keys:
            one = given["objective"] or {"metric": given["maximize"], "maximize": True}
            optimization["objectives"] = [one]
            self._moved(f"optimization.{keys[0]}", "optimization.objectives.0")

    def _analysis(self) -> None:
        analysis = section(self.data, "analysis")
        if analysis.get("llm_summary") is not None:
            self.notice("analysis.llm_summary", "llm_summary is ignored: nothing is sent anywhere.")
        if analysis.get("finalist_validation") in (None, True):
            analysis["finalist_validation"] = {}
        if isinstance(finalists := analysis["finalist_validation"], dict):
            default(finalists, "repeats", self.data["benchmark"].get("repeats"))
