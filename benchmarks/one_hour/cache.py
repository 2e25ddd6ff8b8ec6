"""Results that do not depend on the product's search, kept in the user's cache folder.

Keys hold the study, the hidden parameters and the settings, but not the code. After a change to
what the scheduler does, to how traffic is drawn or to how a load is judged, raise `_VERSION`.
"""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.one_hour.studies import Study

_VERSION = 1


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "optiserve" / "benchmarks" / "one-hour"


class Cache:
    """The JSON values of one study. Several processes may share it."""

    def __init__(self, study: Study) -> None:
        # Models and traces count by name, so that the data folder may move.
        facts = _by_name({key: study.document[key] for key in ("server", "workload")})
        facts |= {"slo": study.document["slo"], "engine": study.document["engine"]}
        hidden = asdict(study.with_flag_effect(0.0).hidden)
        self._folder = folder() / f"{study.name}-{_digest([_VERSION, facts, hidden])}"

    def get(self, key: object) -> Any:
        """Return the value, or None. A key must hold the flag's effect if that matters to it."""
        path = self._path(key)
        return json.loads(path.read_text()) if path.exists() else None

    def put(self, key: object, value: object) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(value))
        draft.replace(self._path(key))

    def _path(self, key: object) -> Path:
        return self._folder / f"{_digest(key)}.json"


def _by_name(section: dict[str, Any]) -> dict[str, Any]:
    named = {key: Path(section[key]).name for key in ("model", "trace") if key in section}
    inner = {key: _by_name(value) for key, value in section.items() if isinstance(value, dict)}
    return section | named | inner


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
