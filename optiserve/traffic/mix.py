"""The classes of a mix together: their parts of a load, their order, and their description."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from optiserve.records.traffic import Profile, Session, Spread
from optiserve.traffic.source import Ask
from optiserve.traffic.statistics import spread_of

_POINTS_IN_A_BIN = 16
"""The classes' histograms are merged as so many lengths from each bin."""


def asks_by_class(shares: Mapping[str, float], whole: Ask) -> Iterator[Ask]:
    """Yield each class's part of the load. They last equally long, and their counts add up."""
    # Each has at least one request, which the others then pay for where they can.
    counts = {name: max(1, int(share * whole.requests)) for name, share in shares.items()}
    while short := max(whole.requests, len(shares)) - sum(counts.values()):
        if short > 0:
            counts[min(shares, key=lambda name: counts[name] - shares[name] * whole.requests)] += 1
        else:
            counts[max(counts, key=counts.__getitem__)] -= 1
    for name, count in counts.items():
        rate = whole.rate and whole.rate * count / whole.requests
        seed = random.Random(f"{whole.seed} {name}").getrandbits(32)
        yield replace(whole, seed=seed, requests=count, rate=rate)


def interleaved(by_class: list[list[Session]], seed: int) -> list[Session]:
    """Merge the classes at random for streams to take, keeping the order within each."""
    past = [each for sessions in by_class for each in sessions if each.start < 0]
    queues = [[each for each in sessions if each.start >= 0] for sessions in by_class]
    order = [index for index, queue in enumerate(queues) for _ in queue]
    random.Random(f"classes {seed}").shuffle(order)
    takers = [iter(queue) for queue in queues]
    return [*past, *(next(takers[index])._replace(start=0.0) for index in order)]


def mix_profile(shares: Mapping[str, float], classes: dict[str, Profile]) -> Profile:
    """Describe the requests of all classes together."""
    parts = [(shares[name], profile) for name, profile in classes.items()]
    tokens = [share * one.prompt_tokens.mean if one.prompt_tokens else 0 for share, one in parts]
    reuse = [profile.prefix_reuse or 0.0 for profile in classes.values()]
    return Profile(
        kind="mix",
        prompt_tokens=_merged([(share, one.prompt_tokens) for share, one in parts]),
        output_tokens=_merged([(share, one.output_tokens) for share, one in parts]),
        prefix_reuse=float(np.average(reuse, weights=tokens)),
        turns=1 / sum(share / (one.turns or 1.0) for share, one in parts),
        longest=max(profile.longest or 0 for profile in classes.values()),
        classes=classes,
    )


def _merged(parts: list[tuple[float, Spread | None]]) -> Spread | None:
    known = [(share, spread) for share, spread in parts if spread]
    lengths, weights = [], []
    for share, spread in known:
        for low, high, weight in spread.histogram:
            lengths += np.geomspace(low, high, _POINTS_IN_A_BIN, endpoint=False).tolist()
            weights += [share * weight] * _POINTS_IN_A_BIN
    if len(known) < len(parts) or not (
        merged := spread_of(np.floor(np.round(lengths, 6)), weights)
    ):
        return None
    mean = sum(share * spread.mean for share, spread in known)
    return replace(merged, mean=mean, max=max(spread.max or 0.0 for _, spread in known))
