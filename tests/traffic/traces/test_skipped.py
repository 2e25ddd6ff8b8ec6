"""Every row is used or accounted for, and a file that is broken or too large is refused."""

import gzip

import pyarrow as pa
import pytest
from pyarrow import parquet

from optiserve.records.errors import InputError
from optiserve.traffic.traces import files
from optiserve.traffic.traces.source import TraceSource
from tests.traffic.traces.reading import (
    ROWS,
    assert_holds_the_rows,
    lines,
    refusal,
    source_of,
    table,
)

RECORDS = [{"t": t, "isl": prompt, "osl": output} for t, prompt, output in ROWS]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("soon,5,5", "have no readable time"),
        ("3,many,5", "have no readable prompt length"),
        ("3,-5,5", "have no readable prompt length"),
        ("3,5,2.5", "have no readable answer length"),
        ("3,5,0", "have no answer, and so failed"),
        ("3,5,", "have no answer, and so failed"),
        ("3,,NULL", "have no token counts, and so failed or called no model"),
        ("3,0,5", "have a prompt of 0 tokens"),
        ("3,1e30,5", "have over 20,000,000 tokens"),
        ("3,20000,1", "are longer than the context of 20,000 tokens"),
        ("3,5,5,5", "have more cells than the header, or a stray quote"),
    ],
)
def test_a_row_that_is_left_out_has_its_reason_and_line(tmp_path, row, reason):
    source = source_of(tmp_path, table([*ROWS[:2], [row], *ROWS[2:]]), context=20_000)
    assert_holds_the_rows(source, skipped=1)
    assert source.profile.skipped == {reason: 1}
    assert f"The first of the rows that {reason} is line 4." in source.profile.notes


@pytest.mark.parametrize("line", ['{"t": 3, "isl"', "null", '{"t": 3, "isl": true, "osl": 4}'])
def test_a_broken_line_spoils_only_itself(tmp_path, line):
    source = source_of(tmp_path, f"{lines(RECORDS[:2])}{line}\n{lines(RECORDS[2:])}")
    assert_holds_the_rows(source, skipped=1)
    assert source.profile.notes[-1].endswith("is line 3.")


@pytest.mark.parametrize(
    "content",
    [
        table([(*row, '"a\nb"') for row in ROWS], "t,isl,osl,text") + "31,x,5\n",
        lines([{}] * 5 + RECORDS).replace("{}", "") + '{"t": 31, "isl": "x", "osl": 5}',
    ],
)
@pytest.mark.parametrize("chunk", [1, 17, 40])
def test_rows_and_their_lines_do_not_depend_on_the_chunks(tmp_path, monkeypatch, content, chunk):
    monkeypatch.setattr(files, "CHUNK", chunk)
    source = source_of(tmp_path, content)
    assert_holds_the_rows(source, skipped=1)
    assert source.profile.notes[-1].endswith("is line 10.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no requests"),
        (table([]), "holds no requests"),
        (table([(1, "", "")]), "1 of its 1 rows have no token counts"),
        (table([*ROWS, *[("soon", 1, 1)] * 5]), "5 of its 9 rows have no readable time"),
        (table([(1, 30_000, 5)]), "Raise server.max-model-len"),
        (table([(0, '"5', 5), *ROWS]), "log:2: a quote opens here"),
        ('[\n{"t": 1, "isl": 1, "osl": 1},\n{"t": oops}]', "log:3: this is not valid JSON"),
        (gzip.compress(table(ROWS).encode(), mtime=0)[:-12], "cannot be read"),
        (b"PAR1 cut short", "cannot be read"),
        (b"PK\x03\x04", "a workbook or an archive"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, content, cause):
    assert cause in refusal(tmp_path, content, context=20_000)


def test_too_large_a_file_is_refused_unread(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 8,000,000,000 bytes"):
        TraceSource(tmp_path / "log")


def test_too_many_rows_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROWS", 100)
    monkeypatch.setattr(files, "CHUNK", 50)
    ambiguous = ('"1,250"', 5, 5)
    assert "over the limit of 100 rows" in refusal(tmp_path, table([ambiguous] * 101))


def test_too_many_rows_of_parquet_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("optiserve.traffic.traces.parquet.MAX_ROWS", 3)
    parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "log")
    with pytest.raises(InputError, match="over the limit of 3 rows"):
        TraceSource(tmp_path / "log")


def test_too_long_a_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 100)
    assert "log:6: it is over the limit of 100 char" in refusal(tmp_path, table(ROWS) + "9" * 200)
