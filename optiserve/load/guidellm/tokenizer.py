"""Loads a tokenizer for GuideLLM, which only counts tokens with it and cuts text to length."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from optiserve.load.tokenizer import REMEDY, SAMPLE_TEXT, STANDARD_FILE, is_standard
from optiserve.records.errors import InputError
from optiserve.records.load import Tokenizer

_TEKKEN_FILE = "tekken.json"


@functools.cache
def load_tokenizer(tokenizer: Tokenizer) -> Any:
    """Return the tokenizer or raise `InputError`, which never happens if it `is_standard`."""
    folder = Path(tokenizer.name)
    try:
        if (folder / _TEKKEN_FILE).is_file() and not (folder / STANDARD_FILE).exists():
            return _from_tekken(folder / _TEKKEN_FILE)
        loaded = AutoTokenizer.from_pretrained(
            tokenizer.name,
            trust_remote_code=tokenizer.trust_remote_code,
            local_files_only=folder.is_dir(),
        )
        if not loaded.encode(SAMPLE_TEXT, add_special_tokens=False):
            raise ValueError("it has no vocabulary")
        return loaded
    except Exception as error:  # A model's own code may raise anything.
        if is_standard(tokenizer):
            # The vocabulary is sound. Its class or the model's is one that Transformers lacks.
            return PreTrainedTokenizerFast(tokenizer_file=str(folder / STANDARD_FILE))
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(
            f"GuideLLM cannot load the tokenizer {tokenizer.name}: {cause}\n{REMEDY} Or set "
            "benchmark.engine to vllm, which loads it as the server does."
        ) from None


def _from_tekken(path: Path) -> Any:
    """Load a tokenizer in Mistral's own format.

    Where the file does not name its special tokens, Transformers asks `mistral-common` for them.
    Prompts hold none, so any names will do.
    """
    tekken = json.loads(path.read_bytes())
    tekken["special_tokens"] = tekken.get("special_tokens") or [
        {"rank": 0, "token_str": "<unk>", "is_control": True}
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _TEKKEN_FILE).write_text(json.dumps(tekken))
        return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
