"""Small plots in text, as wide as the terminal allows and in the characters that it has."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from optiserve.report.wording import percent

BLOCKS, ASCII = " ▁▂▃▄▅▆▇█", " .:-=+*%#"
"""Characters from an empty cell to a full one."""
_MOST_ROWS = 8
_LONGEST_BAR = 40


def bars(bins: Sequence[tuple[float, float, float]], width: int, ramp: str) -> Iterator[str]:
    """Yield a row for every few bins, with their lengths, their share and a bar."""
    step = math.ceil(len(bins) / _MOST_ROWS)
    groups = [bins[start : start + step] for start in range(0, len(bins), step)]
    labels = [_lengths(group[0][0], group[-1][1] - 1) for group in groups]
    shares = [sum(share for _, _, share in group) for group in groups]
    for label, share in zip(labels, shares, strict=True):
        row = f"{label:>{max(map(len, labels))}} {percent(share):>6} "
        cells = share / max(shares) * min(width - len(row), _LONGEST_BAR)
        yield (row + ramp[-1] * math.ceil(cells)).rstrip()


def sparkline(values: Sequence[float], width: int, ramp: str) -> str:
    """Return one character for each value, or for the mean of a few, on a scale from zero."""
    means = [part.mean() for part in np.array_split(np.array(values), min(width, len(values)))]
    return "".join(ramp[math.ceil(each / (max(means) or 1) * (len(ramp) - 1))] for each in means)


def _lengths(least: float, most: float) -> str:
    return f"{least:,.0f}" if most <= least else f"{least:,.0f}-{most:,.0f}"
