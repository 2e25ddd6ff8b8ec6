"""A load as the rows of the tool's `custom` dataset, for what its `random` one cannot make."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.workload import Workload
from optiserve.load.guidellm.workload.texts import Texts
from optiserve.load.tokenizer import REMEDY
from optiserve.records.errors import InputError
from optiserve.records.load import Target, Tokenizer
from optiserve.records.traffic import Session
from optiserve.traffic.laps import lap_tag
from optiserve.traffic.workload import load_of


class Prompt(NamedTuple):
    """One row of the dataset, under the names that the tool reads."""

    prompt: str
    output_tokens: int


def has_varied_lengths(workload: Workload | None) -> bool:
    """Return whether the prompts are made up to lengths that are drawn for each request."""
    return workload is not None and workload.dataset is None and not workload.fixed_lengths


def prompts_of(run: BenchmarkRun, seed: int, target: Target) -> list[Prompt]:
    """Return the run's requests in order, or none if the tool makes its own."""
    if run.workload is None or run.workload.fixed_lengths:
        return []
    load = load_of(run.with_value("workload.turns", 1), seed)
    sessions = load.sessions[: load.requests]
    if run.workload.dataset is None:
        texts = _made_up(sessions, load.seed, target.tokenizer)
    else:
        texts = [
            lap_tag(load.seed, each.lap, target.cache_is_reset)
            + "\n".join(message.content for message in each.turns[0].messages)
            for each in sessions
        ]
    return list(map(Prompt, texts, (each.turns[0].output_tokens for each in sessions)))


def write_prompts(path: Path, prompts: Sequence[Prompt]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(prompt._asdict()) + "\n" for prompt in prompts)


@functools.cache
def vocabulary(tokenizer: Tokenizer) -> tuple[list[bytes], int]:
    """Return words of one token each, and how many tokens the server adds to a prompt."""
    from optiserve.load.guidellm.tokenizer import load_tokenizer
    from optiserve.load.guidellm.workload.words import words_of

    try:
        added = len(load_tokenizer(tokenizer).encode(""))
    except InputError:
        raise InputError(
            f"The tokenizer {tokenizer.name} cannot be loaded to make prompts whose lengths vary.\n"
            f"{REMEDY} Or give prompt_tokens and output_tokens one number each."
        ) from None
    return [word.encode() for word in words_of(tokenizer).values()], added


def _made_up(sessions: Sequence[Session], seed: int, tokenizer: Tokenizer) -> list[str]:
    words, added = vocabulary(tokenizer)
    texts = Texts(words, sessions, seed)
    return [
        b"".join(texts.pieces(index, 0, 0, max(each.turns[0].prompt_tokens - added, 1))).decode()
        for index, each in enumerate(sessions)
    ]
