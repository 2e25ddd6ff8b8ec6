"""Writes a resolved study as a file, and reads a run's stored one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from optiserve.config.document import escape_variables, read_document, read_text
from optiserve.config.execution import COMMAND_KEYS
from optiserve.config.fields import map_text
from optiserve.config.loading import build_config
from optiserve.config.secret_forms import is_distinctive
from optiserve.config.secret_names import Hint, hint_of
from optiserve.config.secrets import Redactor, secrets_in
from optiserve.config.study import StudyConfig

_TUNED = {"tune", "tune_env"}


def config_data(config: StudyConfig) -> dict[str, Any]:
    """Return the study in the file's own form, with defaults written out and secrets redacted."""
    return _redacted(unredacted_data(config), config.origin.variables)


def unredacted_data(config: StudyConfig) -> dict[str, Any]:
    """Return `config_data` with its secrets, which must never be written or shown."""
    data = config.model_dump(mode="json", exclude_none=True)
    data["server"] = {"model": data.pop("model"), **data["server"]}
    for place, name, dimension in config.dimensions():
        data[place][name] = dimension.model_dump(mode="json", exclude_defaults=True)
    if data.pop("auto_tune"):
        data["tune"] = {"auto": True, **data["tune"]}
    # The default objective depends on whether the planner goes on to tune the GPU count.
    if not config.auto_tune:
        data["optimization"]["objectives"] = [each.model_dump() for each in config.objectives]
    if config.slo and not config.slo.limits:
        del data["slo"]  # Only the classes of a mix have one.
    data["analysis"].setdefault("finalist_validation", False)
    return _without_empties(data)


def _redacted(data: dict[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    fixed = {key: value for key, value in data.items() if key not in _TUNED}
    # A plain secret is hidden only where it stands as one: `test` may also name the study.
    known = filter(is_distinctive, secrets_in([fixed, variables]))
    redactor = Redactor(known)
    redacted = {key: redactor.data(value) for key, value in fixed.items()}
    for place in data.keys() & _TUNED:
        redacted[place] = {
            name: _redacted_entry(redactor, name, entry) for name, entry in data[place].items()
        }
    for place, key in COMMAND_KEYS:
        if isinstance(redacted.get(place), dict) and isinstance(redacted[place].get(key), list):
            redacted[place][key] = Redactor(secrets_in(data[place][key])).argv(redacted[place][key])
    return {key: redacted[key] for key in data}


def _redacted_entry(redactor: Redactor, name: str, entry: Any) -> Any:
    """Redact a tuned setting. Its name can mark its values as secret, but not its other keys."""
    if not isinstance(entry, dict):
        return entry
    hints = {"values": hint_of(name)}
    return {key: redactor.data(item, hints.get(key, Hint.NONE)) for key, item in entry.items()}


def dump_config(config: StudyConfig) -> str:
    """Return YAML that loads back as the same study, but for its secrets."""
    data = map_text(config_data(config), escape_variables)
    # A no-break space at the start of a line reads as indentation, unless it is escaped.
    readable = "\\xa0" not in repr(data)
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=readable, width=100)


def load_stored(path: Path) -> StudyConfig:
    """Read a run's own `study.yaml`. No model, dataset or variable that it names need exist.

    An earlier release knew fewer secrets, so the study is redacted again. Tuned values stay as
    they are, since the trials are looked up by them.
    """
    document = read_document(read_text(path), str(path), {})
    fixed = {key: value for key, value in document.data.items() if key not in _TUNED}
    document.data |= _redacted(fixed, {})
    return build_config(document, name=path.stem, base=path.absolute().parent, generators=None)


def _without_empties(data: dict[str, Any]) -> dict[str, Any]:
    """Drop our own empty lists and mappings. What passes through to other programs is kept."""
    runs = data["benchmark"]["runs"]
    workloads = [run["workload"] for run in runs if "workload" in run]
    workloads += [each for workload in workloads for each in workload["mix"]]
    execution = data["execution"]
    ours = [*workloads, *runs, execution["gpu_allocation"], execution, data["optimization"]]
    for mapping in (*ours, data["quality"], data):
        for key in [key for key, value in mapping.items() if value in ([], {})]:
            del mapping[key]
    return data
