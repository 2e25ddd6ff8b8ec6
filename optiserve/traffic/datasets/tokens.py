"""Turns text into tokens with the model's tokenizer, or into an estimate of them without one."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from optiserve.traffic.datasets.tokenizer_folder import FILE, tokenizer_folder

Tokens = NDArray[np.uint32]

BYTES_PER_TOKEN = 4
"""About what English prose has, in UTF-8. Code and numbers have fewer."""
_PLAIN = re.compile(rb"[a-z ]{5,}")
_LEAST_PLAIN_BYTES = 3
"""Plain words take at least so many bytes a token. Any other byte may be a token of its own."""
_PIECE = 20_000
"""A text is encoded in pieces of about so many characters, since each takes 100 bytes meanwhile."""
_BATCH = 32


def find_tokenizer(model: str | None) -> tokenizers.Tokenizer | None:
    """Return the tokenizer in a model's folder or in the Hub's local cache, if there is one."""
    if not model:
        return None
    file = Path(tokenizer_folder(model), FILE).expanduser()
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer if tokenizer.encode("word", add_special_tokens=False).ids else None
    except Exception:  # The library raises no narrower class.
        return None


def encode(texts: Iterable[str], tokenizer: tokenizers.Tokenizer | None) -> Iterator[Tokens]:
    """Yield the tokens of each text. Without a tokenizer, every few bytes stand for one."""
    if tokenizer is None:
        for raw in map(str.encode, texts):
            yield np.frombuffer(raw + bytes(-len(raw) % BYTES_PER_TOKEN), np.uint32)
        return
    pieces = ((index, piece) for index, text in enumerate(texts) for piece in _pieces(text))
    for _, parts in itertools.groupby(_encoded(pieces, tokenizer), key=lambda each: each[0]):
        yield np.concatenate([tokens for _, tokens in parts])


def most_tokens(text: str) -> int:
    """Return a length that the usual tokenizers stay under, also for numbers and other scripts."""
    raw = text.encode()
    plain = sum(map(len, _PLAIN.findall(raw)))
    return len(raw) - plain + math.ceil(plain / _LEAST_PLAIN_BYTES)


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text before a space where there is one, which leaves its tokens as they are."""
    start = 0
    while len(text) - start > _PIECE:
        space = text.rfind(" ", start + 1, start + _PIECE)
        end = space if space > 0 else start + _PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def _encoded(
    pieces: Iterator[tuple[int, str]], tokenizer: tokenizers.Tokenizer
) -> Iterator[tuple[int, Tokens]]:
    while batch := list(itertools.islice(pieces, _BATCH)):
        found = tokenizer.encode_batch_fast([text for _, text in batch], add_special_tokens=False)
        for (index, _), encoding in zip(batch, found, strict=True):
            yield index, np.array(encoding.ids, np.uint32)
