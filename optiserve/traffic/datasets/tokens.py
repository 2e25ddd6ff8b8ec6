"""Turns text into tokens with the model's tokenizer, or into an estimate of them without one."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from optiserve.config.settings import HUB_ID

Tokens = NDArray[np.uint32]

_FILE = "tokenizer.json"
BYTES_PER_TOKEN = 4
"""About what English prose has, in UTF-8. Code and numbers have fewer."""
_PIECE = 20_000
"""A text is encoded in pieces of about so many characters, since each takes 100 bytes meanwhile."""
_BATCH = 32


def find_tokenizer(model: str | None) -> tokenizers.Tokenizer | None:
    """Return the tokenizer in a model's folder or in the Hub's local cache, if there is one."""
    if not model:
        return None
    file: object = str(Path(model, _FILE).expanduser())
    if not Path(model).expanduser().is_dir() and HUB_ID.fullmatch(model):
        from huggingface_hub import try_to_load_from_cache

        file = try_to_load_from_cache(model, _FILE)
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
