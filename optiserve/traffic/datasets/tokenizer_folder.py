"""Finds a model's tokenizer on this machine, without using the network."""

from pathlib import Path

from optiserve.config.settings import HUB_ID
from optiserve.config.study import StudyConfig

FILE = "tokenizer.json"


def tokenizer_folder(name: str, revision: str | None = None, cache: str | None = None) -> str:
    """Return the folder of a Hub id whose tokenizer is cached, and any other name as it is."""
    if Path(name).is_dir() or not HUB_ID.fullmatch(name):
        return name
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(name, FILE, cache_dir=cache, revision=revision)
    return str(Path(file).parent) if isinstance(file, str) else name


def served_tokenizer(config: StudyConfig) -> str:
    """Return the name of the servers' tokenizer, or its folder once it has been downloaded."""
    server, env = config.server, config.env
    is_apart = bool(server.get("tokenizer") or server.get("tokenizer-revision"))
    revision = server.get("tokenizer-revision" if is_apart else "revision")
    cache = (
        (not is_apart and server.get("download-dir"))
        or env.get("HF_HUB_CACHE")
        or (env.get("HF_HOME") and Path(env["HF_HOME"], "hub"))
    )
    return tokenizer_folder(
        str(server.get("tokenizer") or config.model),
        str(revision) if revision else None,
        str(Path(str(cache)).expanduser()) if cache else None,
    )
