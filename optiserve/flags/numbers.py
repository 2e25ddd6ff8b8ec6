"""Numbers as vLLM lets its flags spell them."""

import math
import re
from decimal import Decimal

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
_LONGEST_NUMBER = 40
"""Longer text is taken for no number, which bounds the cost of the arithmetic."""


def read_number(text: str) -> int | float | None:
    """Parse `8192`, `1e-3`, `8k` (8,000) or `8K` (8,192). Return None for any other text."""
    match = re.fullmatch(rf"({NUMBER})([kmgtKMGT]?)", text.strip())
    if match is None or len(text) > _LONGEST_NUMBER:
        return None
    digits, suffix = match.groups()
    value = Decimal(digits)
    if suffix:
        value *= (1024 if suffix.isupper() else 1000) ** ("kmgt".index(suffix.lower()) + 1)
    if value == value.to_integral_value() and (suffix or "." not in digits):
        return int(value) if abs(value) < 2**63 else None
    return float(value) if math.isfinite(value) else None
