"""A Kubernetes Deployment and Service that run vLLM's own image."""

import math
import re
from typing import Any

from optiserve.formats import docker
from optiserve.formats.deployment import Deployment, Export, spell

_PROBE_SECONDS = 10
"""The pause between health checks. The startup probe allows the study's startup timeout."""
_LONGEST_NAME = 50
"""Kubernetes allows 63 characters, and this leaves room for a prefix."""


def write(deployment: Deployment) -> Export:
    deployment, notices = docker.in_container(deployment)
    name = resource_name(deployment)
    port, paths = docker.server_port(deployment), docker.mounted_paths(deployment)
    health = {"httpGet": {"path": "/health", "port": port}, "periodSeconds": _PROBE_SECONDS}
    patience = math.ceil(deployment.startup_seconds / _PROBE_SECONDS)
    container: dict[str, Any] = {
        "name": "vllm",
        "image": docker.pinned_image(deployment, notices),
        "command": ["vllm"],
        "args": [_expandable(word) for word in deployment.arguments],
        "env": container_env(deployment),
        "ports": [{"containerPort": port}],
        "resources": {"limits": {"nvidia.com/gpu": deployment.gpus}} if deployment.gpus else {},
        "startupProbe": {**health, "failureThreshold": patience},
        "readinessProbe": health,
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    shared = {"medium": "Memory", "sizeLimit": f"{docker.shared_memory_gib(deployment)}Gi"}
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": shared}]
    for index, path in enumerate(paths):
        volumes.append({"name": f"files-{index}", "hostPath": {"path": path}})
        mount = {"name": f"files-{index}", "mountPath": path, "readOnly": True}
        container["volumeMounts"].append(mount)
    pod = {
        # For a service named vllm, Kubernetes would set VLLM_PORT to a URL, which vLLM refuses.
        "enableServiceLinks": False,
        "containers": [{key: value for key, value in container.items() if value}],
        "volumes": volumes,
    }
    labels = {"app": name}
    spec = {
        "replicas": 1,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    service = {"selector": labels, "ports": [{"port": port, "targetPort": port}]}
    if paths:
        notices.append(f"Every node must have {', '.join(paths)}, or replace the hostPath volumes.")
    notices += secret_notice(deployment)
    text = deployment.yaml_file(
        notices,
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service},
    )
    return Export(text, notices)


def resource_name(deployment: Deployment) -> str:
    """Return the study's name in the form that Kubernetes allows for a resource."""
    name = re.sub(r"[^a-z0-9]+", "-", deployment.name.lower())[:_LONGEST_NAME].strip("-")
    return name if name[:1].isalpha() else f"vllm-{name}".strip("-")


def container_env(deployment: Deployment) -> list[dict[str, Any]]:
    """Return a container's `env`, secrets first: a value can refer only to variables above it."""
    secrets = deployment.secrets
    source = {"name": resource_name(deployment)}
    return [
        *({"name": n, "valueFrom": {"secretKeyRef": {**source, "key": n}}} for n in secrets),
        *(
            {"name": name, "value": _expandable(value)}
            for name, value in deployment.env.items()
            if name not in secrets
        ),
    ]


def secret_notice(deployment: Deployment) -> list[str]:
    keys = ", ".join(deployment.secrets)
    return [f"Create the Secret {resource_name(deployment)} with the keys {keys}."] if keys else []


def _expandable(word: str) -> str:
    """Spell `word` for Kubernetes, which expands `$(NAME)` and halves `$$`, but no other `$`."""
    return spell(word, lambda text: re.sub(r"\$(?=[($])", "$$", text), lambda name: f"$({name})")
