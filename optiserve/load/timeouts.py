"""How long a load generator may take before it counts as hung. All figures are seconds."""

from optiserve.config.fields import listed
from optiserve.flags.numbers import read_number

IMPORT_SECONDS = 600.0
"""The limit on a tool's first start. Torch can take minutes to import from a cold network disk."""
_CLIENT_START = 120.0
_LEVEL_START = 15.0
"""What a busy machine is allowed for starting the tool with its tokenizer, and each level."""
_COUNTED_LEVEL = 3600.0
"""A level that ends after a count of requests lasts as long as the server makes it."""
_OVERRUN_SHARE, _LEAST_OVERRUN = 0.25, 30.0
"""A run with a duration may pass it by this share, and at least by this long."""


def timed_timeout(seconds: float, levels: int) -> float:
    """Return the limit for a run whose levels are set to last `seconds` in all."""
    overrun = max(_LEAST_OVERRUN, seconds * _OVERRUN_SHARE)
    return seconds + overrun + levels * _LEVEL_START + _CLIENT_START


def counted_timeout(arrival_seconds: float, levels: int = 1) -> float:
    """Return the limit for a run that ends after a count of requests."""
    return arrival_seconds + levels * _COUNTED_LEVEL + _CLIENT_START


def seconds_to_arrive(count: object, rates: object) -> float:
    """Return how long `count` requests take to arrive at one rate, or at each of a list in turn."""
    known = map(number_or_zero, listed(rates))
    return sum(number_or_zero(count) / rate for rate in known if rate > 0)


def number_or_zero(option: object) -> float:
    return float(read_number(str(option)) or 0)
