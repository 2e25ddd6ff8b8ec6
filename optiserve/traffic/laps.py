"""Keeps real text that is sent again from being served out of the prefix cache."""

import hashlib


def lap_tag(seed: int, lap: int, cache_is_reset: bool) -> str:
    """Return the text to put before each prompt of one lap, so that it misses the prefix cache.

    It is the same for the whole lap, so prefixes that the prompts truly share still hit.
    """
    if lap == 0 and cache_is_reset:
        return ""
    return f"{hashlib.sha256(f'{seed} {lap}'.encode()).hexdigest()[:6]} "
