"""How well a fit to the first third of a real GPU's requests predicts the rest.

python -m benchmarks.fit_on_gpus DATA_FOLDER

Both runs were overloaded. The fit sees only the first third's latencies, but all of the arrivals,
since later requests slow the earlier ones down. docs/benchmarks.md has the figures.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from benchmarks.search_figures import judged
from optiserve.gpus.catalogue import find_card
from optiserve.plan.hardware import Hardware
from optiserve.plan.model import read_model
from optiserve.plan.planner import Planner
from optiserve.records.candidate import BASELINE, FlagValue, Launch
from optiserve.records.measurement import ServerFacts
from optiserve.records.request import Request
from optiserve.records.traffic import Load
from optiserve.simulation.fitting import FROM_DATASHEET, fit_step_time
from optiserve.simulation.observed import observe
from optiserve.study.predictor import model_of

TOLERANCE = 0.08
_CARDS = {"RTX4090": "RTX 4090", "RTXPRO6000": "RTX PRO 6000"}
_FLAGS = ("tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens", "max_model_len")


def predict(run: "pd.Series[float]", rows: pd.DataFrame) -> None:
    name = str(run["run"])
    settings: dict[str, FlagValue] = {
        flag.replace("_", "-"): int(run[flag]) for flag in _FLAGS if pd.notna(run[flag])
    }
    hardware = Hardware(find_card(_CARDS[name.partition("/")[0]]))
    planner = Planner(read_model(str(run["model"]), simulated=True), hardware, str(run["vllm"]))
    cache = (
        run["kv_tokens"] if pd.notna(run["kv_tokens"]) else planner.fit(settings).kv_cache_tokens
    )
    facts = ServerFacts(0.0, kv_cache_tokens=int(cache or 0))
    server = model_of(planner, Launch(BASELINE, settings, {}, 1), facts)

    columns = ["queued_s", "first_token_s", "last_token_s", "input_toks", "output_toks"]
    requests = [
        Request("ok", sent, last - sent, first - sent, last - first, int(prompt), int(output))
        for sent, first, last, prompt, output in rows[columns].to_numpy()
    ]
    whole, known = observe(requests, Load((), 0, seed=0)), len(requests) // 3
    is_known = np.arange(len(requests)) < known
    seen = {key: np.where(is_known, each, np.nan) for key, each in whole.latencies.items()}
    _, datasheet, fitted = fit_step_time(server, replace(whole, latencies=seen), {}, FROM_DATASHEET)

    print(f"{name}: fitted to {known} requests, judged on the other {len(requests) - known}")
    for key in ("ttft", "tpot"):
        before, errors = (
            np.abs(each[key] / whole.latencies[key] - 1)[~is_known] for each in (datasheet, fitted)
        )
        median = float(np.nanmedian(errors))
        low, high = bootstrap(
            (errors,), np.nanmedian, method="percentile", rng=0
        ).confidence_interval
        print(
            f"  {key.upper()}: median error {median:.1%} ({low:.1%} to {high:.1%}), from the "
            f"datasheet alone {np.nanmedian(before):.1%}  "
            + judged(median <= TOLERANCE, f"within {TOLERANCE:.0%}")
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="The fitted simulator on real GPUs' requests.")
    parser.add_argument("data", type=Path, help="the folder with gpu_requests.csv and gpu_runs.csv")
    data = parser.parse_args().data
    requests = pd.read_csv(data / "gpu_requests.csv")
    for _, run in pd.read_csv(data / "gpu_runs.csv").iterrows():
        predict(run, requests[requests["run"] == run["run"]])


if __name__ == "__main__":
    main()
