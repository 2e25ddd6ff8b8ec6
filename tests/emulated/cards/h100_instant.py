"""The H100 with no start-up delay, for tests that have no use for one."""

import math
from dataclasses import replace

from tests.emulated.cards import h100

CARD = replace(
    h100.CARD,
    load_bytes_per_second=math.inf,
    cold_compile_seconds=0,
    warm_compile_seconds=0,
    capture_seconds=0,
)
