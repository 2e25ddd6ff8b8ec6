import pytest

from optiserve.engines.replay.table import read_table
from optiserve.records.errors import InputError

PLAIN = "tokens,share,eager,speed\n4000,0.9,True,1200.5\n8000,0.85,False,\n16000,0.9,False,980.25\n"
ROWS = [
    (0, {"tokens": 4000, "share": 0.9, "eager": True}, 1200.5),
    (1, {"tokens": 8000, "share": 0.85, "eager": False}, None),
    (2, {"tokens": 16000, "share": 0.9, "eager": False}, 980.25),
]
GERMAN = PLAIN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, params=("tokens", "share", "eager"), **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, params, "speed", **options)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        ("Résumé of the sweep,,,\n,,,\n" + PLAIN + ",,,\n").encode("cp1252"),
        "sep=;\n" + GERMAN,
        GERMAN.replace("000;", ".000;").replace("1200", "1.200"),
        PLAIN.replace("4000", '"4,000"').replace("1200.5", '"1,200.50"'),
        PLAIN.replace("0.9,", "90%,").replace("8000", "8.00E+03"),
        PLAIN.upper().replace(",", " , "),
        PLAIN.replace("False,\n", "False\n") + "Total,,,2180.75\n",
        PLAIN.replace("False,\n", "False,#N/A\n"),
        PLAIN.replace("True", "Tr\0ue"),
        pytest.param(
            GERMAN.replace("speed", "speed;note").replace(
                "1200,5", '1200,5;"' + "a" * 99_999 + '"'
            ),
            id="a long note",
        ),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    rows = read(tmp_path, content).rows
    assert [(row.index, row.settings, row.score) for row in rows] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"PK\x03\x04", "is a workbook"),
        (PLAIN.replace("speed", "speeds"), "Did you mean speeds?"),
        (PLAIN.replace("980.25", "fast"), "table.csv:4: 'fast' under speed is not a number"),
        (PLAIN.replace("980.25", "inf"), "is not a number"),
        (PLAIN.replace("980.25", "980,25"), "table.csv:4 has 5 cells"),
        (PLAIN.replace("eager", "share"), "2 columns are named share"),
        ("tokens,share,eager,speed\n1,1,True,\n", "no row with a number"),
        ("tokens;share;eager;speed\n1;1;True;1,234\n", "decimal mark or a thousands separator"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_rows_with_the_same_settings_are_averaged_under_the_first_index(tmp_path):
    table = read(tmp_path, PLAIN, ["share"])
    assert [(row.index, row.score) for row in table.rows] == [(0, 1090.375), (1, None)]
    assert "averaged" in table.notices[0]


def test_a_warm_start_needs_only_some_of_the_columns(tmp_path):
    assert read(tmp_path, PLAIN, ["tokens", "other"], overlap=True).params == ["tokens"]
    with pytest.raises(InputError, match="at least one setting in common"):
        read(tmp_path, PLAIN, ["other"], overlap=True)


def test_a_word_among_numbers_is_pointed_out(tmp_path):
    (notice,) = read(tmp_path, PLAIN.replace("0.85", "#DIV/0!")).notices
    assert "table.csv:3: '#DIV/0!' is not a number" in notice
