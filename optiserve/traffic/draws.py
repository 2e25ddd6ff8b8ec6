"""Seeded draws from a study file's distributions."""

import itertools
import math
import random
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from optiserve.config.distribution import Distribution

_STRATA = 256
"""Each run of so many draws has one from every such part of the distribution, in random order.

A short load then has its share of the long tail, which by chance it might lack.
"""
_P95 = NormalDist().inv_cdf(0.95)


def draws(amount: float | Distribution | None, seed: str) -> Iterator[float]:
    """Yield values without end. A fixed amount is repeated, and None counts as 0."""
    if not isinstance(amount, Distribution):
        return itertools.repeat(amount or 0)
    generator = np.random.default_rng(random.Random(seed).getrandbits(64))
    shares = (
        (generator.permutation(_STRATA) + generator.random(_STRATA)) / _STRATA
        for _ in itertools.count()
    )
    return itertools.chain.from_iterable(_quantiles(amount, each).tolist() for each in shares)


def counts(amount: int | Distribution | None, seed: str) -> Iterator[int]:
    """Yield `draws` as whole numbers, from 1."""
    return (max(1, round(value)) for value in draws(amount, seed))


def _quantiles(amount: Distribution, shares: NDArray[np.float64]) -> NDArray[np.float64]:
    from scipy.special import gammaincinv, ndtri

    if amount.p95 is not None:
        values = amount.centre * np.exp(ndtri(shares) * math.log(amount.p95 / amount.centre) / _P95)
    elif amount.stdev:
        shape = (amount.centre / amount.stdev) ** 2
        values = gammaincinv(shape, shares) * amount.centre / shape
    else:
        values = np.full_like(shares, amount.centre)
    return np.asarray(np.clip(values, amount.min or 0, amount.max or math.inf))
