"""Numbers and settings as a reader wants them, the same in the terminal and on the page."""

import math
from collections.abc import Sequence

from optiserve.records.candidate import FlagValue, as_text
from optiserve.records.price import Price


def number(value: float | None) -> str:
    """Return three significant digits, with no exponent for a figure of ordinary size."""
    if value is None or not math.isfinite(value):
        return "n/a"
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def setting(value: FlagValue) -> str:
    return "unset" if value is None else as_text(value)


def listing(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def count(how_many: int, noun: str) -> str:
    """Return a number with its noun, as in `1 trial` and `2 launches`."""
    ending = "es" if noun.endswith("ch") else "s"
    return f"{how_many:,} {noun}{'' if how_many == 1 else ending}"


def percent(share: float) -> str:
    """Return a share in whole percent, or with a decimal if it is near 0 or 1."""
    if 0 < share < 0.01:
        return f"{100 * share:.1g}%"
    return f"{share:.1%}" if 0.99 < share < 1 else f"{share:.0%}"


def price_text(price: Price) -> str:
    """Return the end of a sentence, such as `about 25 GPU-minutes, in 9 launches.`"""
    minutes = count(round(float(f"{max(price.gpu_minutes, 1):.2g}")), "GPU-minute")
    assumed = f" That assumes {price.assumed}." if price.assumed else ""
    return f"about {minutes}, in {price.launches:,} launch{'es' * (price.launches != 1)}.{assumed}"
