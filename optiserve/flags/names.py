"""One spelling for each vLLM flag and its value, so that all later code compares like with like.

This is not a list of vLLM's flags: a name that is not mentioned here passes through.
"""

import math
import re

from optiserve.flags.numbers import read_number
from optiserve.flags.parallelism import PARALLEL_SIZES
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import Problem

_ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dcp": "decode-context-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "O": "optimization-level",
    "device-memory-utilization": "gpu-memory-utilization",
    "model-tag": "model",
}
_INVERSES = {
    "disable-prefix-caching": "enable-prefix-caching",
    "disable-chunked-prefill": "enable-chunked-prefill",
}
_COUNTS = re.compile(
    r"(.*-)?(len|seqs|tokens|bytes|loras|rank|port|seed|blocks-override|token-threshold)"
    r"|.*(parallel|block|capture)-size"
)
_AMOUNTS = re.compile(r".*-(utilization|gb|size|interval|count|rate|timeout|level)|watermark")
_SWITCHES = re.compile(r"(no|enable|disable|enforce|trust|async|use|skip|allow)-(?!.*-for-).*|ep")
_TRUTH = {"true": True, "false": False}
_ON_OFF = _TRUTH | {"on": True, "yes": True, "1": True, "off": False, "no": False, "0": False}


def long_name(written: str) -> tuple[str, bool]:
    """Return the dashed long name, and whether `written` negates it, as `no-enforce-eager` does.

    Underscores after a dot belong to a JSON field's name and are kept.
    """
    flag, dot, path = written.strip().lstrip("-").partition(".")
    flag = flag.replace("_", "-")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", flag) or (dot and not path):
        raise Problem("is not the name of a flag. Write one flag a line, as `name: value`.")
    negated = flag.startswith("no-")
    flag = flag.removeprefix("no-")
    if flag in _INVERSES:
        flag, negated = _INVERSES[flag], not negated
    # vLLM takes any unambiguous prefix, and no GPU count or secret must hide behind one.
    if flag.startswith(("tensor", "pipe", "prefill-c", "api-k", "hf-t")):
        whole = (name for name in (*PARALLEL_SIZES, "api-key", "hf-token") if name.startswith(flag))
        flag = next(whole, flag)
    return _ALIASES.get(flag, flag) + dot + path, negated


def is_switch(name: str) -> bool:
    """Return whether the name alone shows that the flag takes no value."""
    return bool(_SWITCHES.fullmatch(name))


def flag_value(name: str, value: FlagValue, negated: bool = False) -> FlagValue:
    """Return `value` in the type that the flag's name implies: `8k` tokens become 8000."""
    if isinstance(value, float) and not math.isfinite(value):
        raise Problem(f"{value} is not a finite number.")
    if isinstance(value, str | int) and "." not in name:
        words = _ON_OFF if negated or is_switch(name) else _TRUTH
        value = words.get(str(value).strip().lower(), value)
    if negated:
        if value is not None and not isinstance(value, bool):
            raise Problem("turns a feature off, so it takes true or false.")
        return None if value is None else not value
    if "." in name or not (_COUNTS.fullmatch(name) or _AMOUNTS.fullmatch(name)):
        return value
    if isinstance(value, str) and re.match(r"\s*[-+]?\.?\d", value):
        if (found := read_number(value)) is None or re.fullmatch(r"0\d\d", value):
            raise Problem(
                f"{value!r} is not a number. Write it like 8192, 8k or 0.9, "
                "with no unit and no thousands separator."
            )
        value = found
    if isinstance(value, float) and _COUNTS.fullmatch(name):
        if not value.is_integer():
            raise Problem(f"{value} is not a whole number.")
        return int(value)
    return value
