"""Whether a server runs with the settings that it was asked for, by its own account.

A wrapper can lose a flag, and vLLM overrules some with no more than a warning. Either way the
study would rank a server under settings that it does not have.
"""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from optiserve.config.secrets import REDACTED, is_secret
from optiserve.flags.help import Flag, FlagHelp
from optiserve.flags.json_fields import merge_dotted
from optiserve.flags.numbers import read_number
from optiserve.flags.rendering import meaning
from optiserve.records.candidate import FlagValue, Settings

# Where vLLM keeps a flag's final value. All of the scheduler's are compared too. Flags that it
# refines by design, as it does `quantization` to a kernel's name, are left to the parser's account.
_RESOLVED = {
    "model_config": ("max_model_len", "dtype", "enforce_eager", "disable_sliding_window"),
    "cache_config": (
        *("enable_prefix_caching", "block_size", "cache_dtype", "gpu_memory_utilization"),
        *("kv_cache_memory_bytes", "num_gpu_blocks_override", "enable_extensible_kv_cache"),
    ),
    "parallel_config": (
        *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
        *("decode_context_parallel_size", "enable_expert_parallel"),
    ),
}
_FLAG_OF_FIELD = {"cache_dtype": "kv_cache_dtype", "policy": "scheduling_policy"}
# A wrapper may move a server, and vLLM forgets a count of one API server before it logs it.
_UNCOMPARED = ("host", "port", "api-server-count")
_SYNONYMS = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8", "fp8_ds_mla": "fp8"}
_LEFT_TO_VLLM = ("auto", "none", -1)
_UNREADABLE = object()
# In a `repr`, quoted text or else an object that has no literal, such as `<Mode.A: 1>`.
_TEXT_OR_OBJECT = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|<[^<>]*>""")


@dataclass(frozen=True)
class SelfReport:
    """What a ready server says of its settings. Any part may be missing."""

    arguments: str | None = None
    """The log's line on the flags that the parser read, which a quiet log level hides."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The resolved configuration from `/server_info`, which needs development mode."""
    cache_labels: Mapping[str, str] = field(default_factory=dict)
    """The labels of `vllm:cache_config_info`, which `disable-log-stats` hides."""
    context: int | None = None
    """The context length that `/v1/models` gives."""


@dataclass(frozen=True)
class Difference:
    """One flag whose value on the server is not the one that was asked for."""

    flag: str
    asked: FlagValue
    reported: object
    overruled: bool
    """Whether the parser read the value that was asked for, and vLLM then changed it."""

    @property
    def is_block_size_raised(self) -> bool:
        """Whether vLLM only raised the block size, which is a floor for a hybrid model."""
        asked, reported = self.asked, self.reported
        raised = isinstance(asked, int) and isinstance(reported, int) and reported > asked
        return self.flag == "block-size" and self.overruled and raised

    def __str__(self) -> str:
        asked, reported = (json.dumps(each, default=str) for each in (self.asked, self.reported))
        found = "vLLM changed it to" if self.overruled else "the server reports"
        return f"--{self.flag} was set to {asked}, but {found} {reported}"


def differences(settings: Settings, help: FlagHelp, report: SelfReport) -> list[Difference]:
    """Return each setting for which the server reports another value."""
    parsed, resolved = _parsed(report.arguments), _resolved(report)
    found = []
    for name, written in merge_dotted(settings).items():
        meant = meaning(name, written, help)
        if meant is None or meant[0].name in _UNCOMPARED or is_secret(meant[0].name):
            continue
        flag, asked = meant
        key = flag.name.replace("-", "_")
        read = _UNREADABLE if parsed is None else parsed.get(key, _default(flag))
        final = resolved.get(key) or [_UNREADABLE]
        if not _agrees(asked, read):
            # An unset flag is best shown by the value that vLLM then chose.
            shown = final[0] if read is None and final[0] is not _UNREADABLE else read
            found.append(Difference(flag.name, asked, shown, overruled=False))
        elif _plain(asked) not in _LEFT_TO_VLLM and not any(_agrees(asked, v) for v in final):
            found.append(Difference(flag.name, asked, final[0], read is not _UNREADABLE))
    return found


def _parsed(arguments: str | None) -> dict[str, object] | None:
    """Read the logged arguments: a dictionary's `repr`, in which only some values are literals."""
    source = _TEXT_OR_OBJECT.sub(lambda found: found[1] or "...", arguments or "")
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(tree, ast.Dict):
        return None
    return {
        str(key.value): _literal(value)
        for key, value in zip(tree.keys, tree.values, strict=True)
        if isinstance(key, ast.Constant)
    }


def _literal(source: ast.expr | str) -> object:
    with suppress(SyntaxError, ValueError, TypeError):
        value = ast.literal_eval(source)
        return _UNREADABLE if value is ... else value
    return source if isinstance(source, str) else _UNREADABLE


def _default(flag: Flag) -> object:
    if flag.takes == "nothing" and not flag.negative:
        return False
    return _UNREADABLE if flag.default is None else _literal(flag.default)


def _resolved(report: SelfReport) -> dict[str, list[object]]:
    """Return, for each flag, the final values of which one must match what was asked for."""
    labels = {name: _literal(text) for name, text in report.cache_labels.items()}
    sections = {name: dict(report.config.get(name) or {}) for name in _RESOLVED}
    sections["cache_config"] |= labels
    if report.context is not None:
        sections["model_config"]["max_model_len"] = report.context
    fields = dict(report.config.get("scheduler_config") or {})
    for name, section in sections.items():
        fields |= {key: section[key] for key in _RESOLVED[name] if key in section}
    values = {_FLAG_OF_FIELD.get(key, key): [value] for key, value in fields.items()}
    # A model with several kinds of layer reports the smallest of their blocks as its block size.
    if attention := sections["cache_config"].get("effective_attention_block_size"):
        values.setdefault("block_size", []).append(attention)
    # Some models rewrite a cache in their own precision as `auto`.
    if values.get("kv_cache_dtype") == ["auto"]:
        values["kv_cache_dtype"] += ["bfloat16", "float16"]
    return values


def _agrees(asked: object, reported: object) -> bool:
    """Return False only for comparable values that differ, since a difference ends the study."""
    hidden = isinstance(reported, str) and (REDACTED in reported or reported == "***")
    asked, reported = _plain(asked), _plain(reported)
    if hidden or reported is _UNREADABLE or asked in ("none", [], {}):
        return True
    if reported == "none":
        return asked == "auto"
    if isinstance(asked, dict) and isinstance(reported, dict):
        return all(_agrees(value, reported.get(key, _UNREADABLE)) for key, value in asked.items())
    if isinstance(reported, list):
        return all(map(_agrees, asked if isinstance(asked, list) else [asked], reported))
    if isinstance(asked, int | float) and isinstance(reported, int | float):
        return math.isclose(asked, reported)
    if isinstance(asked, str) and isinstance(reported, str):
        # A wrapper may well give a path another name, and vLLM splits some text into a list.
        return asked == reported or any(mark in asked + reported for mark in "/,[")
    return True


def _plain(value: object) -> object:
    """Return one spelling for each value: `8K` is 8192, and `half` is `torch.float16`."""
    if not isinstance(value, str):
        return "none" if value is None else value
    if value.startswith("{"):
        with suppress(ValueError):
            return json.loads(value)
    word = value.lower().replace("-", "_").removeprefix("torch.")
    number = read_number(value)
    return _SYNONYMS.get(word, word) if number is None else number
