"""TorchServe's `model-config.yaml` for its vLLM handler."""

from pathlib import Path
from typing import Any

from optiserve.config.draft import existing
from optiserve.formats.imported import Imported, take


def import_torchserve(data: dict[str, Any], base: Path) -> Imported:
    imported = Imported("a TorchServe model config")
    handler = take(data, "handler")
    engine = take(handler, "vllm_engine_config")
    # The handler prefers a model that the engine config names.
    model = handler.pop("model_path", None) or handler.pop("model_name", None)
    template = {"chat_template": handler.pop("chat_template")} if "chat_template" in handler else {}
    imported.add_flags({"model": model, **engine, **template}, base)

    adapters = take(handler, "adapters")
    if adapters:
        paths = {name: existing(str(path), base) for name, path in adapters.items()}
        modules = [f"{name}={paths[name] or path}" for name, path in adapters.items()]
        imported.put("server", "enable-lora", True)
        imported.put("server", "lora-modules", modules)
        imported.put("workload", "adapters", list(adapters))
        imported.notes.append("Requests are spread evenly over the LoRA adapters.")
        if missing := [name for name, path in paths.items() if path is None]:
            names = ", ".join(missing)
            imported.notes.append(f"No folder was found here for {names}: check lora-modules.")

    imported.put("timeouts", "startup", data.pop("startupTimeout", None))
    if isinstance(devices := data.pop("deviceIds", None), list):
        imported.put("env", "CUDA_VISIBLE_DEVICES", ",".join(map(str, devices)))
    imported.drop("handler", handler, "only TorchServe's handler reads this.")
    imported.drop("", data, "TorchServe's front end has no part in a trial.")
    return imported
