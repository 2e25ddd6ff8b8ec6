"""Which requests of a log belong to one session."""

from collections.abc import Mapping

import numpy as np

from optiserve.traffic.traces.cells import Counts, Integers, Keys
from optiserve.traffic.traces.columns import Role


def session_of_each(ids: Mapping[Role, Keys], rows: Integers) -> Counts | None:
    """Return, for each of these rows, the index among them of the first in its session.

    A row with no id is a session of its own. If none has one, the log has no sessions.
    """
    if not ids:
        return None
    keys = ids[Role.SESSION] if Role.SESSION in ids else _roots(ids[Role.CHAT], ids[Role.PARENT])
    keys = keys[rows]
    if not keys.any():
        return None
    order = np.argsort(keys, kind="stable").astype(np.int32)
    keys = keys[order]
    opens = np.append(True, keys[1:] != keys[:-1]) | (keys == 0)
    firsts = np.empty(len(order), dtype=np.int32)
    firsts[order] = order[opens][np.cumsum(opens, dtype=np.int32) - 1]
    return firsts


def _roots(chats: Keys, parents: Keys) -> Keys:
    """Follow each request's parents to the first of them that the log holds."""
    order = np.argsort(chats).astype(np.int32)
    children = np.flatnonzero(parents).astype(np.int32)
    # Searching in order is several times faster.
    children = children[np.argsort(parents[children])]
    found = order[np.minimum(np.searchsorted(chats[order], parents[children]), len(chats) - 1)]
    is_held = chats[found] == parents[children]
    ancestors = np.arange(len(chats), dtype=np.int32)
    ancestors[children[is_held]] = found[is_held]
    # Each step doubles the reach, and the bound ends a circle of parents.
    for _ in range(len(chats).bit_length()):
        further = ancestors[ancestors]
        if np.array_equal(further, ancestors):
            break
        ancestors = further
    return chats[ancestors]
