"""Conversations measured in tokens: how long each prompt is, and what it shares with others."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from optiserve.records.traffic import Message, Span
from optiserve.traffic.datasets.conversation import Conversation
from optiserve.traffic.datasets.tokens import Tokens, encode, most_tokens
from optiserve.traffic.sharing import spans_of_blocks

_BLOCK = 16
"""Prompts are compared in blocks of so many tokens, as in vLLM's prefix cache."""
_WEIGHTS = np.random.default_rng(0).integers(2**62, size=_BLOCK) * 2 + 1
"""A block's id is the sum of its tokens, each times one of these."""
_LINE_BREAK = np.zeros(1, np.uint32)
"""One token is counted between two messages."""
_FILLER = ("the", "and", "for", "not", "you", "are", "all", "can", "one", "new", "but", "was")
"""Words of one token each, for an answer that the next turn follows and that was not recorded."""
_LONGEST_FILLER = 4_096


class Step(NamedTuple):
    """A request, whose prompt is the first `messages` messages of its conversation."""

    messages: int
    prompt_tokens: int
    most_tokens: int
    """The room that its prompt is given in the context, which is more if its length is a guess."""
    output_tokens: int | None
    """What the row states, or else the length of its recorded answer."""


class Script(NamedTuple):
    """The requests of one row. The spans cover the prompt of the last."""

    messages: tuple[Message, ...]
    steps: tuple[Step, ...]
    spans: tuple[Span, ...]

    def spans_of(self, step: Step, first_text: int = 0) -> tuple[Span, ...]:
        """Return the spans of one of its prompts, with the texts counted from `first_text`."""
        spans = []
        for text, end in self.spans:
            spans.append(Span(first_text + text, min(end, step.prompt_tokens)))
            if end >= step.prompt_tokens:
                break
        return tuple(spans)


def scripts_of(
    conversations: Sequence[Conversation], tokenizer: tokenizers.Tokenizer | None, usual_answer: int
) -> list[Script]:
    """Measure the conversations. A missing answer in a prompt is made up to `usual_answer`."""
    whole = [_with_fillers(each, usual_answer) for each in conversations]
    encoded = encode((message.content for messages in whole for message in messages), tokenizer)
    all_steps, blocks = [], []
    for conversation, messages in zip(conversations, whole, strict=True):
        tokens = list(itertools.islice(encoded, len(messages)))
        ends = list(itertools.accumulate(len(each) + len(_LINE_BREAK) for each in tokens))
        most = list(
            itertools.accumulate(0 if tokenizer else most_tokens(m.content) for m in messages)
        )
        steps = []
        for index in conversation.answers:
            recorded = len(tokens[index]) if conversation.messages[index].content else 0
            prompt_tokens = max(ends[index - 1] - len(_LINE_BREAK), 1)
            output_tokens = conversation.output_tokens or recorded or None
            room = max(most[index - 1], prompt_tokens)
            steps.append(Step(index, prompt_tokens, room, output_tokens))
        all_steps.append(tuple(steps))
        blocks.append(_block_ids(tokens[: steps[-1].messages]))
    spans = spans_of_blocks(blocks, _BLOCK, [steps[-1].prompt_tokens for steps in all_steps])
    return list(map(Script, whole, all_steps, spans))


def _with_fillers(conversation: Conversation, usual_answer: int) -> tuple[Message, ...]:
    *prompt, answer = conversation.messages
    for index, message in enumerate(prompt):
        if not message.content:
            count = min(conversation.output_tokens or usual_answer, _LONGEST_FILLER)
            words = random.Random(prompt[index - 1].content).choices(_FILLER, k=max(count, 1))
            prompt[index] = Message(message.role, " ".join(words))
    return (*prompt, answer)


def _block_ids(messages: list[Tokens]) -> NDArray[np.int64]:
    tokens = np.concatenate([part for each in messages for part in (each, _LINE_BREAK)])
    padded = np.zeros(len(tokens) + -len(tokens) % _BLOCK, np.int64)
    padded[: len(tokens)] = tokens
    return padded.reshape(-1, _BLOCK) @ _WEIGHTS
