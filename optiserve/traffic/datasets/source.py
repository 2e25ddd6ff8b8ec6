"""A dataset as a source of traffic: its prompts as requests, and its conversations as sessions."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping

from optiserve.config.distribution import centre
from optiserve.config.limits import MAX_TOKENS, MAX_TURNS
from optiserve.config.workload import Requests
from optiserve.records.errors import InputError
from optiserve.records.traffic import Profile, Session, Turn
from optiserve.traffic.arrivals import schedule
from optiserve.traffic.datasets.sample import Sample
from optiserve.traffic.datasets.script import Script, Step, scripts_of
from optiserve.traffic.datasets.tokenizer_folder import FILE
from optiserve.traffic.datasets.tokens import BYTES_PER_TOKEN, find_tokenizer
from optiserve.traffic.draws import counts, draws
from optiserve.traffic.sharing import prefix_reuse
from optiserve.traffic.source import Ask
from optiserve.traffic.statistics import spread_of

REPEATED = "repeat another row's prompt"
_EXACT = f"For exact lengths, set server.tokenizer to a folder that has the model's {FILE}."
_MOST_LEFT_OUT = 0.9
"""A dataset is refused if more than this share of its rows does not fit the context."""
_ADDED_TO_A_PROMPT, _ADDED_TO_A_MESSAGE = 8, 6
"""The tokens of the context that are kept free for a lap's tag, and for a chat template's marks."""
_MOST_ALIKE = 0.5
"""Conversations are not cut to their first turns if more than this share would then be repeats."""


class DatasetSource:
    """The `Source` of a file of prompts or a Hub id, which it reads when it is made.

    A request that does not fit `context` is left out, with the rest of its conversation. `model`
    names the tokenizer, and `env` is added to the environment in which a Hub id is loaded. Raises
    `InputError` if the dataset cannot be used.
    """

    def __init__(
        self,
        requests: Requests,
        context: int | None = None,
        model: str | None = None,
        env: Mapping[str, str] = {},
    ) -> None:
        self._requests, self._context = requests, context or MAX_TOKENS
        self._most_turns = min(round(centre(requests.turns)) or MAX_TURNS, MAX_TURNS)
        self._sample = Sample(str(requests.dataset), self._most_turns, env)
        self._tokenizer, self._model = find_tokenizer(model), model
        conversations = [row.conversation for row in self._sample.rows]
        usual_answer = round(centre(requests.output_tokens))
        self._all = scripts_of(conversations, self._tokenizer, usual_answer)
        lengths = [step.output_tokens for each in self._all for step in each.steps]
        self._known = [length for length in lengths if length]
        self._unknown = len(lengths) - len(self._known)
        self._has_lengths = bool(requests.output_tokens) or len(self._known) > self._unknown
        self._scripts: list[Script] = []
        self.profile = self._keep_what_fits()

    def check(self) -> None:
        """Raise `InputError` if the dataset can be described but not sent."""
        sample = self._sample
        alike = min(self.profile.skipped.get(REPEATED, 0), sample.shortened)
        if self._most_turns == 1 and alike > _MOST_ALIKE * sample.readable:
            raise InputError(
                f"{self._requests.dataset}: `vllm bench serve` cannot send sessions, and the first "
                f"turns of {alike:,} of its {sample.readable:,} rows repeat another's.\n"
                "Set benchmark.engine to guidellm, which sends whole conversations."
            )
        if self._has_lengths:
            return
        rows = zip(self._sample.rows, self._all, strict=True)
        places = [row.place for row, each in rows if not all(s.output_tokens for s in each.steps)]
        raise InputError(
            f"{self._requests.dataset}: {_earliest(places)} does not say how many tokens to "
            "generate.\nSet workload.output_tokens, or give each row an answer or `output_tokens`."
        )

    def sessions(self, ask: Ask) -> list[Session]:
        self.check()
        turns = self.profile.turns or 1.0
        shared = {span.text for each in self._scripts for span in each.spans[:-1]}
        # One prefix is warm after the first request, so it needs no warm-up.
        warm = len(shared) > 1 or (turns > 1 and ask.rate is not None)
        return schedule(self._laps(ask.seed), ask, turns, self._requests.burstiness or 1.0, warm)

    def _laps(self, seed: int) -> Iterator[Session]:
        """Go through the rows again and again, each time in a new order and as new texts."""
        order, fallbacks = random.Random(f"rows {seed}"), self._fallbacks(seed)
        pauses = draws(self._requests.think_time, f"pauses {seed}")
        for lap in itertools.count():
            for script in order.sample(self._scripts, len(self._scripts)):
                turns = tuple(
                    Turn(
                        step.prompt_tokens,
                        min(self._output(step, fallbacks), self._room(step)),
                        script.spans_of(step, lap * len(self._all)),
                        pause=next(pauses) if index else 0.0,
                        messages=script.messages[: step.messages],
                    )
                    for index, step in enumerate(script.steps)
                )
                yield Session(0.0, turns, lap=lap)

    def _fallbacks(self, seed: int) -> Iterator[int]:
        """Yield the workload's answer lengths, or else some of the rows' own."""
        if self._requests.output_tokens or not self._has_lengths:
            return counts(self._requests.output_tokens, f"outputs {seed}")
        generator = random.Random(f"outputs {seed}")
        return (generator.choice(self._known) for _ in itertools.count())

    def _output(self, step: Step, fallbacks: Iterator[int]) -> int:
        return (not self._requests.output_tokens and step.output_tokens) or next(fallbacks)

    def _room(self, step: Step) -> int:
        """Return the longest answer that the context surely holds after this prompt."""
        added = _ADDED_TO_A_PROMPT + _ADDED_TO_A_MESSAGE * step.messages
        return self._context - step.most_tokens - added

    def _keep_what_fits(self) -> Profile:
        """Fill `_scripts` with the requests that fit the context, and describe them."""
        fallbacks, turns, too_long, cut = self._fallbacks(0), [], [], 0
        for row, script in zip(self._sample.rows, self._all, strict=True):
            fitting = 0
            for step in script.steps:
                if (output := self._output(step, fallbacks)) > self._room(step):
                    break
                turns.append(Turn(step.prompt_tokens, output, script.spans_of(step)))
                fitting += 1
            if fitting:
                self._scripts.append(script._replace(steps=script.steps[:fitting]))
                cut += len(script.steps) - fitting
            else:
                too_long.append(row.place)
        verb = "are" if self._tokenizer else "may be"
        reason = f"{verb} longer than the context of {self._context:,} tokens"
        if len(too_long) > _MOST_LEFT_OUT * len(self._all):
            raise InputError(
                f"{self._requests.dataset}: {len(too_long) / len(self._all):.0%} of its rows "
                f"{reason}, with their answers. One is {_earliest(too_long)}.\n"
                "Raise server.max-model-len, or lower workload.output_tokens."
                + ("" if self._tokenizer else f" {_EXACT}")
            )
        sample = self._sample
        scale = sample.readable / sum(row.copies for row in sample.rows)
        distinct, left_out = round(scale * len(self._all)), round(scale * len(too_long))
        used, per_row = distinct - left_out, len(turns) / len(self._scripts)
        skipped = sample.skipped + Counter({REPEATED: sample.readable - distinct, reason: left_out})
        firsts = sample.first_skipped | ({reason: _earliest(too_long)} if too_long else {})
        notes = [f"Of the rows that {why}, one is {place}." for why, place in firsts.items()]
        outputs = [turn.output_tokens for turn in turns] if self._has_lengths else []
        return Profile(
            kind="dataset",
            prompt_tokens=spread_of([turn.prompt_tokens for turn in turns]),
            output_tokens=spread_of(outputs),
            requests=round(used * per_row),
            skipped=dict(skipped),
            prefix_reuse=prefix_reuse(turns),
            sessions=used if per_row > 1 else None,
            turns=per_row,
            longest=max(turn.prompt_tokens + turn.output_tokens for turn in turns),
            notes=[*sample.notes, *notes, *self._notes(scale, round(scale * cut))],
        )

    def _notes(self, scale: float, cut: int) -> Iterator[str]:
        sample, requests = self._sample, self._requests
        if scale > 1:
            yield (
                f"A random sample of {len(sample.rows):,} of its {sample.readable:,} rows is "
                "measured and sent. The lengths, repeats and turns are estimated from it."
            )
        if self._tokenizer is None:
            why = f"{self._model} has no {FILE} here" if self._model else "no model is named"
            yield f"The lengths are estimated at {BYTES_PER_TOKEN} bytes a token, as {why}."
            if cut or len(self._scripts) < len(self._all):
                yield f"So a request is left out unless it would fit in any case. {_EXACT}"
        if requests.prompt_tokens:
            yield "The prompts keep their own lengths, whatever `prompt_tokens` says."
        if cut:
            yield f"Later turns that are left out, as they would pass the context: {cut:,}."
        if sample.shortened:
            kept = "turn is" if self._most_turns == 1 else f"{self._most_turns:,} turns are"
            yield f"Conversations of which only the first {kept} sent: {sample.shortened:,}."
        if not self._has_lengths:
            yield "The rows do not say how long the answers are, so `output_tokens` must."
        elif self._unknown and not requests.output_tokens:
            yield f"Requests with no answer length, which take another's: {self._unknown:,}."
        if media := sum(row.conversation.has_media for row in sample.rows):
            yield f"Rows whose images, sounds or files are not sent: {round(scale * media):,}."
        if reasoned := sum(row.conversation.has_reasoning for row in sample.rows):
            yield (
                f"Rows whose recorded reasoning is not counted: {round(scale * reasoned):,}. "
                "For a model that reasons, set `output_tokens`."
            )
        if lost := [row.place for row in sample.rows if row.has_lost_characters]:
            yield (
                f"Some characters could not be decoded, as in {_earliest(lost)}. "
                "Save the file as UTF-8."
            )


def _earliest(places: list[str]) -> str:
    return min(places, key=lambda place: (len(place), place))
