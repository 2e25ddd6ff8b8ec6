"""TorchServe's `model-config.yaml` for its vLLM handler."""

import math
import re
from pathlib import Path
from typing import Any

from optiserve.config.draft import existing
from optiserve.formats.deployment import Deployment, Export, shell_word, with_placeholders
from optiserve.formats.imported import Imported, take

_API_SERVER_FLAG = re.compile(
    r"allow-credentials|allowed-(headers|methods|origins)|api-server-count|middleware|root-path|uds"
    r"|(default-)?chat-template.*|response-role|lora-modules|max-log-len|return-tokens-as-token-ids"
    r"|enable-auto-tool-choice|tool-.*|exclude-tools-.*|ssl-.*|h11-.*|.*uvicorn.*|trust-request-.*"
    r"|enable-(log-outputs|prompt-tokens-details|force-include-usage|request-id-headers)"
)
"""Flags of vLLM's API server, for which its engine has no argument."""
_HANDLER_NOTICES = (
    "TorchServe's own vLLM handler imports modules that vLLM 0.32 and later lack, so it does not "
    "start there. It needs an older vLLM, on which these settings were not measured, or a handler "
    "of your own.",
    "That handler ignores, without a word, every key that its vLLM's AsyncEngineArgs lacks. Check "
    "the settings that the engine logs when it starts.",
)


def recognizes(data: dict[str, Any]) -> bool:
    return bool(data.keys() & {"handler", "minWorkers", "maxWorkers"})


def read(data: dict[str, Any], base: Path) -> Imported:
    imported = Imported("a TorchServe model config")
    handler = take(data, "handler")
    engine = take(handler, "vllm_engine_config")
    # The handler prefers a model that the engine config names.
    model = handler.pop("model_path", None) or handler.pop("model_name", None)
    template = {"chat_template": handler.pop("chat_template")} if "chat_template" in handler else {}
    imported.add_flags({"model": model, **engine, **template}, base)

    if adapters := take(handler, "adapters"):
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


def write(deployment: Deployment) -> Export:
    arguments, notices = deployment.engine_arguments("TorchServe")
    model = with_placeholders(deployment.model)
    handler: dict[str, Any] = {"model_path": model, "vllm_engine_config": arguments}
    if "chat_template" in arguments:
        handler["chat_template"] = arguments.pop("chat_template")
    modules = arguments.get("lora_modules")
    pairs = [
        str(each).split("=", 1) for each in (modules if isinstance(modules, list) else [modules])
    ]
    if pairs and all(len(pair) == 2 and not pair[0].startswith("{") for pair in pairs):
        handler["adapters"] = dict(pairs)
        del arguments["lora_modules"]
    notices += _HANDLER_NOTICES
    if unread := [key for key in arguments if _API_SERVER_FLAG.fullmatch(key.replace("_", "-"))]:
        notices.append(
            f"No effect under TorchServe, which runs no vLLM API server: {', '.join(unread)}."
        )
    document: dict[str, Any] = {
        # vLLM batches by itself, so one worker takes every request at once.
        "minWorkers": 1,
        "maxWorkers": 1,
        "startupTimeout": math.ceil(deployment.startup_seconds),
        "deviceType": "gpu" if deployment.gpus else "cpu",
        "asyncCommunication": True,
    }
    if deployment.gpus > 1:
        document |= {"parallelType": "custom", "parallelLevel": deployment.gpus}
    if deployment.env:
        variables = " ".join(shell_word(f"{k}={v}") for k, v in deployment.env.items())
        notices.append(f"This file holds no variables. Start TorchServe with: env {variables}")
    return Export(deployment.yaml_file(notices, {**document, "handler": handler}), notices)
