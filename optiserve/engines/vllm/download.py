"""The program that puts one Hub repository in the cache. Its argument is a `DownloadSpec` as JSON.

It is a program because the Hub library reads the user's environment once, on import, and because
a download must end with the study. Its last line is `RESULT` and a JSON object: `folder`, or else
`error` and whether that is `lasting`.
"""

import json
import re
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from itertools import repeat
from pathlib import Path
from typing import TypedDict

RESULT = "optiserve-download: "
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.jinja", "*.py")
_MISTRAL = "consolidated*.safetensors"
_WEIGHTS = {
    "auto": (_MISTRAL, "*.safetensors", "*.bin", "*.pt"),
    "mistral": (_MISTRAL,),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
    "dummy": (),
}
_PARALLEL_DOWNLOADS = 8
_TRAINING_STATE = ("training_args.bin", "optimizer.*", "scheduler.pt", "scaler.pt")


class DownloadSpec(TypedDict):
    repository: str
    revision: str | None
    cache_dir: str | None
    load_format: str
    """The value of vLLM's flag. With `dummy`, only the configuration and tokenizer are fetched."""


def weight_files(names: Collection[str], load_format: str, read: Callable[[str], str]) -> list[str]:
    """Return the weight files, all of one format, that vLLM would load from among `names`."""
    for pattern in _WEIGHTS.get(load_format, _WEIGHTS["auto"][1:]):
        found = [
            name
            for name in names
            if "/" not in name
            and fnmatch(name, pattern)
            and not any(fnmatch(name, other) for other in _TRAINING_STATE)
        ]
        if found:
            index = {
                _MISTRAL: "consolidated.safetensors.index.json",
                "*.safetensors": "model.safetensors.index.json",
                "*.bin": "pytorch_model.bin.index.json",
            }.get(pattern, "")
            if index in names:
                return sorted(set(json.loads(read(index))["weight_map"].values()))
            return sorted(found)
    return []


def is_complete(folder: Path, load_format: str) -> bool:
    """Return whether a cached snapshot has all that is needed. The planner fetches only part."""
    names = {path.name for path in folder.iterdir() if path.exists()}
    if load_format == "dummy":
        return bool(names & {"tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"})
    weights = weight_files(names, load_format, lambda name: (folder / name).read_text())
    shards = [int(found[1]) for name in weights if (found := re.search(r"-of-(\d+)\.", name))]
    return len(weights) >= max(shards, default=1) and all((folder / n).exists() for n in weights)


def fetch(spec: DownloadSpec) -> str:
    """Return the repository's folder in the cache, after downloading whatever it lacks."""
    import huggingface_hub as hub

    repository, revision, cache_dir = spec["repository"], spec["revision"], spec["cache_dir"]

    def download(name: str, commit: str | None) -> Path:
        return Path(hub.hf_hub_download(repository, name, revision=commit, cache_dir=cache_dir))

    try:
        cached = hub.snapshot_download(
            repository,
            revision=revision,
            cache_dir=cache_dir,
            ignore_patterns="*",
            local_files_only=True,
        )
        if is_complete(Path(cached), spec["load_format"]):
            return str(cached)
    except FileNotFoundError:
        pass
    print(f"Downloading {repository}", flush=True)
    names = hub.list_repo_files(repository, revision=revision)
    small = [n for n in names if any(fnmatch(n, pattern) for pattern in _SMALL_FILES)]
    small = [n for n in small if "/" not in n or n.endswith((".py", ".jinja"))]
    if not (first := next((n for n in [*small, *names] if "/" not in n), None)):
        raise ValueError("it holds no model files")
    # A file names the commit for the rest. A mirror's metadata may name one that it does not hold.
    folder = download(first, revision).parent
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download, small, repeat(folder.name)))
        # The weights come last, so that a snapshot that has them has everything.
        weights = weight_files(names, spec["load_format"], lambda n: (folder / n).read_text())
        list(pool.map(download, weights, repeat(folder.name)))
    return str(folder)


def main() -> None:
    from huggingface_hub import errors

    lasting = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, ValueError)
    result: dict[str, str | bool]
    try:
        result = {"folder": fetch(json.loads(sys.argv[1]))}
    except Exception as error:
        # The library passes on the errors of its HTTP client, which differs between releases.
        message = " ".join(str(error).split())[:400] or type(error).__name__
        result = {"error": message, "lasting": isinstance(error, lasting)}
    print(f"\n{RESULT}{json.dumps(result)}")


if __name__ == "__main__":
    main()
