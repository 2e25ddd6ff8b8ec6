"""The settings to start from, with the user's own as constraints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from optiserve.flags.versions import LEAN_SAMPLER
from optiserve.gpus.catalogue import GIB
from optiserve.plan.families import parsers
from optiserve.plan.memory import CUDA_CONTEXT
from optiserve.plan.planner import Planner
from optiserve.records.candidate import FlagValue, Settings

TEXT_ONLY = "language-model-only"
_SHORTEST_USEFUL_CONTEXT = 256
"""A suggested context is at least this long, and is rounded down to a multiple of it."""
_HEADROOM_GIB = 0.5
"""What a suggested memory fraction leaves free on a card that other processes share."""


@dataclass(frozen=True)
class Suggestion:
    """A flag worth adding, with a one-line reason."""

    flag: str
    value: FlagValue
    reason: str


def resolve_settings(
    planner: Planner, settings: Settings, env: Mapping[str, str] = {}
) -> list[Suggestion]:
    """Return what to add to `settings` where vLLM's default would fail or fall short.

    It never names a flag that `settings` holds. The suggested context fits whether or not
    `language-model-only` is taken up, unless the model fits only that way.
    """
    given: dict[str, FlagValue] = {k: v for k, v in settings.items() if v is not None}
    found = [s for s in _memory_fraction(planner, given) if s.flag not in given]
    given |= {s.flag: s.value for s in found}
    if planner.shape.multimodal and TEXT_ONLY not in given and planner.version >= LEAN_SAMPLER:
        found.append(_text_only(planner, given))
        if planner.longest_context(given, env) < _SHORTEST_USEFUL_CONTEXT:
            given[TEXT_ONLY] = True
    for step in (_context, _state_slots):
        found += [s for s in step(planner, given, env) if s.flag not in given]
        given = {s.flag: s.value for s in found if s.flag != TEXT_ONLY} | given
    return found + [s for s in _parsers(planner, given) if s.flag not in given]


def _memory_fraction(planner: Planner, given: Settings) -> Iterator[Suggestion]:
    card, used = planner.hardware.card, planner.hardware.used_gib
    args = planner.args(given)
    # The extensible cache takes what is free by itself.
    if card is None or not used or args.extensible_cache:
        return
    free = card.memory_gib - used - CUDA_CONTEXT / GIB - _HEADROOM_GIB
    fraction = math.floor(100 * free / card.memory_gib) / 100
    if 0 < fraction < args.memory_fraction:
        reason = f"other processes hold {used:.1f} GiB of the card"
        yield Suggestion("gpu-memory-utilization", fraction, reason)


def _text_only(planner: Planner, given: Settings) -> Suggestion:
    args = planner.args(given)
    size = planner.shape.encoder_parameters * args.dtype_bytes / args.tensor_parallel / GIB
    reason = f"frees the encoders' {size:.1f} GiB a GPU; set it to false to accept images or audio"
    return Suggestion(TEXT_ONLY, True, reason)


def _context(planner: Planner, given: Settings, env: Mapping[str, str]) -> Iterator[Suggestion]:
    full = planner.args(given, env).max_model_len
    longest = planner.longest_context(given, env)
    if longest < min(full, _SHORTEST_USEFUL_CONTEXT):
        # Nothing is safe, but a short context may still start once the compile cache is warm.
        plan = planner.fit({**given, "max-model-len": -1}, env)
        longest = plan.max_model_len if plan.fits else 0
    if _SHORTEST_USEFUL_CONTEXT <= longest < full:
        reason = f"the model's {full:,} tokens do not fit; this is the longest that safely does"
        rounded = longest - longest % _SHORTEST_USEFUL_CONTEXT
        yield Suggestion("max-model-len", rounded, reason)


def _state_slots(planner: Planner, given: Settings, env: Mapping[str, str]) -> Iterator[Suggestion]:
    if not planner.shape.recurrent or planner.fit(given, env).fits is not False:
        return
    seqs = planner.args(given, env).max_num_seqs
    while seqs := seqs // 2:
        if planner.fit({**given, "max-num-seqs": seqs}, env).fits:
            yield Suggestion("max-num-seqs", seqs, "each request needs a block of recurrent state")
            return


def _parsers(planner: Planner, given: Settings) -> Iterator[Suggestion]:
    family = planner.shape.family
    tool, reasoning = parsers(family, planner.shape.name)
    wanted = given.get("enable-auto-tool-choice") is not False
    if wanted and (tool or given.get("tool-call-parser")):
        yield Suggestion("enable-auto-tool-choice", True, "lets the model decide to call a tool")
    if wanted and tool:
        yield Suggestion("tool-call-parser", tool, f"how {family} models write tool calls")
    if reasoning:
        yield Suggestion("reasoning-parser", reasoning, "parts the reasoning from the answer")
