"""A server as the simulator sees it, its fit to real loads, and the capacity read from that fit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The settings that a scheduler obeys, and the size of its cache."""

    max_num_seqs: int
    token_budget: int
    blocks: int
    block_size: int
    longest_chunk: int | None = None
    chunked_prefill: bool = True
    prefix_caching: bool = True
