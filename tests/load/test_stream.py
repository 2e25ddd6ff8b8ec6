"""When a reply's first and last tokens were made, from events with times of our choosing."""

import pytest

from optiserve.load.stream import Reply, refusal


def chat(count=None, finish=None, **delta):
    usage = {} if count is None else {"usage": {"completion_tokens": count}}
    return {"choices": [{"delta": delta, "finish_reason": finish}], **usage}


def total(count):
    return {"choices": [], "usage": {"completion_tokens": count}}


ROLE = {"role": "assistant", "content": ""}
# In each, the first of 20 tokens is made at 10 and the last at 29.
REPLIES = {
    "an early role and a late count": {
        1: chat(0, **ROLE),
        10: chat(1, content="a"),
        29: chat(20, content=""),
        31: chat(20, "length"),
        40: total(20),
    },
    "text at the start, with no running count": {
        1: chat(**ROLE),
        10: chat(content="a"),
        29: chat(finish="length"),
        40: total(20),
    },
    "text at the end, with no running count": {
        10: chat(**ROLE),
        28: chat(reasoning="a"),
        29: chat(finish="length", reasoning="b"),
        30: total(20),
    },
    "only the count at the end": {10: chat(**ROLE), 29: total(20)},
    "a role in every chunk": {10: chat(1, **ROLE), 29: chat(20, **ROLE), 30: total(20)},
    "the responses route": {
        1: {"type": "response.created"},
        10: {"type": "response.output_item.added"},
        12: {"type": "response.output_text.delta", "delta": "a"},
        29: {"type": "response.completed"},
    },
}


@pytest.mark.parametrize("name", REPLIES)
def test_first_and_last_tokens(name):
    reply = Reply()
    for moment, event in REPLIES[name].items():
        reply.add(event, moment)
    assert (reply.first, reply.last) == (10, 29)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('{"error": {"message": "Too\\nlong.", "code": 400}}', ": Too long."),
        ('{"object": "error", "message": "Too long."}', ": Too long."),
        ('{"detail": "Too long."}', ": Too long."),
        ('{"error": "Too long."}', ": Too long."),
        ("Too long.\r\n", ": Too long."),
        ("", ""),
    ],
)
def test_the_message_is_found_in_any_form_of_body(body, said):
    assert refusal(400, "Bad Request", body) == f"400 Bad Request{said}"
