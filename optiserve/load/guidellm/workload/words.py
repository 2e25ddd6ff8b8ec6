"""Words that are one token each, in whatever order they stand, so that a text's length is known."""

import functools
import re
import string
from typing import Any

from optiserve.load.guidellm.tokenizer import load_tokenizer
from optiserve.load.tokenizer import REMEDY
from optiserve.records.errors import InputError
from optiserve.records.load import Tokenizer

_WORD = re.compile(r"[Ġ▁ ]([a-z]{3,})")
"""A word in a vocabulary, after the mark that stands for a space."""
_MOST_WORDS = 4096


@functools.cache
def words_of(tokenizer: Tokenizer) -> dict[int, str]:
    """Return the commonest words by token id, each after a space, or else the letters."""
    loaded = load_tokenizer(tokenizer)
    vocabulary = loaded.get_vocab()
    found = filter(None, map(_WORD.fullmatch, sorted(vocabulary, key=vocabulary.get)))
    spaced = [f" {match[1]}" for match in found][:_MOST_WORDS]
    words = max((_single(loaded, each) for each in (spaced, list(string.ascii_letters))), key=len)
    if len(words) < 2:
        raise InputError(f"The tokenizer {tokenizer.name} has no English words.\n{REMEDY}")
    return words


def _single(loaded: Any, words: list[str]) -> dict[int, str]:
    """Keep the words that add exactly one token to a text, by its id."""
    encode = functools.partial(loaded.encode, add_special_tokens=False)
    encoded = ((word, encode(word), encode(2 * word)) for word in words)
    return {twice[-1]: word for word, once, twice in encoded if once and twice[:-1] == once}
