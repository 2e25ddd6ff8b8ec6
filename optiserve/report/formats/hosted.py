"""Platforms that build vLLM's engine from snake_case arguments: TorchServe and Foundry Local."""

import math
from dataclasses import replace
from typing import Any

from optiserve.config.importers.foundry import MODEL_ANNOTATION
from optiserve.records.candidate import FlagValue
from optiserve.report.deployment import Deployment, Export, secrets_of, shell_word
from optiserve.report.formats.containers import container_env, secret_notice

_FRONT_END = ("host", "port")


def torchserve(deployment: Deployment) -> Export:
    """A `model-config.yaml` for TorchServe's vLLM handler."""
    arguments, notices = _engine_arguments(deployment, "TorchServe")
    handler: dict[str, Any] = {"model_path": deployment.model, "vllm_engine_config": arguments}
    modules = arguments.get("lora_modules")
    pairs = [
        str(each).split("=", 1) for each in (modules if isinstance(modules, list) else [modules])
    ]
    if pairs and all(len(pair) == 2 and not pair[0].startswith("{") for pair in pairs):
        handler["adapters"] = dict(pairs)
        del arguments["lora_modules"]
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
    catalogue_name = deployment.model.rstrip("/").rpartition("/")[2].lower()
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
        "resources": {"limits": {"gpu": max(1, deployment.gpus)}},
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
            "annotations": {MODEL_ANNOTATION: deployment.model},
        },
        "spec": spec,
    }
    return Export(deployment.yaml_file(notices, document), notices)


def _engine_arguments(
    deployment: Deployment, platform: str
) -> tuple[dict[str, FlagValue], list[str]]:
    settings = deployment.settings
    dropped = [name for name in settings if name in _FRONT_END or secrets_of(settings[name])]
    arguments = {k.replace("-", "_"): v for k, v in settings.items() if k not in dropped}
    return arguments, [f"{name} is left out: set it in {platform} itself." for name in dropped]
