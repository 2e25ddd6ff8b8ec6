"""The YAML file of `vllm serve --config`."""

from pathlib import Path
from typing import Any

from optiserve.formats.imported import Imported


def import_vllm_config(data: dict[str, Any], base: Path) -> Imported:
    imported = Imported("a vLLM config")
    imported.add_flags(data, base)
    return imported
