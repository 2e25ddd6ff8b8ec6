"""vLLM's own image, under Docker and under Kubernetes."""

import math
import re
from dataclasses import replace
from typing import Any

from optiserve.report.deployment import Deployment, Export, secrets_of, shell_word, spell

# The runtime hands the container its GPUs and numbers them from 0.
_HOST_VARIABLES = ("CUDA_VISIBLE_DEVICES",)
_HUB_CACHE = "/root/.cache/huggingface"
_PROBE_SECONDS = 10


def docker(deployment: Deployment) -> Export:
    deployment, notices = _contained(deployment)
    image, port = _image(deployment, notices), _port(deployment)
    options = [f"--gpus {deployment.gpus}"] if deployment.gpus else []
    options += [f"--shm-size {_shared_gib(deployment)}g", f"-p {port}:{port}"]
    if not deployment.model.startswith("/"):
        options.append(f'-v "$HOME"/.cache/huggingface:{_HUB_CACHE}')
    options += [f"-v {shell_word(f'{path}:{path}:ro')}" for path in _paths(deployment)]
    # A bare name takes the value from Docker's own environment, and keeps it out of `ps`.
    options += [
        f"-e {name}" if value == f"<secret:{name}>" else f"-e {shell_word(f'{name}={value}')}"
        for name, value in deployment.env.items()
    ]
    arguments = " ".join(map(shell_word, deployment.arguments))
    words = ["docker run --rm", *options, "--entrypoint vllm", shell_word(image), arguments]
    return Export(" ".join(words) + "\n", notices)


def kubernetes(deployment: Deployment) -> Export:
    deployment, notices = _contained(deployment)
    name, port, paths = deployment.resource_name, _port(deployment), _paths(deployment)
    health = {"httpGet": {"path": "/health", "port": port}, "periodSeconds": _PROBE_SECONDS}
    patience = math.ceil(deployment.startup_seconds / _PROBE_SECONDS)
    container: dict[str, Any] = {
        "name": "vllm",
        "image": _image(deployment, notices),
        "command": ["vllm"],
        "args": [_expandable(word) for word in deployment.arguments],
        "env": container_env(deployment),
        "ports": [{"containerPort": port}],
        "resources": {"limits": {"nvidia.com/gpu": deployment.gpus}} if deployment.gpus else {},
        "startupProbe": {**health, "failureThreshold": patience},
        "readinessProbe": health,
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    shared = {"medium": "Memory", "sizeLimit": f"{_shared_gib(deployment)}Gi"}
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


def container_env(deployment: Deployment) -> list[dict[str, Any]]:
    """Secrets come first, as a value can refer only to variables above it."""
    secrets = deployment.secrets
    source = {"name": deployment.resource_name}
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
    return [f"Create the Secret {deployment.resource_name} with the keys {keys}."] if keys else []


def _contained(deployment: Deployment) -> tuple[Deployment, list[str]]:
    """Without what only makes sense on the machine that measured it."""
    dropped = [name for name in _HOST_VARIABLES if name in deployment.env]
    dropped += ["host"] * ("host" in deployment.settings)
    inside = replace(
        deployment,
        settings={k: v for k, v in deployment.settings.items() if k not in dropped},
        env={k: v for k, v in deployment.env.items() if k not in dropped},
    )
    return inside, [f"{name} is left out: the container has its own." for name in dropped]


def _image(deployment: Deployment, notices: list[str]) -> str:
    repository = "vllm/vllm-openai-cpu" if deployment.on_cpu else "vllm/vllm-openai"
    version = (deployment.version or "").partition("+")[0]
    if not (release := re.match(r"\d+\.\d+\.\d+", version)):
        notices.append("The run names no vLLM release, so the image is not pinned. Pin it.")
        return f"{repository}:latest"
    if release[0] != version:
        notices.append(f"vLLM {deployment.version} has no image. Check that v{release[0]} will do.")
    return f"{repository}:v{release[0]}"


def _port(deployment: Deployment) -> int:
    port = deployment.settings.get("port")
    return port if isinstance(port, int) else 8000


def _shared_gib(deployment: Deployment) -> int:
    """vLLM's processes and NCCL talk through /dev/shm, which is 64 MB unless it is set."""
    return 4 * max(1, deployment.gpus)


def _paths(deployment: Deployment) -> list[str]:
    """The model's folder, and the files and adapters that flags name, outermost only."""
    words = [deployment.model]
    for flag, value in deployment.settings.items():
        if re.search(r"template|tokenizer$|modules$|file$|certs$|plugin$|config-path$", flag):
            words += map(str, value if isinstance(value, list) else [value])
        if isinstance(value, dict):
            words.append(str(value.get("model")))
    found = (re.fullmatch(r"(?:[\w.-]+=)?(/.+)", word) for word in words if not secrets_of(word))
    paths = list(dict.fromkeys(match[1] for match in found if match))
    return [path for path in paths if not any(path.startswith(f"{outer}/") for outer in paths)]


def _expandable(word: str) -> str:
    """Kubernetes expands `$(NAME)` and halves `$$`; any other dollar sign stays."""
    return spell(word, lambda text: re.sub(r"\$(?=[($])", "$$", text), lambda name: f"$({name})")
