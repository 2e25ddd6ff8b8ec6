"""What is taken from a row: its prompts, its conversation and the length of its answers."""

import json
import random

import pytest

from optiserve.records.errors import InputError
from optiserve.traffic.datasets import names
from optiserve.traffic.datasets.conversation import Unusable, conversation_of
from tests.traffic.datasets.reading import chat, lines, one_lap, prompts, source_of

TALK = ["Q1", "Q1|A1|Q2"]


def speakers(*said):
    return {"conversations": [{"from": who, "value": text} for who, text in said]}


@pytest.mark.parametrize(
    ("row", "sent"),
    [
        ({"instruction": "Do", "input": "this", "output": "x"}, ["Do\n\nthis"]),
        ({"instruction": "Do", "input": "", "text": "Do ### answer"}, ["Do"]),
        ({"instruction": "Do", "text": "this"}, ["Do\n\nthis"]),
        ({"Question": "Why?", "Context": "Facts", "answer": "x"}, ["Facts\n\nWhy?"]),
        ({"question": "Which?", "choices": ["a", "b"]}, ["Which?\n\na\nb"]),
        ({"prompt": "Q", "choices": [{"text": "the answer"}], "context": [5, 6]}, ["Q"]),
        ({"prompt": "Do this now", "instruction": "Do", "input": "this"}, ["Do this now"]),
        ({"user": "someone", "query": "Q"}, ["Q"]),
        ({"system_prompt": "S", "prompt": "Q"}, ["S|Q"]),
        ({"prompt": '["a", "b"]'}, ['["a", "b"]']),
        ({"messages": chat("Q1", "A1", "Q2", system="S")}, ["S|Q1", "S|Q1|A1|Q2"]),
        ({"prompt": "Q1", "messages": chat("Q1", "A1", "Q2", "A2")}, TALK),
        ({"prompt": chat("Q1", "A1", "Q2")}, TALK),
        ({"messages": str(chat("Q1", "A1", "Q2"))}, TALK),
        ({"instruction": "Q2", "history": [["Q1", "A1"]]}, TALK),
        ({"dialog": ["Q1", "A1", "Q2", "A2"]}, TALK),
        ({"conversation": [{"human": "Q1", "assistant": "A1"}, {"human": "Q2"}]}, TALK),
        ({"conversations": {"from": ["human", "gpt", "human"], "value": ["Q1", "A1", "Q2"]}}, TALK),
        (speakers(("Human", "Q1"), ("llama", "A1"), ("Human", "Q2")), TALK),
        (speakers(("patient", "Q1"), ("doctor", "A1"), ("patient", "Q2")), TALK),
        (speakers(("human", "Q1"), ("function_call", "A1"), ("observation", "Q2")), TALK),
        (speakers(("gpt", "Welcome"), ("human", "a"), ("human", "b")), ["Welcome|a\nb"]),
        ({"contents": [{"role": "user", "parts": [{"text": "Q"}]}]}, ["Q"]),
        ({"body": {"messages": chat("Q1", "A1", "Q2")}}, TALK[1:]),
        ({"params": {"system": [{"type": "text", "text": "S"}], "messages": chat("Q")}}, ["S|Q"]),
        ({"request": {"body": json.dumps({"instructions": "S", "input": "Q"})}}, ["S|Q"]),
        ({"messages": chat("Q"), "tools": [{"name": "f"}]}, ['{"name": "f"}|Q']),
    ],
)
def test_a_row_gives_its_whole_prompts(tmp_path, row, sent):
    for content in (lines(row), lines(row, row)):
        assert prompts(source_of(tmp_path, content, output_tokens=4)) == sent


def test_rows_of_one_message_each_are_gathered_into_conversations(tmp_path):
    content = "chat_id,role,content\n1,user,Q1\n1,assistant,A1\n1,user,Q2\n2,user,Other\n2,bot,x\n"
    assert prompts(source_of(tmp_path, content, "a.csv", output_tokens=4)) == ["Other", *TALK]


def test_an_answer_that_was_not_recorded_is_made_up_for_the_next_turn(tmp_path):
    (session,) = one_lap(source_of(tmp_path, lines({"turns": ["Q1", "Q2"]}), output_tokens=30))
    first, second = session.turns
    assert [message.role for message in second.messages] == ["user", "assistant", "user"]
    assert len(second.messages[1].content.split()) == 30
    assert second.prompt_tokens - first.prompt_tokens == pytest.approx(30, abs=3)


@pytest.mark.parametrize(
    "written", [1200, 1200.0, "1200", " 1,200 ", "1.200", "1 200", "1200,00", "1.2E+03"]
)
def test_a_length_as_a_spreadsheet_writes_it(written):
    assert conversation_of({"prompt": "a", "Output Tokens": written}).output_tokens == 1200


@pytest.mark.parametrize("written", ["many", 2.5, 1.125, "2.000", True, [3]])
def test_a_length_that_is_unclear_is_not_guessed(written):
    with pytest.raises(Unusable, match="not a whole number"):
        conversation_of({"prompt": "a", "max_tokens": written})


def test_the_workload_s_length_beats_a_row_s_which_beats_its_recorded_answer(tmp_path):
    content = lines(
        {"prompt": "a", "response": "x" * 40},
        {"prompt": "b", "response": "x" * 40, "max_tokens": 7},
        {"prompt": "c", "response": {"usage": {"completion_tokens": 9}}, "max_tokens": 99},
    )
    for keys, lengths in (({}, [7, 9, 10]), ({"output_tokens": 3}, [3, 3, 3])):
        sessions = one_lap(source_of(tmp_path, content, **keys))
        assert sorted(each.turns[0].output_tokens for each in sessions) == lengths


def test_a_few_rows_without_a_length_take_another_s(tmp_path):
    source = source_of(tmp_path, "prompt,max_tokens\na,5\nb,5\nc,n/a\n", "a.csv")
    assert {each.turns[0].output_tokens for each in one_lap(source)} == {5}
    assert "Requests with no answer length, which take another's: 1." in source.profile.notes


def test_rows_without_lengths_are_described_but_not_sent(tmp_path):
    source = source_of(tmp_path, lines({"prompt": "a", "max_tokens": 5}, {"prompt": "b"}))
    assert (source.profile.requests, source.profile.output_tokens) == (2, None)
    with pytest.raises(InputError, match="line 2 does not say how many tokens"):
        one_lap(source)


def test_what_is_not_sent_is_pointed_out(tmp_path):
    parts = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": "data:"}]
    content = lines({"messages": chat(parts)}, {"prompt": "Sum up", "Story": "Long " * 20})
    source = source_of(tmp_path, content, output_tokens=4)
    assert prompts(source) == ["Sum up", "What is it?"]
    assert "Rows whose images, sounds or files are not sent: 1." in source.profile.notes
    assert "The text under `Story` is no part of the prompts." in source.profile.notes


def test_any_json_gives_roles_in_turn_or_is_unusable():
    generator = random.Random(0)
    keys = ["messages", "turns", "prompt", "history", "body", "system", "role", "content", "output"]
    atoms = [None, 0, 1.5, True, "", "x", "user", "assistant", "system", '["x"]', "\ud800"]

    def value(depth):
        kind, count = generator.randrange(3 if depth else 1), generator.randrange(4)
        if kind == 1:
            return [value(depth - 1) for _ in range(count)]
        if kind == 2:
            chosen = generator.sample(generator.choice([keys, sorted(names.KNOWN)]), count)
            return {key: value(depth - 1) for key in chosen}
        return generator.choice(atoms)

    read = 0
    for _ in range(10_000):
        try:
            roles = [message.role for message in conversation_of(value(4)).messages]
        except Unusable:
            continue
        read += 1
        talk = roles[roles[0] == "system" :]
        assert talk == ["user", "assistant"] * max(len(talk) // 2, 1)
    assert read > 1000


def test_of_a_tree_of_messages_the_first_branch_is_sent(tmp_path):
    tree = {"Q1": None, "A1": "Q1", "Q2": "A1", "A2": "Q2", "B2": "Q2", "B1": "Q1", "R2": "B1"}
    rows = [
        {"message_id": own, "parent_id": parent, "message_tree_id": "t", "text": own}
        | {"role": "prompter" if own[0] in "QR" else "assistant"}
        for own, parent in tree.items()
    ]
    source = source_of(tmp_path, lines(*rows))
    assert prompts(source) == TALK
    assert source.profile.output_tokens.max == 1
    assert any("first branch, not sent: 3" in note for note in source.profile.notes)


def test_a_worked_solution_is_the_answer_and_not_its_result():
    row = {"problem": "2 + 2?", "solution": "Count on from two: 4", "answer": "4"}
    assert conversation_of(row).messages[-1].content == row["solution"]


def test_a_bedrock_batch_is_read():
    request = {"messages": chat("Q1"), "inferenceConfig": {"maxTokens": 9}}
    found = conversation_of({"recordId": "1", "modelInput": request})
    assert (found.messages[0].content, found.output_tokens) == ("Q1", 9)


def test_reasoning_that_is_not_counted_is_pointed_out(tmp_path):
    question, answer = chat("Q1", "A1")
    source = source_of(
        tmp_path, lines({"messages": [question, answer | {"reasoning_content": "Hm"}]})
    )
    assert any("reasoning is not counted: 1" in note for note in source.profile.notes)


def test_a_request_log_is_sent_to_the_other_key(tmp_path):
    with pytest.raises(InputError, match="A request log is a `trace`"):
        source_of(tmp_path, "when,n_in,n_out\n1,20,3\n", "a.csv")
