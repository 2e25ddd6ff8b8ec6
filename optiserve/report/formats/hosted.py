"""Platforms that build vLLM's engine from snake_case arguments: TorchServe and Foundry Local."""

import math
import re
from dataclasses import replace
from typing import Any

from optiserve.formats.foundry import MODEL_ANNOTATION
from optiserve.records.candidate import FlagValue
from optiserve.report.deployment import Deployment, Export, secrets_of, shell_word, spell
from optiserve.report.formats.containers import container_env, secret_notice

_ADDRESS = ("host", "port")
_API_SERVER_FLAG = re.compile(
    r"allow-credentials|allowed-(headers|methods|origins)|api-server-count|middleware|root-path|uds"
    r"|(default-)?chat-template.*|response-role|lora-modules|max-log-len|return-tokens-as-token-ids"
    r"|enable-auto-tool-choice|tool-.*|exclude-tools-.*|ssl-.*|h11-.*|.*uvicorn.*|trust-request-.*"
    r"|enable-(log-outputs|prompt-tokens-details|force-include-usage|request-id-headers)"
)
"""Flags of vLLM's API server, for which its engine has no argument."""
_TORCHSERVE_IS_STALE = (
    "TorchServe's own vLLM handler imports modules that vLLM 0.32 and later lack, so it does not "
    "start there. It needs an older vLLM, on which these settings were not measured, or a handler "
    "of your own.",
    "That handler ignores, without a word, every key that its vLLM's AsyncEngineArgs lacks. Check "
    "the settings that the engine logs when it starts.",
)
_FOUNDRY_BLOCKS = ("trust-remote-code", "download-dir")
_FOUNDRY_CPUS, _FOUNDRY_GIB = 4, 32
"""What Microsoft's vLLM samples request for one GPU. Their limits are twice that."""


def torchserve(deployment: Deployment) -> Export:
    """A `model-config.yaml` for TorchServe's vLLM handler."""
    arguments, notices = _engine_arguments(deployment, "TorchServe")
    handler: dict[str, Any] = {"model_path": _model(deployment), "vllm_engine_config": arguments}
    if "chat_template" in arguments:
        handler["chat_template"] = arguments.pop("chat_template")
    modules = arguments.get("lora_modules")
    pairs = [
        str(each).split("=", 1) for each in (modules if isinstance(modules, list) else [modules])
    ]
    if pairs and all(len(pair) == 2 and not pair[0].startswith("{") for pair in pairs):
        handler["adapters"] = dict(pairs)
        del arguments["lora_modules"]
    notices += _TORCHSERVE_IS_STALE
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
        variables = " ".join(
            shell_word(f"{name}={value}") for name, value in deployment.env.items()
        )
        notices.append(f"This file holds no variables. Start TorchServe with: env {variables}")
    return Export(deployment.yaml_file(notices, {**document, "handler": handler}), notices)


def foundry(deployment: Deployment) -> Export:
    """A `ModelDeployment` for Foundry Local."""
    preferences, notices = _engine_arguments(deployment, "Foundry")
    for flag in _FOUNDRY_BLOCKS:
        if preferences.pop(flag.replace("-", "_"), None):
            needed = " A model that needs its own code will not load." * (flag != "download-dir")
            notices.append(f"{flag} is left out: Foundry blocks it.{needed}")
    notices.append(
        "The CPU and memory under resources are a guess, not measured: without them Foundry gives "
        "1 CPU and 1 GiB, too little for vLLM. Fit them to your nodes."
    )
    catalogue_name = deployment.model.partition("?")[0].rstrip("/").rpartition("/")[2].lower()
    notices.append(f"Check that Foundry's catalogue calls this model {catalogue_name}.")
    if "gpu_memory_utilization" in preferences:
        notices.append(
            "Foundry takes gpu_memory_utilization of the free memory, and vLLM of all of it: "
            "they agree on an idle GPU."
        )
    spec: dict[str, Any] = {
        "model": {"catalog": {"name": catalogue_name}},
        "workloadType": "generative",
        "compute": "gpu",
        "runtime": "vllm",
        "resources": _foundry_resources(max(1, deployment.gpus)),
        "vllm": {"preferences": preferences},
    }
    if deployment.env:
        variables = replace(deployment, settings={})
        spec["env"] = container_env(variables)
        notices += secret_notice(variables)
    document = {
        "apiVersion": "foundrylocal.azure.com/v1",
        "kind": "ModelDeployment",
        "metadata": {
            "name": deployment.resource_name,
            "annotations": {MODEL_ANNOTATION: _model(deployment)},
        },
        "spec": spec,
    }
    return Export(deployment.yaml_file(notices, document), notices)


def _foundry_resources(gpus: int) -> dict[str, Any]:
    """Each GPU has a worker process of its own, so the limits grow with their number."""
    cpus, gib = 2 * _FOUNDRY_CPUS * gpus, 2 * _FOUNDRY_GIB * gpus
    return {
        "requests": {"cpu": str(_FOUNDRY_CPUS), "memory": f"{_FOUNDRY_GIB}Gi"},
        "limits": {"cpu": str(cpus), "memory": f"{gib}Gi", "gpu": gpus},
    }


def _model(deployment: Deployment) -> str:
    """Neither platform expands a variable, so a secret in the model's URL is left to fill in."""
    return spell(deployment.model, str, lambda name: f"${{{name}}}")


def _engine_arguments(
    deployment: Deployment, platform: str
) -> tuple[dict[str, FlagValue], list[str]]:
    settings = deployment.settings
    dropped = [name for name in settings if name in _ADDRESS or secrets_of(settings[name])]
    arguments = {k.replace("-", "_"): v for k, v in settings.items() if k not in dropped}
    return arguments, [f"{name} is left out: set it in {platform} itself." for name in dropped]
