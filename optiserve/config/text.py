"""Turning the bytes of a user's file into text, and finding what separates its cells."""

import json
import logging

from bs4 import UnicodeDammit

LEGACY_ENCODING = "windows-1252"
"""What bytes are read as if they are not Unicode. It cannot be told from other code pages."""
_SAMPLE_CHARACTERS = 16_384
"""How much of a CSV decides its separator. The time grows with the square of a cell's length."""

# For an empty file, the library would print that it had replaced characters.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def decode(raw: bytes) -> tuple[str, bool]:
    """Return the text, and whether its encoding is certain, which only Unicode's is.

    UTF-8, UTF-16 and UTF-32 are read with or without a byte-order mark.
    """
    read = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), LEGACY_ENCODING])
    text = (read.unicode_markup or "").lstrip("\ufeff").rstrip("\x1a\0")
    return text, (read.original_encoding or "utf").startswith("utf")


def separator_of(sample: str) -> str:
    """Return the separator of the CSV that begins with `sample`: a comma, unless another fits."""
    from clevercsv.detect import Detector

    sample = sample[:_SAMPLE_CHARACTERS].replace("\0", "")
    dialect = Detector().detect(sample, delimiters=list(",;\t|"))
    return (dialect and dialect.delimiter) or ","
