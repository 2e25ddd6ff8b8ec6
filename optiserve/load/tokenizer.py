"""The quick test of a tokenizer, which spares most studies a trial load by the tool itself."""

from pathlib import Path

import tokenizers

from optiserve.records.load import Tokenizer

STANDARD_FILE = "tokenizer.json"
SAMPLE_TEXT = "The quick brown fox"
"""A tokenizer that was built without its vocabulary loads well, and finds no token in this."""
REMEDY = f"Set server.tokenizer to a folder or Hub id that has this model's {STANDARD_FILE}."


def is_standard(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer has a sound `tokenizer.json`, without importing torch."""
    try:
        loaded = tokenizers.Tokenizer.from_file(str(Path(tokenizer.name, STANDARD_FILE)))
        return bool(loaded.encode(SAMPLE_TEXT, add_special_tokens=False).ids)
    except Exception:  # The library raises no narrower class.
        return False
