"""A model's config and safetensors headers, from a folder, the Hugging Face cache or the Hub."""

import contextlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optiserve.config.bounded import MAX_DATA_BYTES, read_bytes
from optiserve.records.errors import InputError

if TYPE_CHECKING:
    from huggingface_hub.utils import SafetensorsFileMetadata  # type: ignore[attr-defined]

HUB_TIMEOUT_SECONDS = 5.0
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json")


class HubUnavailable(InputError):
    """The Hub did not hand over a config: no network, no access, or no such model."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    """The type as safetensors names it, such as `BF16`, `F8_E4M3` or `I32`."""
    elements: int


@dataclass(frozen=True)
class Checkpoint:
    """What can be known of a model without its weights."""

    config: dict[str, Any]
    tensors: tuple[Tensor, ...] = ()
    """Empty unless every shard's header could be read."""


def read_folder(folder: Path) -> Checkpoint:
    file = folder / "config.json"
    try:
        config = _parse(read_bytes(file, MAX_DATA_BYTES), str(file))
        for name in _QUANTIZATION_FILES:
            if (folder / name).is_file() and not config.get("quantization_config"):
                text = read_bytes(folder / name, MAX_DATA_BYTES)
                config["quantization_config"] = _parse(text, name)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}.\n"
            "Name a folder that holds a Hugging Face model's config.json, or a Hub id."
        ) from None
    return Checkpoint(config, _local_tensors(folder))


def cached_folder(model: str, revision: str | None) -> Path | None:
    """Return the model's snapshot in the local Hugging Face cache, without using the network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def read_hub(model: str, revision: str | None) -> Checkpoint:
    """Fetch the config and the headers. Nothing is stored, and no weight is downloaded."""
    from huggingface_hub import HfApi

    config = _fetch(model, "config.json", revision)
    try:
        headers = HfApi().get_safetensors_metadata(
            model, revision=revision, timeout=HUB_TIMEOUT_SECONDS
        )
    except Exception:
        # Headers only refine the config's account, and the client fails in many ways.
        return Checkpoint(config)
    tensors = _tensors(headers.files_metadata.values())
    packed = any(tensor.dtype.startswith(("F8", "U8", "I32")) for tensor in tensors)
    for name in _QUANTIZATION_FILES:
        if packed and not config.get("quantization_config"):
            with contextlib.suppress(InputError):
                config["quantization_config"] = _fetch(model, name, revision)
    return Checkpoint(config, tensors)


def _fetch(model: str, name: str, revision: str | None) -> dict[str, Any]:
    # The Hub client's own download retries for minutes when there is no network.
    import httpx
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    remedy = "Name a folder that holds its config.json"
    if constants.HF_HUB_OFFLINE:
        raise HubUnavailable(f"{model} is not cached, and HF_HUB_OFFLINE is set.\n{remedy}.")
    try:
        response = httpx.get(
            hf_hub_url(model, name, revision=revision),
            headers=build_hf_headers(),
            timeout=HUB_TIMEOUT_SECONDS,
            follow_redirects=True,
        )
    except httpx.HTTPError as error:
        raise HubUnavailable(
            f"{model} is neither a folder nor cached, and the Hugging Face Hub cannot be reached "
            f"({type(error).__name__}).\n{remedy}, or check the network."
        ) from None
    if not response.is_success:
        raise HubUnavailable(
            f"{model} is no folder, and the Hub answered {response.status_code} for it: the id is "
            f"misspelled, or the model is gated or private.\n{remedy}, or get access and set "
            "HF_TOKEN."
        )
    return _parse(response.content, f"The {name} of {model}")


def _parse(text: bytes, source: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not JSON: {error}.\nFetch the file again.") from None
    if not isinstance(config, dict):
        raise InputError(f"{source} does not hold a JSON object.\nFetch the file again.")
    return config


def _tensors(headers: Iterable["SafetensorsFileMetadata"]) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(name, tensor.dtype, math.prod(tensor.shape))
        for header in headers
        for name, tensor in header.tensors.items()
    )


def _local_tensors(folder: Path) -> tuple[Tensor, ...]:
    from huggingface_hub import parse_local_safetensors_file_metadata

    try:
        return _tensors(map(parse_local_safetensors_file_metadata, _shards(folder)))
    except Exception:
        # A half-finished download or a Git LFS pointer: the config still gives an estimate.
        return ()


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        return [
            folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())
        ]
    shards = sorted(folder.glob("model*.safetensors"))
    numbered = re.search(r"-of-(\d+)", shards[0].name) if shards else None
    return [] if numbered and int(numbered[1]) != len(shards) else shards
