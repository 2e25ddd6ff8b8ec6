"""A `ModelDeployment` of Foundry Local."""

from pathlib import Path
from typing import Any

from optiserve.config.fields import whole_number
from optiserve.flags.parallelism import gpus_needed
from optiserve.formats.imported import Imported, take
from optiserve.records.errors import Problem

MODEL_ANNOTATION = "optiserve/model"
"""Names the Hub id or folder, which a catalogue name does not give."""


def import_foundry(data: dict[str, Any], base: Path) -> Imported:
    imported = Imported("a Foundry Local ModelDeployment")
    metadata, spec = take(data, "metadata"), take(data, "spec")
    if (runtime := spec.pop("runtime", "vllm")) != "vllm":
        raise Problem(f"is {runtime}, and only vLLM can be tuned.", "spec", "runtime")
    imported.put("experiment", "name", metadata.get("name"))

    source = take(spec, "model")
    model = take(metadata, "annotations").get(MODEL_ANNOTATION)
    if model is None:
        model = take(source, "catalog").get("name")
        if model is not None and "/" not in str(model):
            imported.notes.append(
                f"{model} is a name in Foundry's catalogue. Put its Hub id or folder in "
                "server.model, or give --model."
            )
        imported.drop("spec.model", source, "only Foundry can fetch it. Give --model.")
    vllm = take(spec, "vllm")
    imported.add_flags({"model": model, **take(vllm, "preferences")}, base)

    server = imported.data.get("server", {})
    if "gpu-memory-utilization" in server:
        imported.notes.append(
            "gpu-memory-utilization is a fraction of free memory in Foundry, and of all memory "
            "in vLLM. They agree on an idle GPU; on a shared one, multiply it by free / total."
        )
    imported.lost.append(
        "what Foundry's planner picks at start-up, such as a context that fits and tool parsers: "
        "`optiserve plan` proposes ours."
    )
    resources = take(spec, "resources")
    _gpu_limit(imported, take(resources, "limits"))
    _variables(imported, spec.pop("env", None))
    for key in ("workloadType", "compute"):
        spec.pop(key, None)
    imported.drop(
        "spec", {**spec, "vllm": vllm, "resources": resources}, "only Foundry reads this."
    )
    return imported


def _gpu_limit(imported: Imported, limits: dict[str, Any]) -> None:
    written = limits.pop("gpu", None)
    imported.drop("spec.resources.limits", limits, "a trial has no such limit.")
    if written is None:
        return
    limit, needed = whole_number(written), gpus_needed(imported.data.get("server", {}))
    if limit < needed:
        message = f"is {limit}, but the parallel sizes need {needed} GPUs. Raise it."
        raise Problem(message, "spec", "resources", "limits", "gpu")
    imported.put("execution", "mode", "local_parallel")
    imported.put("execution", "gpu_allocation", {"gpus_per_trial": limit})
    imported.notes.append(f"The GPU limit is gpus_per_trial: no trial takes more than {limit}.")


def _variables(imported: Imported, env: object) -> None:
    for entry in env if isinstance(env, list) else []:
        if isinstance(entry, dict) and "value" in entry:
            imported.add_variables({str(entry.get("name")): entry["value"]})
        elif isinstance(entry, dict):
            imported.lost.append(f"{entry.get('name')}: its value is in the cluster. Export it.")
