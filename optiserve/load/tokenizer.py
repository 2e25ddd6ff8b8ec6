"""The tokenizer with which a load generator makes prompts of a given length."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tokenizers

from optiserve.records.candidate import Settings

STANDARD_FILE = "tokenizer.json"
TEKKEN_FILE = "tekken.json"
SAMPLE_TEXT = "The quick brown fox"
"""A tokenizer that was built without its vocabulary loads well, and finds no token in this."""
REMEDY = f"Set server.tokenizer to a folder or Hub id that has this model's {STANDARD_FILE}."


@dataclass(frozen=True)
class Tokenizer:
    name: str
    """A folder or a Hub id."""
    trust_remote_code: bool = False
    mode: str | None = None
    """vLLM's `tokenizer-mode`."""

    @classmethod
    def of(cls, name: str, settings: Settings) -> Self:
        """The tokenizer `name`, loaded as by a server with these settings."""
        mode = settings.get("tokenizer-mode")
        return cls(name, bool(settings.get("trust-remote-code")), str(mode) if mode else None)

    def is_standard(self) -> bool:
        """Whether it has a sound `tokenizer.json`. This takes a moment, and imports no torch."""
        try:
            loaded = tokenizers.Tokenizer.from_file(str(Path(self.name, STANDARD_FILE)))
            return bool(loaded.encode(SAMPLE_TEXT, add_special_tokens=False).ids)
        except Exception:  # The library raises no narrower class.
            return False
