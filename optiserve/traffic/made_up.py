"""Traffic that is made up to a workload's lengths: single requests, or conversations."""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator

from optiserve.config.limits import MAX_TOKENS, MAX_TURNS
from optiserve.config.workload import Requests, TrafficClass
from optiserve.records.errors import InputError
from optiserve.records.traffic import Profile, Session, Span, Turn
from optiserve.traffic.arrivals import schedule
from optiserve.traffic.draws import counts, draws
from optiserve.traffic.sharing import hits
from optiserve.traffic.source import Ask
from optiserve.traffic.statistics import spread_of

_TURNS_SAMPLED = 10_240
"""The profile describes so many requests."""
_MOST_LEFT_OUT = 0.9
"""A workload is refused if more than this share of its requests would not fit the context."""


class MadeUp:
    """The `Source` of a workload that has `prompt_tokens` and `output_tokens`.

    A request that does not fit `context` is left out, with the rest of its session.
    """

    def __init__(self, requests: Requests, context: int | None) -> None:
        self._requests = requests
        self._context = context or MAX_TOKENS

    def sessions(self, ask: Ask) -> list[Session]:
        wanted = self._requests
        turns = 1.0 if wanted.fixed_lengths else self.profile.turns or 1.0
        endless = (Session(0.0, each) for each in self._conversations(ask.seed, Counter()) if each)
        # One prefix is warm after the first request, so it needs no warm-up.
        warm = (wanted.prefix_groups or 1) > 1 or (turns > 1 and ask.rate is not None)
        return schedule(endless, ask, turns, wanted.burstiness or 1.0, warm)

    @functools.cached_property
    def profile(self) -> Profile:
        wanted, prefix = self._requests, self._requests.shared_prefix_tokens
        tally: Counter[str] = Counter()
        sample = []
        for conversation in self._conversations(0, tally):
            sample += [conversation] if conversation else []
            if wanted.fixed_lengths or tally.total() >= _TURNS_SAMPLED:
                break
        left_out = tally["left out"] / tally.total()
        if left_out > _MOST_LEFT_OUT:
            owner = f"class {wanted.name}" if isinstance(wanted, TrafficClass) else "the workload"
            raise InputError(
                f"{left_out:.0%} of the requests of {owner} are longer than the context of "
                f"{self._context:,} tokens.\nShorten them, or raise server.max-model-len."
            )
        turns = [turn for conversation in sample for turn in conversation]
        prompts = [turn.prompt_tokens for turn in turns]
        note = (
            f"About {100 * left_out:.2g}% of the requests would pass the context of "
            f"{self._context:,} tokens, and are left out."
        )
        return Profile(
            kind="made-up traffic",
            prompt_tokens=spread_of(prompts),
            output_tokens=spread_of([turn.output_tokens for turn in turns]),
            arrival_cv=(wanted.burstiness or 1.0) ** -0.5,
            prefix_reuse=sum(max(hit, prefix) for hit in hits(turns)) / sum(prompts),
            turns=len(turns) / len(sample),
            longest=max(turn.prompt_tokens + turn.output_tokens for turn in turns),
            notes=[note] if left_out else [],
        )

    def _conversations(self, seed: int, tally: Counter[str]) -> Iterator[tuple[Turn, ...]]:
        """Yield sessions without end, which are empty if even their first turn does not fit."""
        wanted, prefix = self._requests, self._requests.shared_prefix_tokens
        prompts = counts(wanted.prompt_tokens, f"prompts {seed}")
        outputs = counts(wanted.output_tokens, f"outputs {seed}")
        pauses = draws(wanted.think_time, f"pauses {seed}")
        groups = _at_random(wanted.prefix_groups or 1, f"groups {seed}")
        texts = itertools.count(wanted.prefix_groups or 1)
        for planned in counts(wanted.turns, f"turns {seed}"):
            planned = min(planned, MAX_TURNS)
            spans: tuple[Span, ...] = (Span(next(groups), prefix),) if prefix else ()
            turns: list[Turn] = []
            length = prefix
            while len(turns) < planned:
                length += max(next(prompts) - prefix, 1)
                output = next(outputs)
                if length + output > self._context:
                    break
                if planned == 1:
                    turns.append(Turn(length, output, spans))
                    break
                spans += (Span(next(texts), length),)
                reply = next(texts)
                turns.append(Turn(length, output, spans, next(pauses) if turns else 0.0, reply))
                length += output
                spans += (Span(reply, length),)
            if turns and turns[-1].reply is not None:
                turns[-1] = turns[-1]._replace(reply=None)
            tally["used"] += len(turns)
            tally["left out"] += planned - len(turns)
            yield tuple(turns)


def _at_random(count: int, seed: str) -> Iterator[int]:
    """Yield numbers under `count` at random. Taken in turn, they would defeat a cache."""
    generator = random.Random(seed)
    return (
        itertools.repeat(0)
        if count == 1
        else (generator.randrange(count) for _ in itertools.count())
    )
