"""`optiserve replay`: the real search over measured rows, in virtual time."""

import json
import math
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from optiserve.config.optimization import Sampler
from optiserve.records.errors import InputError

if TYPE_CHECKING:
    from optiserve.commands.replay import Replayed
    from optiserve.engines.replay.table import Table

_SAMPLERS = get_args(Sampler)


def replay(
    table: Annotated[Path, typer.Argument(help="A CSV of measured rows, or a run's results.csv.")],
    maximize: Annotated[str, typer.Option(metavar="COLUMN", help="The column with the score.")],
    params: Annotated[
        str, typer.Option(metavar="A,B", help="The settings' columns. A results.csv needs none.")
    ] = "",
    sampler: Annotated[str, typer.Option(help=f"One of {', '.join(_SAMPLERS)}.")] = "auto",
    trials: Annotated[
        int | None, typer.Option(min=1, help="Launches after the baseline: 30, or a whole grid.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Studies to run, with seeds from 0.")] = 1,
    noise: Annotated[
        float, typer.Option(metavar="SD", help="Relative noise of a repeat; a launch gets half.")
    ] = 0.02,
    warm_start: Annotated[
        list[Path] | None, typer.Option(help="Another table to learn from. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Run the real search over a table of measured rows, in virtual time."""
    from optiserve.config.limits import MAX_SEEDS, MAX_TRIALS, check_options
    from optiserve.engines.replay.table import read_table

    check_options(MAX_TRIALS, trials=trials)
    check_options(MAX_SEEDS, seeds=seeds)
    _check(sampler, noise, bool(warm_start))
    names = [name.strip() for name in params.split(",") if name.strip()]
    measured = read_table(table, names, maximize)
    earlier = [
        read_table(path, measured.params, maximize, overlap=True) for path in warm_start or ()
    ]
    for notice in (notice for read in (measured, *earlier) for notice in read.notices):
        typer.echo(notice, err=True)

    from optiserve.commands.replay import Replay

    study = Replay(measured, sampler=sampler, trials=trials, noise=noise, warm_start=earlier)
    runs = [study.run(seed) for seed in range(seeds)]
    if as_json:
        typer.echo(json.dumps({"runs": [_as_json(run) for run in runs]}))
    else:
        typer.echo("\n".join(_as_text(measured, maximize, runs)))
    if all(run.winner is None for run in runs):
        raise typer.Exit(1)


def _check(sampler: str, noise: float, warm: bool) -> None:
    if sampler not in _SAMPLERS:
        raise InputError(f"There is no sampler {sampler}.\nChoose one of {', '.join(_SAMPLERS)}.")
    if not (math.isfinite(noise) and 0 <= noise <= 1):
        raise InputError(f"--noise {noise:g} is not between 0 and 1.\nFor 2%, write 0.02.")
    if warm and sampler != "auto":
        typer.echo(f"Only the auto sampler takes a warm start; {sampler} ignores it.", err=True)


def _as_json(run: "Replayed") -> dict[str, object]:
    launches = [
        {"row": launch.row.index, "repeats": launch.repeats}
        | ({"finalist": True} if launch.finalist else {})
        for launch in run.launches
    ]
    winner = None if run.winner is None else run.winner.index
    return {
        "seed": run.seed,
        "launches": launches,
        "winner_row": winner,
        "outcome": run.verdict.outcome,
    }


def _as_text(table: "Table", objective: str, runs: "list[Replayed]") -> list[str]:
    best = max(row.score for row in table.rows if row.score is not None)
    lines = [
        f"Replay engine: {len(table.rows)} configurations, best {objective} {best:.6g}. "
        "No server ran; times are virtual.",
        f"{'seed':>4}  {'launches':>8}  {'GPU-min':>7}  {'outcome':<13}  {'row':>4}  short of best",
    ]
    shortfalls = []
    for run in runs:
        minutes = sum(launch.seconds for launch in run.launches) / 60
        line = f"{run.seed:>4}  {len(run.launches):>8}  {minutes:>7.0f}  {run.verdict.outcome:<13}"
        if run.winner is not None and run.winner.score is not None:
            shortfalls.append((best - run.winner.score) / (abs(best) or 1.0))
            line += f"  {run.winner.index:>4}  {shortfalls[-1]:.1%}"
        lines.append(line)
    if shortfalls:
        index, wins = Counter(run.winner.index for run in runs if run.winner).most_common(1)[0]
        settings = next(row.settings for row in table.rows if row.index == index)
        shown = " ".join(f"{name}={value}" for name, value in settings.items()) or "the baseline"
        lines.append(f"Row {index} won {wins} of {len(runs)}: {shown}")
        lines.append(f"The winners fall {fmean(shortfalls):.2%} short of the best row on average.")
    return lines
