import json

import pytest

from optiserve.records.errors import InputError
from optiserve.traffic.dataset import Prompt, draw_prompts

TEXT = 'Grüße, "Welt"\u2028!'
CHAT = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "Hallo"}]
SHARE_GPT = [{"from": "human", "value": TEXT}, {"from": "gpt", "value": "Hallo"}]


def draw(path, count=1, seed=0, output_tokens=5):
    return draw_prompts(str(path), output_tokens, count, seed, cache_is_reset=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"prompt": TEXT}, ensure_ascii=False) + "\r\n\r\n"),
        ("a.jsonl", json.dumps({"messages": CHAT})),
        ("a.json", json.dumps([{"conversations": []}, {"conversations": SHARE_GPT}], indent=2)),
        ("a.json", json.dumps([TEXT, TEXT])),
        ("a.CSV", 'id, Question\r\n1,"' + TEXT.replace('"', '""') + '"\r\n'),
        ("a.txt", f"\r\n{TEXT}\r\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    first, second = draw(tmp_path / name, count=2)
    assert first == Prompt(TEXT, 5)
    assert second.text.endswith(" " + TEXT)


def test_parquet_rows_bring_their_own_lengths(tmp_path):
    import pandas as pd

    pd.DataFrame({"text": ["a", "b"], "output_tokens": [3, 9]}).to_parquet(tmp_path / "a.parquet")
    prompts = draw(tmp_path / "a.parquet", count=2, output_tokens=None)
    assert set(prompts) == {Prompt("a", 3), Prompt("b", 9)}


def test_the_seed_picks_the_rows(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("\n".join(f"line {number}" for number in range(1000)))
    assert draw(path, 10, seed=1) == draw(path, 10, seed=1)
    assert len({*draw(path, 10, seed=1), *draw(path, 10, seed=2)}) > 15


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n{"prompt": ', "line 2 is not JSON"),
        ('{"title": "a"}', "holds no prompts"),
        ("", "holds no prompts"),
        ('{"prompt": "a"}', "row 1 does not say how many tokens"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=cause):
        draw(tmp_path / "a.jsonl", output_tokens=None)
