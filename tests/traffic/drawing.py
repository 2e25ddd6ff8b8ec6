"""Loads drawn from a workload's file form."""

from optiserve.config.workload import Workload
from optiserve.traffic.workload import Traffic


def traffic_of(context=None, **keys):
    return Traffic(Workload.model_validate(keys), context)


def drawn(seed=0, cache_tokens=0, context=None, **keys):
    keys.setdefault("load", {"rate": 10})
    traffic = traffic_of(context, **keys)
    return traffic.draw(traffic.workload, seed, cache_tokens)


def turns_of(sessions):
    return [turn for session in sessions for turn in session.turns]
