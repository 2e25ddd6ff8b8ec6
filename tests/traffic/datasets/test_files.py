"""Files as people save them give the clean file's prompts, or are refused with line and cause."""

import gzip
import io
import json
import random
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from optiserve.config.workload import Requests
from optiserve.records.errors import InputError
from optiserve.traffic.datasets import files, json_rows
from optiserve.traffic.datasets.source import DatasetSource
from tests.traffic.datasets.reading import chat, lines, one_lap, prompts, source_of

ONE, TWO = 'Grüße, "Welt"; ja', "Zwei"
QUOTED = '"' + ONE.replace('"', '""') + '"'
ROWS = [{"prompt": ONE}, {"prompt": TWO}]


def read(folder, content, name):
    return prompts(source_of(folder, content, name, output_tokens=4))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("a.json", json.dumps([ONE, TWO], indent=2, ensure_ascii=False)),
        ("a.CSV", f"id, Question\r\n1, {QUOTED}\r\n,\r\n2,{TWO}\r\n"),
        ("a.txt", f"\r\n{ONE}\r\n{TWO}"),
        ("a.txt", f"Prompt\tnote\r\n{QUOTED}\tx\r\n{TWO}\r\n"),
    ],
)
def test_any_encoding(tmp_path, name, content, encoding):
    assert read(tmp_path, content.encode(encoding), name) == [ONE, TWO]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"id;prompt\n1;{QUOTED}\n2;{TWO}\n"),
        ("a.tsv", f"prompt\tid\n{ONE}\t1\n{TWO}\t2\n"),
        ("a.csv", f"prompt\n{ONE}\n{TWO}\n"),
        ("a.csv", f"Questions\n\nsep=;\nUser Prompt;;\n{QUOTED};;\n;;\n{TWO};;\n"),
        ("a.csv", f"id,prompt\n1,{QUOTED} \nid,prompt\n2,{TWO}\n"),
        ("a.md", f"| id | prompt |\n|---|---|\n| 1 | {ONE} |\n| 2 | {TWO} |\n"),
        ("a.txt", f"prompt\n{ONE}\n{TWO}\n"),
        ("a.txt", lines(*ROWS)),
        ("a", lines(*ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.json", f"// Saved by hand\n[{json.dumps(ROWS[0])},\n{json.dumps(ROWS[1])},\n]"),
        ("a.json", json.dumps({"version": 1, "tags": ["x"], "examples": ROWS}, indent=1)),
        ("a.json", json.dumps({"result": {"items": ROWS}})),
        ("a.json", json.dumps({"train": ROWS[:1], "test": ROWS[1:]})),
        ("a.json", json.dumps({"features": [{"name": "x"}], "rows": [{"row": r} for r in ROWS]})),
        ("a.json", json.dumps({"name": "mine", "prompts": [ONE, TWO]})),
        ("a.json", json.dumps({"first": ROWS[0], "second": ROWS[1]})),
        ("a.json", json.dumps({"id": [1, 2], "prompt": [ONE, TWO]})),
        ("a.json", json.dumps({"prompt": {"0": ONE, "1": TWO}})),
        ("a.json", json.dumps({"conversations": [{"messages": chat(t)} for t in (ONE, TWO)]})),
        ("a.json", json.dumps([chat(ONE), chat(TWO)])),
        ("a.jsonl", lines(chat(ONE), chat(TWO))),
        ("a.jsonl.gz", gzip.compress(lines(*ROWS).encode(), mtime=0)),
    ],
)
def test_any_layout(tmp_path, name, content):
    assert read(tmp_path, content, name) == [ONE, TWO]


def test_parquet_rows_bring_their_own_lengths(tmp_path):
    rows = [{"messages": chat("a"), "max_tokens": 3}, {"messages": chat("b"), "max_tokens": 9}]
    parquet.write_table(pa.Table.from_pylist(rows), saved := io.BytesIO())
    turns = [each.turns[0] for each in one_lap(source_of(tmp_path, saved.getvalue(), "a.parquet"))]
    assert {(t.messages[0].content, t.output_tokens) for t in turns} == {("a", 3), ("b", 9)}


def test_lines_that_only_look_like_a_header_or_json_are_prompts(tmp_path):
    texts = ["[INST] Hello", "Question, please", "text", "a\u2028b"]
    assert read(tmp_path, "\n".join(texts), "a.txt") == sorted(texts)


def test_a_cell_may_span_lines_or_begin_with_a_quotation(tmp_path):
    content = 'prompt\n"One\n\ntwo"\n"To be" - go on\n'
    assert read(tmp_path, content, "a.csv") == ['"To be" - go on', "One\n\ntwo"]


def test_an_accent_far_into_a_legacy_file_is_read(tmp_path):
    content = ("x" * 100_000 + "\nCafé\n").encode("windows-1252")
    source = source_of(tmp_path, content, "a.txt", output_tokens=4)
    assert prompts(source)[0] == "Café"
    assert "Windows-1252" in source.profile.notes[0]


def test_a_character_that_cannot_be_decoded_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 8)
    source = source_of(tmp_path, b"Plain at first\nCaf\xe9 later\n", "a.txt", output_tokens=4)
    assert "could not be decoded, as in line 2. Save the file as UTF-8." in source.profile.notes[-1]


def test_a_file_that_starts_as_ascii_is_read_as_utf_8(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 40)
    source = source_of(tmp_path, lines({"prompt": "Name rivers."}) * 3 + '"Grüße"', output_tokens=4)
    assert prompts(source) == ["Grüße", "Name rivers."]
    assert not any("Unicode" in note or "decoded" in note for note in source.profile.notes)


def workbook():
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("sheet.xml"), "<prompt/>")
    return saved.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2 is not JSON"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}', "line 3 is not JSON"),
        ("a.json", "[" * 100_000, "Too deep a nesting"),
        ("a.jsonl", lines(ROWS[0], {"ask": "a"}, {"ask": "b"}), "2 of its 3 .* line 2, .* `ask`"),
        ("a.jsonl", lines({"prompt": [5, 6, 7]}), "have no prompt"),
        ("a.jsonl", "", "holds no prompts"),
        ("a.csv", "prompt\n", "holds no prompts"),
        ("a.csv", "Why?\nHow?\n", "no column is named as a prompt. Its first line is `Why\\?`"),
        ("a.csv", "kind,ask\ntext,Why?\ntext,How?\n", "no column is named as a prompt"),
        ("a.csv", "id,kind,ask\n1,question,Why?\n2,order,Go\n", "no column is named as a prompt"),
        ("a.csv", 'prompt\nok\n"Open\nnext\nlast\n', "a.csv:3: a quote opens"),
        ("a.csv", 'prompt\n"Open\n"Again\n', "a.csv:2: a quote opens"),
        ("a.csv", "id,prompt\n1,a\n2,Hello, world\n", "a.csv:3: this row has 3 cells"),
        ("a.csv", "prompt,,\nHello, world,\n", "a.csv:2: this row has 3 cells"),
        (
            "a.csv",
            "prompt,output_tokens\nHello, world\n",
            "not a whole number. The first is line 2",
        ),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are `prompt`"),
        ("a.xlsx", workbook(), "not text"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    "wrap", [lambda rows: rows, lambda rows: {"about": {"v": 1}, "data": rows, "count": 60}]
)
def test_a_document_larger_than_a_row_may_be_is_read_piece_by_piece(tmp_path, monkeypatch, wrap):
    monkeypatch.setattr(json_rows, "MAX_ROW", 200)
    monkeypatch.setattr(json_rows, "_CHUNK", 37)
    texts = [f"{number}: " + "]}, " * (number % 9) + "end" for number in range(60)]
    rows = [{"messages": chat(text)} for text in texts]
    assert read(tmp_path, json.dumps(wrap(rows), indent=1), "a.json") == sorted(texts)
    for content in (json.dumps(wrap([{"prompt": "x" * 300}])), lines({"prompt": "x" * 300})):
        with pytest.raises(InputError, match="over the limit of 200 characters in a row"):
            read(tmp_path, content, "a.json")


def test_a_file_past_a_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    with (tmp_path / "big.jsonl").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 8,000,000,000 bytes"):
        DatasetSource(Requests(dataset=str(tmp_path / "big.jsonl")))
    monkeypatch.setattr(files, "MAX_LINES", 10)
    with pytest.raises(InputError, match="over the limit of 10 lines"):
        read(tmp_path, "not JSON\n" * 11, "a.jsonl")


def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path):
    generator = random.Random(0)
    rows = [*ROWS, {"body": {"messages": chat("a", "b", "c"), "max_tokens": 3}}, {"turns": ["d"]}]
    samples = {"a.json": json.dumps({"data": rows}), "a.csv": f"id,prompt\n1,{QUOTED}\n2,b\n"}
    outcomes = set()
    for name, sample in list(samples.items()) * 150:
        at = generator.randrange(len(sample))
        damage = generator.choice(["", '"', "[]", "{}", "\n", ",", "null", "\0", "\\ud800", "1"])
        try:
            outcomes.add(bool(read(tmp_path, sample[:at] + damage + sample[at + 1 :], name)))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.slow
def test_a_dataset_in_the_hub_s_layout_is_loaded_by_its_library(tmp_path):
    folder, env = tmp_path / "questions", {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    folder.mkdir()
    (folder / "train.jsonl").write_text(lines(*ROWS))
    (folder / "test.jsonl").write_text(lines({"prompt": "Held out"}))
    source = DatasetSource(Requests(dataset=str(folder), output_tokens=2), env=env)
    assert prompts(source) == [ONE, TWO]
    assert "The split `train` is read." in source.profile.notes
    assert (tmp_path / "hub").is_dir()
    with pytest.raises(InputError, match="Cannot load the dataset nobody/nothing"):
        DatasetSource(Requests(dataset="nobody/nothing"), env=env)
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="Name the file in it"):
        DatasetSource(Requests(dataset=str(empty)), env=env)
