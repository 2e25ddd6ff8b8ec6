"""Turns a column's cells into numbers or ids, however a program or a spreadsheet spelled them."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.util import hash_array

from optiserve.records.errors import Problem

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Counts = NDArray[np.int32]
Keys = NDArray[np.uint64]

_DECIMAL = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_SPACING = "[\\s'\N{RIGHT SINGLE QUOTATION MARK}\N{REPLACEMENT CHARACTER}\\x00]"
"""What may group digits. An older spreadsheet's no-break space arrives as an unreadable one."""
_BLANKS = pa.array(
    ["", "-", "-1", "null", "none", "nil", "undefined", "nan", "na", "n/a", "<na>", "\\n"]
)


def as_text(cells: pa.Array) -> pa.Array:
    """Return the cells as trimmed text. Those of a type that has no spelling become null."""
    if pa.types.is_nested(cells.type):
        return pa.nulls(len(cells), pa.string())
    try:
        return pc.utf8_trim_whitespace(cells.cast(pa.string()))
    except pa.ArrowInvalid:
        # Databases write UUIDs and hashes to Parquet as bytes, which are no text.
        return pa.array(
            [each.hex() if each else "" for each in cells.cast(pa.binary()).to_pylist()]
        )


def floats(cells: pa.Array) -> Floats:
    """Return numbers, or their plain spellings, with NaN for null."""
    return np.asarray(cells.cast(pa.float64(), safe=False), dtype=np.float64)


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False), dtype=bool)


class Numbers:
    """Reads one column, batch after batch. What is no number becomes NaN.

    The first cells with a point or a comma settle which of the two marks the decimals. `unit` is
    the pattern of a word that may follow a number.
    """

    def __init__(self, unit: str, are_whole: bool, may_have_decimal_commas: bool) -> None:
        self._unit = unit
        self._are_whole = are_whole
        self._point_may_group = are_whole or may_have_decimal_commas
        self._decimal_mark: str | None = None

    def read(self, cells: pa.Array) -> Floats:
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            return floats(cells)
        text = as_text(cells)
        has_points = pc.any(pc.match_substring(text, ".")).as_py()
        if self._decimal_mark == "." or not has_points:
            with contextlib.suppress(pa.ArrowInvalid):
                return floats(text)
        text = pc.utf8_normalize(text, "NFKC")
        text = pc.replace_substring_regex(text, f"(?i){_SPACING}|({self._unit})$", "")
        self._decimal_mark = self._decimal_mark or self._settle(text)
        grouping = "." if self._decimal_mark == "," else ","
        is_grouped = matches(text, rf"^\d{{1,3}}([{grouping}]\d{{3}})+([^{grouping}\d]\d*)?$")
        text = pc.if_else(is_grouped, pc.replace_substring(text, grouping, ""), text)
        if self._decimal_mark == ",":
            text = pc.replace_substring(text, ",", ".")
        return floats(pc.if_else(matches(text, _DECIMAL), text, None))

    def _settle(self, text: pa.Array) -> str | None:
        """Return the mark of the decimals, or None if these cells have neither."""
        marks = {".": ",", ",": "."}
        votes = {
            mark: int(
                matches(text, rf"^\d[\d{other}]*[{mark}](\d\d?|\d{{4,}})([eE].*)?$").sum()
                + matches(text, rf"^(0|\d{{4,}}|[\d{other}]+[{other}]\d+)[{mark}]\d{{3}}$").sum()
                + matches(text, rf"^\d+([{other}]\d{{3}}){{2,}}$").sum()
            )
            for mark, other in marks.items()
        }
        unsure = text.filter(matches(text, r"^[1-9]\d{0,2}[.,]\d{3}$"))
        # One stray fraction among whole numbers with separators settles nothing.
        if max(votes.values()) > (len(unsure) // 2 if self._are_whole else 0):
            return max(votes, key=votes.__getitem__)
        if not len(unsure):
            return None
        example = str(unsure[0])
        mark = example[-4]
        has_bare = matches(text, r"^[1-9]\d*$").any()
        if self._are_whole:
            is_padded = not has_bare and matches(unsure, "000$").all()
            return mark if is_padded else marks[mark]
        if has_bare and (mark == "," or self._point_may_group):
            return marks[mark]
        if mark == ",":
            raise Problem(
                f"has {example}, whose comma may mark decimals or thousands.\n"
                "Write these numbers with a decimal point, and with no thousands separator."
            )
        return mark


def are_blank(cells: pa.Array) -> NDArray[np.bool_]:
    """Return which cells are null, empty, or a word for nothing."""
    return np.asarray(pc.is_in(pc.utf8_lower(as_text(cells).fill_null("")), _BLANKS), dtype=bool)


def keys(cells: pa.Array) -> Keys:
    """Return a hash of each id, which is 0 where there is none."""
    encoded = as_text(cells).fill_null("").dictionary_encode()
    distinct = encoded.dictionary
    if pc.any(pc.ends_with(distinct, ".0")).as_py():
        distinct = pc.replace_substring_regex(distinct, r"^(-?\d+)\.0$", r"\1")
    hashed = hash_array(distinct.to_numpy(zero_copy_only=False), categorize=False)
    found: Keys = np.where(are_blank(distinct), np.uint64(0), hashed)
    return found[np.asarray(encoded.indices, dtype=np.int32)]


def id_lists(cells: pa.Array) -> tuple[Keys, Integers]:
    """Return the ids of all the cells, and how many each has. A cell is a list, or spells one."""
    if not hasattr(cells.type, "value_field"):
        words = pc.replace_substring_regex(as_text(cells), r"""\.0\b|[\[\](){},;|'"]""", " ")
        words = pc.utf8_trim_whitespace(words)
        cells = pc.utf8_split_whitespace(pc.if_else(pc.equal(words, ""), None, words))
    counts = np.asarray(pc.list_value_length(cells).fill_null(0), dtype=np.int64)
    ids = pc.list_flatten(cells)
    for kind in (pa.int64(), pa.uint64()):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return np.asarray(ids.cast(kind).fill_null(0)).view(np.uint64), counts
    return keys(ids), counts
