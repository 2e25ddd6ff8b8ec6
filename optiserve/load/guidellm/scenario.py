"""A job in GuideLLM's terms."""

from pathlib import Path
from typing import Any

from guidellm.schemas.benchmark import BenchmarkScenario
from pydantic import ValidationError

from optiserve.config.benchmark import TEXT_ROUTES
from optiserve.config.workload import Workload
from optiserve.load.guidellm.job import Job
from optiserve.records.errors import InputError


def scenario_of(job: Job) -> Any:
    """Return GuideLLM's `BenchmarkScenario`, or raise `InputError` for a refused option."""
    run, target = job.run, job.target
    body: dict[str, object] = {}
    if run.request_format in TEXT_ROUTES:
        body["temperature"] = run.temperature
        # A model past its end emits special tokens, and a later turn's history must hold them.
        body["skip_special_tokens"] = False
    load = {"profile": run.profile, "constraints": list(run.constraints), "data": list(run.data)}
    limits = job.slo.limits if job.slo else {}
    slo_ms = {f"{name.replace('e2e', 'e2el')}_ms": 1000 * limit for name, limit in limits.items()}
    spec = {
        **(load if run.workload is None else _load_of(run.workload)),
        "backend": {
            "kind": "openai_http",
            "target": target.base_url,
            "model": target.model,
            "api_key": target.api_key,
            "request_format": run.request_format,
            "extras": {"body": body},
            # The engine watches the server. If that dies, the errors are the result.
            "validate_backend": False,
            "http2": False,
            # A slow accept is no failed request. The default is 5 s.
            "timeout_connect": 60,
        },
        "tokenizer": {
            "kind": "huggingface_auto",
            "model": target.tokenizer.name,
            "load_kwargs": {
                "trust_remote_code": target.tokenizer.trust_remote_code,
                "local_files_only": Path(target.tokenizer.name).is_dir(),
            },
        },
        "seed": {"kind": "static", "value": job.seed},
        # A sample size of 0 keeps every record and drops their texts.
        "metrics": {"kind": "generative", "sample_size": 0, "slo": slo_ms or None},
        "outputs": [],
    }
    try:
        return BenchmarkScenario.model_validate({"spec": spec})
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc'][1:]))}: {e['msg']}" for e in error.errors())
        raise InputError(
            f"GuideLLM refuses the run {run.name!r}: {'; '.join(faults)}.\n"
            "Correct it under benchmark.runs; `guidellm run --help` lists the options."
        ) from None


def _load_of(workload: Workload) -> dict[str, object]:
    profile: dict[str, object] = {"kind": "concurrent", "streams": workload.concurrency}
    if workload.rate is not None:
        profile = {"kind": "poisson", "rate": workload.rate}
    data: dict[str, object]
    if workload.dataset is not None:
        # This entry only appears in the report, since `prompts.py` reads the file.
        data = {"kind": "json_file", "path": workload.dataset}
    else:
        shared = workload.shared_prefix_tokens
        data = {
            "kind": "synthetic_text",
            "prompt_tokens": (workload.prompt_tokens or 0) - shared,
            "output_tokens": workload.output_tokens,
            **({"prefix_tokens": shared, "prefix_count": 1} if shared else {}),
        }
    constraints = [{"kind": "max_requests", "count": workload.request_count}]
    return {"profile": profile, "constraints": constraints, "data": [data]}
