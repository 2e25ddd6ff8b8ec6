"""Fit the step-time model to public measurements, and test it on each card that it was not shown.

python benchmarks/speed_model.py DATA_FOLDER          # errors, leaving one card out at a time
python benchmarks/speed_model.py DATA_FOLDER --fit    # the constants, from every card
"""

import argparse
import csv
import json
import math
import sys
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from optiserve.engines.simulated.server import Server
from optiserve.engines.simulated.synthetic import Length, Synthetic
from optiserve.gpus.catalogue import Card, find_card
from optiserve.plan.architecture import shape_of
from optiserve.plan.engine_args import EngineArgs
from optiserve.plan.hardware import Hardware
from optiserve.plan.planner import Planner
from optiserve.plan.quantization import from_name
from optiserve.plan.shape import ModelShape
from optiserve.plan.speed import Lengths, predict
from optiserve.plan.speed_constants import FITTED, SpeedConstants
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import FlagValue
from optiserve.scoring.metrics import summarize
from optiserve.simulation.server import server_model

TARGETS = {"TPOT": 0.15, "TTFT": 0.35}
"""For the median error on the dense models."""

START = SpeedConstants(
    memory_efficiency=0.8,
    cache_efficiency=0.8,
    compute_efficiency=0.7,
    attention_efficiency=0.5,
    link_efficiency=0.6,
    activation_passes=10,
    layer_seconds=40e-6,
    launch_seconds=400e-6,
    hop_seconds=5e-6,
    sequence_seconds=15e-6,
    request_seconds=10e-3,
    lockstep=0.3,
    crowding_seconds=20e-3,
    expert_efficiency=0.4,
    routing_seconds=40e-6,
    routing_spread=0.7,
)
"""Round guesses. Every fit starts here, so that no fold begins from the card that it leaves out."""
SHARES = [f.name for f in fields(START) if f.name.endswith(("efficiency", "lockstep", "spread"))]
OF_EXPERTS = ["expert_efficiency", "routing_seconds", "routing_spread"]
OF_DENSE = [f.name for f in fields(START) if f.name not in OF_EXPERTS]


@dataclass(frozen=True)
class Row:
    """One published measurement, with the server that the planner expects behind it."""

    shape: ModelShape
    card: Card
    args: EngineArgs
    kv_cache_tokens: int | None
    lengths: Lengths
    concurrency: int
    requests: int | None
    tpot_ms: float
    ttft_ms: float

    def log_errors(self, constants: SpeedConstants) -> tuple[float, float]:
        step = StepTime(self.shape, self.card, self.args, constants)
        got = predict(step, self.lengths, self.concurrency, self.kv_cache_tokens, self.requests)
        return math.log(got.tpot_ms / self.tpot_ms), math.log(got.ttft_ms / self.ttft_ms)

    def simulated_log_errors(self, constants: SpeedConstants) -> tuple[float, float]:
        """Return the errors of the simulated engine, which needs the row's `requests`."""
        step = StepTime(self.shape, self.card, self.args, constants)
        model = server_model(step, {}, self.kv_cache_tokens or 0, self.args.max_model_len)
        server = Server(model, step.seconds)
        prompt, output = Length.exactly(self.lengths.prompt), Length.exactly(self.lengths.output)
        traffic = Synthetic(prompt, output, streams=self.concurrency, requests=self.requests)
        got = summarize(server.serve_levels([traffic], seed=0, slowdown=1.0).levels, None)
        assert got.tpot is not None and got.ttft is not None
        return math.log(got.tpot.mean / self.tpot_ms), math.log(got.ttft.mean / self.ttft_ms)


def read_shape(folder: Path, model: str, precision: str) -> ModelShape:
    """Return the shape of this model, or of the one that it is a copy or a quantization of."""

    def stem(name: str) -> str:
        last = name.replace("--", "/").rpartition("/")[2].lower().removeprefix("meta-")
        return last.partition("-fp8")[0].removesuffix("-instruct")

    files = sorted((folder / "model_configs").glob("*.json"))
    matches = [file for file in files if stem(file.stem) == stem(model)]
    if not matches:
        sys.exit(f"{folder / 'model_configs'} has no config for {model}.")
    shape = shape_of(model, json.loads(matches[0].read_text()))
    stated, own = from_name(precision), shape.quantization
    if stated is None or (own and own.compute == stated.compute):
        return shape
    return replace(shape, quantization=replace(stated, parts=own.parts) if own else stated)


def read_rows(folder: Path) -> list[Row]:
    """Read the measurements. What a row does not state is left to vLLM's defaults."""
    shapes: dict[tuple[str, str], ModelShape] = {}
    rows = []
    with (folder / "serving_measurements.csv").open(newline="") as file:
        for cells in csv.DictReader(file):
            key = cells["model"], cells["precision"]
            if key not in shapes:
                shapes[key] = read_shape(folder, *key)
            rows.append(read_row(cells, shapes[key]))
    return rows


def read_row(cells: dict[str, str], shape: ModelShape) -> Row:
    def whole(column: str) -> int:
        return int(float(cells[column] or 0))

    lengths = Lengths(whole("input_len"), whole("output_len"))
    replicas = whole("attention_dp") or max(1, whole("moe_tp") * whole("moe_ep") // whole("tp"))
    settings: dict[str, FlagValue] = {
        "tensor-parallel-size": whole("tp"),
        "pipeline-parallel-size": whole("pp"),
        "data-parallel-size": replicas,
        "kv-cache-dtype": cells["kv_cache_dtype"] or None,
        "max-num-seqs": whole("max_num_seqs") or None,
        "max-num-batched-tokens": whole("max_num_batched_tokens") or None,
        "max-model-len": whole("max_model_len") or lengths.prompt + lengths.output,
        "enable-chunked-prefill": cells["notes"] != "chunked prefill off",
    }
    card = find_card(cells["gpu"])
    version = cells["vllm_version"] if cells["vllm_version"][:1].isdigit() else None
    hardware = Hardware(card, whole("tp") * whole("pp") * replicas)
    plan = Planner(shape, hardware, version).fit(settings, {})
    return Row(
        shape=shape,
        card=card,
        args=plan.args,
        kv_cache_tokens=plan.kv_cache_tokens or None,
        lengths=lengths,
        concurrency=whole("concurrency"),
        requests=whole("num_requests") or None,
        tpot_ms=float(cells["tpot_ms"]),
        ttft_ms=float(cells["ttft_ms"]),
    )


def log_errors(rows: list[Row], constants: SpeedConstants) -> NDArray[np.float64]:
    return np.array([row.log_errors(constants) for row in rows])


def fit_some(rows: list[Row], names: list[str], start: SpeedConstants) -> SpeedConstants:
    """Fit the named constants by robust least squares, with a weak pull towards `start`."""
    origin = np.log([getattr(start, name) for name in names])

    def constants(logs: NDArray[np.float64]) -> SpeedConstants:
        return replace(start, **dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        # TTFT depends on the client's habits, which the sources do not state, so it weighs less.
        errors = log_errors(rows, constants(logs)) * [1.0, 0.4]
        return np.concatenate([errors.ravel(), 0.2 * (logs - origin)])

    ceilings = [0.0 if name in SHARES else np.inf for name in names]
    found = least_squares(
        residuals, origin, bounds=(-np.inf, ceilings), loss="soft_l1", f_scale=0.1, ftol=1e-4
    )
    return constants(found.x)


def fit(rows: list[Row]) -> SpeedConstants:
    """Fit what all models share to the dense ones, and then the experts' constants to the rest."""
    dense = fit_some([row for row in rows if not row.shape.experts], OF_DENSE, START)
    return fit_some([row for row in rows if row.shape.experts], OF_EXPERTS, dense)


def show(label: str, errors: NDArray[np.float64]) -> dict[str, float]:
    relative = np.abs(np.expm1(errors))
    median, p90 = np.quantile(relative, [0.5, 0.9], axis=0)
    bias = np.expm1(np.median(errors, axis=0))
    cells = (f"{median[i]:8.1%} {p90[i]:7.1%} {bias[i]:+7.1%}" for i in (0, 1))
    print(f"{label:14} {len(errors):5} {'   '.join(cells)}")
    return {"TPOT": median[0], "TTFT": median[1]}


def leave_one_card_out(rows: list[Row]) -> bool:
    """Print the errors, and say whether the dense models' meet the targets."""
    cards = sorted({row.card.name for row in rows})
    fitted = {card: fit([row for row in rows if row.card.name != card]) for card in cards}
    print(f"{'left out':14} {'rows':>5} TPOT p50     p90    bias   TTFT p50     p90    bias")
    medians = {}
    for kind, sparse in (("dense", False), ("MoE", True)):
        chosen = [row for row in rows if bool(row.shape.experts) == sparse]
        errors = np.array([row.log_errors(fitted[row.card.name]) for row in chosen])
        for card in cards:
            if (own := errors[[row.card.name == card for row in chosen]]).size:
                show(f"{kind}, {card}", own)
        medians[kind] = show(f"{kind}, all", errors)
    if stated := [row for row in rows if row.requests]:
        print(
            "\nThe simulated engine, on the rows that state their count of requests, left out too:"
        )
        show("simulated", np.array([r.simulated_log_errors(fitted[r.card.name]) for r in stated]))
    print("\nThe shipped constants, which have seen every row:")
    show("dense", log_errors([row for row in rows if not row.shape.experts], FITTED))
    show("MoE", log_errors([row for row in rows if row.shape.experts], FITTED))
    return all(medians["dense"][name] <= target for name, target in TARGETS.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds serving_measurements.csv and model_configs/")
    parser.add_argument("--fit", action="store_true", help="print the constants for every row")
    options = parser.parse_args()
    if not (options.data / "serving_measurements.csv").is_file():
        sys.exit(f"{options.data} has no serving_measurements.csv. Name the data folder.")
    rows = read_rows(options.data)
    if options.fit:
        for name, value in asdict(fit(rows)).items():
            print(f"{name}: float = {value:.3g}")
    elif not leave_one_card_out(rows):
        sys.exit("The dense models' median error is over its target.")


if __name__ == "__main__":
    main()
