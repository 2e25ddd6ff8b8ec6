"""`tune: auto`, and the planner's part in a study."""

from optiserve.config.gpu_fit import gpu_counts
from optiserve.flags.help import FlagHelp
from optiserve.plan.proposal import fewest_gpus, propose_space
from optiserve.records.failure import FailureKind
from optiserve.study.loading import parse_config
from tests.plan.models import SPARSE, planner
from tests.studies import run_simulated

WORKLOAD = {"prompt_tokens": 512, "output_tokens": 64}
LIMITS = {"max-num-seqs", "max-num-batched-tokens"}


def study(server=None, workload=WORKLOAD, **sections):
    server = {"model": "org/model"} | (server or {})
    base = {"server": server, "workload": workload, "slo": {"ttft": "1s"}, "tune": "auto"}
    return parse_config(base | sections)


def space(model, config=None, gpus=1, flags=None):
    proposed = propose_space(config or study(), model, gpus, flags)
    assert all(dimension.reason for dimension in proposed.values())
    return {flag: list(dimension.values) for flag, dimension in proposed.items()}


def test_the_space_follows_the_version_and_holds_the_defaults():
    classic = space(planner(version="0.33.0"))
    assert classic.keys() == LIMITS | {"gpu-memory-utilization", "performance-mode"}
    assert 1024 in classic["max-num-seqs"]
    assert 8192 in classic["max-num-batched-tokens"]
    assert space(planner(version="0.35.0")).keys() == LIMITS | {"performance-mode"}
    assert space(planner(version="0.16.0")).keys() == LIMITS | {"gpu-memory-utilization"}


def test_traffic_decides_on_prefix_caching_and_speculation(tmp_path):
    shared = space(planner(), study(workload=WORKLOAD | {"shared_prefix_tokens": 256}))
    assert "enable-prefix-caching" in shared
    assert "speculative-config" not in shared
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    real = space(planner(), study(workload={"dataset": str(tmp_path / "prompts.jsonl")}))
    assert real["speculative-config"][1]["method"] == "ngram"


def test_lossy_settings_need_permission_and_a_card_that_has_them():
    allowed = study(quality={"allow_lossy": True})
    lossy = {"kv-cache-dtype", "quantization"}
    assert not lossy & space(planner()).keys()
    assert lossy <= space(planner(), allowed).keys()
    assert lossy & space(planner(gpu="A100"), allowed).keys() == {"kv-cache-dtype"}


def test_layouts_fit_the_model_and_the_worker():
    config = study(baseline={"enabled": False})
    proposed = propose_space(config, planner(SPARSE), 8)
    assert proposed["tensor-parallel-size"].values == (2, 4, 8)
    assert {"data-parallel-size", "enable-expert-parallel"} <= proposed.keys()
    assert gpu_counts(config.with_tune(proposed)) == {2, 4, 8}
    assert fewest_gpus(config, planner(SPARSE), 8) == 2
    assert "pipeline-parallel-size" in space(planner(gpu="L40S"), gpus=2)


def test_trials_get_a_context_that_fits_when_the_default_does_not():
    small = planner(gpu="L4")
    (context,) = space(small)["max-model-len"]
    assert small.refusal({}, {})
    assert small.fit({"max-model-len": context}).fits


def test_fixed_and_missing_flags_are_left_out():
    fixed = space(planner(), study({"max-num-seqs": 2048, "enforce-eager": True}))
    assert fixed.keys() == {"max-num-batched-tokens", "gpu-memory-utilization"}
    assert min(fixed["max-num-batched-tokens"]) >= 2048
    flags = FlagHelp.parse("options:\n  --max-num-seqs MAX_NUM_SEQS\n")
    assert space(planner(), flags=flags).keys() == {"max-num-seqs"}


def test_the_cpu_build_and_an_unknown_model_get_the_batch_limits():
    config = study(workload=WORKLOAD | {"load": {"concurrency": 8}})
    cpu = space(planner(gpu=None), config)
    assert cpu["max-num-seqs"] == [2, 4, 8, 128]
    assert cpu.keys() == space(None, config).keys() == LIMITS


def test_a_study_launches_none_of_an_impossible_third(tmp_path):
    run = run_simulated(
        tmp_path,
        engine={"gpu": "L4"},
        server={"max-model-len": 4096, "gpu-memory-utilization": 0.85},
        workload={"requests": 16},
        slo={"ttft": "60s", "tpot": "1s"},
        tune={"max-model-len": [2048, 8192, 40960], "max-num-seqs": [16, 32]},
        analysis={"finalist_validation": False},
    )
    launched = [result for result in run.searched[1:] if result.launched]
    assert sorted(r.candidate.params["max-model-len"] for r in launched) == [2048, 2048, 8192, 8192]
    assert all(result.failure is None and result.predicted_kv_tokens for result in launched)
    refused = [result for result in run.searched if not result.launched]
    assert [result.failure.kind for result in refused] == [FailureKind.CANNOT_FIT] * 2
