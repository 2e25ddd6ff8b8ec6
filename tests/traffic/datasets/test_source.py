"""A dataset as sessions: lengths, shared text, laps, the context and the sample."""

import random
import statistics

import pytest

from optiserve.config.workload import Workload
from optiserve.records.errors import InputError
from optiserve.traffic.datasets import sample
from optiserve.traffic.sharing import hits
from optiserve.traffic.source import Ask
from optiserve.traffic.workload import Traffic
from tests.standin.model import write_model
from tests.traffic.datasets.reading import chat, lines, one_lap, prompts, source_of

SYSTEM = "Answer in plain words. " * 8
TALKS = lines(
    *(
        {"messages": chat(f"{n} Hello", "Hi. " * 9, f"Go on {n}", "Yes", system=SYSTEM)}
        for n in "abc"
    )
)


@pytest.fixture
def model(tmp_path):
    """Its tokenizer has a token for each character."""
    return str(write_model(tmp_path / "model"))


def test_lengths_are_counted_with_the_model_s_tokenizer(tmp_path, model):
    content = TALKS + lines({"prompt": "word " * 10_000, "output": "Done"})
    source = source_of(tmp_path, content, model=model)
    turns = [turn for session in one_lap(source) for turn in session.turns]
    assert [turn.prompt_tokens for turn in turns] == [
        len("\n".join(message.content for message in turn.messages)) for turn in turns
    ]
    assert {turn.output_tokens for turn in turns} == {36, 3, 4}
    assert (source.profile.requests, source.profile.sessions) == (7, 4)
    assert source.profile.longest == 50_004
    assert not any("estimated" in note for note in source.profile.notes)


def test_spans_say_what_the_texts_share_to_within_a_block(tmp_path, model):
    generator = random.Random(0)
    documents = ["".join(generator.choices("abcdef ", k=size)) for size in (100, 300)]
    rows = ({"prompt": f"{generator.choice(documents)}{n}?"} for n in range(10))
    source = source_of(tmp_path, TALKS + lines(*rows), model=model, output_tokens=4)
    turns = [turn for session in one_lap(source) for turn in session.turns]
    texts = ["\n".join(message.content for message in turn.messages) for turn in turns]

    def common(a, b):
        return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))

    for index, hit in enumerate(hits(turns)):
        truly = max((common(earlier, texts[index]) for earlier in texts[:index]), default=0)
        assert truly - 16 < hit <= truly
    assert source.profile.prefix_reuse > 0.6


def test_each_lap_has_every_row_once_and_shares_nothing_with_another(tmp_path):
    source = source_of(tmp_path, TALKS)
    sessions = source.sessions(Ask(1, 12))
    assert [each.lap for each in sessions] == [0, 0, 0, 1, 1, 1]
    laps = [sessions[:3], sessions[3:]]
    assert [len({each.turns[0].messages for each in lap}) for lap in laps] == [3, 3]
    first, second = ({s.text for each in lap for s in each.turns[1].spans} for lap in laps)
    assert first.isdisjoint(second)


def test_the_seed_picks_the_rows(tmp_path):
    content = "\n".join(f"line {number}" for number in range(1000))
    source = source_of(tmp_path, content, "a.txt", output_tokens=4)
    first, again, other = (source.sessions(Ask(seed, 10, 5.0)) for seed in (1, 1, 2))
    assert first == again
    assert len({each.turns for each in first + other}) > 15
    assert first[-1].start == pytest.approx(2.0)


def test_conversations_pause_and_are_under_way_when_a_load_opens(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(TALKS)
    workload = Workload(dataset=str(path), think_time="5s", requests=40, load={"rate": 4})
    load = Traffic(workload).draw(workload, seed=1, cache_tokens=100_000)
    whole = [each for each in load.sessions if len(each.turns) == 2]
    assert {(each.turns[0].pause, each.turns[1].pause) for each in whole} == {(0, 5)}
    assert any(len(each.turns[0].messages) == 4 for each in load.sessions)
    assert load.warmup
    assert all(each.turns[0].messages for each in load.warmup)


def test_every_row_is_used_or_counted(tmp_path, model):
    content = lines(
        {"prompt": "short"},
        {"prompt": "long " * 100},
        {"prompt": "short"},
        {"title": "none"},
        {"messages": chat("Hello", "long " * 100, "More")},
    )
    source = source_of(tmp_path, content, context=200, model=model, output_tokens=20)
    assert prompts(source) == ["Hello", "short"]
    assert source.profile.requests == 2
    assert source.profile.skipped == {
        "have no prompt": 1,
        "repeat another row's prompt": 1,
        "are longer than the context of 200 tokens": 1,
    }
    notes = " ".join(source.profile.notes)
    assert "context of 200 tokens, one is line 2." in notes
    assert "as they would pass the context: 1." in notes


def test_no_drawn_answer_passes_the_context(tmp_path, model):
    content = "\n".join(f"{number} " * 20 for number in range(50))
    lengths = {"median": 50, "p95": 400}
    source = source_of(tmp_path, content, "a.txt", 200, model, output_tokens=lengths)
    turns = [each.turns[0] for each in source.sessions(Ask(3, 500))]
    assert max(turn.prompt_tokens + turn.output_tokens for turn in turns) < 200
    assert len({turn.output_tokens for turn in turns}) > 50


def test_a_dataset_that_does_not_fit_the_context_is_refused(tmp_path):
    with pytest.raises(InputError, match="100% of its rows may be longer than the context of 64"):
        source_of(tmp_path, "long " * 100, "a.txt", context=64, output_tokens=4)


@pytest.mark.parametrize(("limit", "size"), [("SAMPLE_ROWS", 500), ("SAMPLE_CHARACTERS", 200_000)])
def test_the_sample_of_a_sorted_file_stands_for_all_of_it(tmp_path, monkeypatch, limit, size):
    monkeypatch.setattr(sample, limit, size)
    texts = [f"{number:04} " + "x" * (number // 5) for number in range(4000)]
    source, backwards = (
        source_of(tmp_path, "\n".join(rows), "a.txt", output_tokens=4)
        for rows in (texts * 2, texts[::-1])
    )
    profile = source.profile
    assert (profile.requests, profile.skipped) == (4000, {"repeat another row's prompt": 4000})
    assert profile.prompt_tokens.mean == pytest.approx(statistics.mean(map(len, texts)) / 4, 0.08)
    assert profile.prompt_tokens == backwards.profile.prompt_tokens
    assert 400 < len(set(prompts(source))) < 600
    assert "of its 8,000 rows is measured and sent" in profile.notes[0]
