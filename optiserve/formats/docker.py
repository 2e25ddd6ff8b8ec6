"""A `docker run` line for vLLM's own image. The `command` format finds such lines in a script."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from optiserve.formats.deployment import Deployment, Export, secrets_of, shell_word
from optiserve.formats.imported import Imported
from optiserve.records.machine import is_cpu_build

_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace"
    r"|oom-kill-disable|no-healthcheck|sig-proxy)"
)
"""The options of `docker run` that take no value."""
_HUB_CACHE = "/root/.cache/huggingface"
_VLLM_DEFAULT_PORT = 8000
_SHARED_GIB_PER_GPU = 4
"""vLLM's processes and NCCL talk through /dev/shm, which is 64 MB unless it is set."""


def read_run(
    imported: Imported, words: list[str], outside: dict[str, str]
) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """Return the container's command, its variables, and the host's folders by mount point.

    `words` follow `docker run`, and `outside` holds the variables that the script has set.
    """
    variables: dict[str, str] = {}
    mounts, dropped = {}, []
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            imported.notes.append(
                f"Trials run the vllm on PATH, not the image {word}. To use the image, name a "
                "wrapper in execution.vllm_command."
            )
            break
        option, equals, value = word.partition("=")
        if not equals and not _SWITCHES.fullmatch(option):
            value = next(rest, "")
        if option in ("-e", "--env"):
            name, given, content = value.partition("=")
            variables |= {name: content if given else outside.get(name, f"${{{name}}}")}
        elif option in ("-v", "--volume") and ":" in value:
            mounts[value.split(":")[1]] = value.split(":")[0]
        elif option == "--mount":
            fields = dict(pair.partition("=")[::2] for pair in value.split(","))
            target = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            mounts[target] = fields.get("source") or fields.get("src", "")
        elif option == "--gpus" and (devices := re.search(r"device=([\w,-]+)", value)):
            variables["CUDA_VISIBLE_DEVICES"] = devices[1]
        else:
            dropped.append(option)
    if dropped:
        imported.lost.append(f"{', '.join(dict.fromkeys(dropped))}: options of the container.")
    # A variable that is only handed through reaches the trials' servers anyway.
    own = {name: on_host(v, mounts) for name, v in variables.items() if v != f"${{{name}}}"}
    return list(rest), own, mounts


def on_host(value: Any, mounts: dict[str, str]) -> Any:
    """Return `value` with each path inside the container changed to the host's path."""
    if isinstance(value, list):
        return [on_host(item, mounts) for item in value]
    if isinstance(value, str):
        name, equals, path = value.rpartition("=")
        for target in sorted(filter(None, mounts), key=len, reverse=True):
            if Path(path).is_relative_to(target):
                host = re.sub(r"^(\$\(pwd\)|\$\{PWD\})", ".", mounts[target])
                return f"{name}{equals}{Path(host, Path(path).relative_to(target))}"
    return value


def write(deployment: Deployment) -> Export:
    deployment, notices = in_container(deployment)
    image, port = pinned_image(deployment, notices), server_port(deployment)
    options = [f"--gpus {deployment.gpus}"] if deployment.gpus else []
    options += [f"--shm-size {shared_memory_gib(deployment)}g", f"-p {port}:{port}"]
    if not deployment.model.startswith("/"):
        options.append(f'-v "$HOME"/.cache/huggingface:{_HUB_CACHE}')
    options += [f"-v {shell_word(f'{path}:{path}:ro')}" for path in mounted_paths(deployment)]
    # A bare name takes the value from Docker's own environment, and keeps it out of `ps`.
    options += [
        f"-e {name}" if value == f"<secret:{name}>" else f"-e {shell_word(f'{name}={value}')}"
        for name, value in deployment.env.items()
    ]
    arguments = " ".join(map(shell_word, deployment.arguments))
    words = ["docker run --rm", *options, "--entrypoint vllm", shell_word(image), arguments]
    return Export(" ".join(words) + "\n", notices)


def in_container(deployment: Deployment) -> tuple[Deployment, list[str]]:
    """Return the deployment without the host's own GPU numbers and address, and notices of that."""
    dropped = [*deployment.env.keys() & {"CUDA_VISIBLE_DEVICES"}]
    dropped += deployment.settings.keys() & {"host"}
    inside = replace(
        deployment,
        settings={k: v for k, v in deployment.settings.items() if k not in dropped},
        env={k: v for k, v in deployment.env.items() if k not in dropped},
    )
    return inside, [f"{name} is left out: the container has its own." for name in dropped]


def pinned_image(deployment: Deployment, notices: list[str]) -> str:
    """Return the image of the measured release, and add any doubt about it to `notices`."""
    repository = "vllm/vllm-openai-cpu" if is_cpu_build(deployment.version) else "vllm/vllm-openai"
    version = (deployment.version or "").partition("+")[0]
    if not (release := re.match(r"\d+\.\d+\.\d+", version)):
        notices.append("The run names no vLLM release, so the image is not pinned. Pin it.")
        return f"{repository}:latest"
    if release[0] != version:
        notices.append(f"vLLM {deployment.version} has no image. Check that v{release[0]} will do.")
    return f"{repository}:v{release[0]}"


def server_port(deployment: Deployment) -> int:
    port = deployment.settings.get("port")
    return port if isinstance(port, int) else _VLLM_DEFAULT_PORT


def shared_memory_gib(deployment: Deployment) -> int:
    return _SHARED_GIB_PER_GPU * max(1, deployment.gpus)


def mounted_paths(deployment: Deployment) -> list[str]:
    """Return the model's folder and the paths that flags name, but none that is inside another."""
    words = [deployment.model]
    for flag, value in deployment.settings.items():
        if re.search(r"template|tokenizer$|modules$|file$|certs$|plugin$|config-path$", flag):
            words += map(str, value if isinstance(value, list) else [value])
        if isinstance(value, dict):
            words.append(str(value.get("model")))
    found = (re.fullmatch(r"(?:[\w.-]+=)?(/.+)", word) for word in words if not secrets_of(word))
    paths = list(dict.fromkeys(match[1] for match in found if match))
    return [path for path in paths if not any(path.startswith(f"{outer}/") for outer in paths)]
