"""What the search costs and finds, against other tuners' strategies.

python -m benchmarks.search DATA_FOLDER [--item N]... [--seeds N] [--trials N] [--flip]

Each figure comes with its 95% interval and says whether its target is met. docs/search.md has
the method.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.search_scale import scale
from benchmarks.search_simulated import STUDIES, swept
from benchmarks.search_tables import Contest
from benchmarks.search_verdicts import verdicts
from optiserve.config.dimension import is_number
from optiserve.engines.replay.sheet import read_sheet
from optiserve.engines.replay.table import Table, read_table

OBJECTIVES = ("req_s", "total_tok_s")
"""A sweep's settings are the columns before whichever of these it has."""


def read_sweeps(folder: Path) -> dict[str, Table]:
    tables = {}
    for path in sorted((folder / "sweeps").glob("*.csv")) or sorted(folder.glob("*.csv")):
        header = read_sheet(path, OBJECTIVES).header
        for objective in set(OBJECTIVES) & set(header):
            tables[path.stem] = read_table(path, header[: header.index(objective)], objective)
    if not tables:
        sys.exit(f"No sweeps in {folder}. Items 4 to 6 need none: choose them with --item.")
    return tables


def flipped(table: Table) -> Table:
    """The same table with its columns renamed and reordered, and every numeric axis reversed."""
    names = {name: f"x{i}" for i, name in enumerate(table.params)}
    rows = [
        replace(
            row, settings={names[k]: -v if is_number(v) else v for k, v in row.settings.items()}
        )
        for row in table.rows
    ]
    return replace(table, params=list(names.values())[::-1], rows=rows)


def simulated(seeds: int, trials: int | None) -> None:
    tables = {name: swept(study) for name, study in STUDIES.items()}
    for name, table in tables.items():
        crashes = sum(row.score is None for row in table.rows)
        print(f"  {name}: {len(table.params)} settings, {len(table.rows)} points, {crashes} fail")
    contest = Contest(tables, seeds, trials)
    contest.first_arrival()
    contest.recommendation()


def main() -> None:
    parser = argparse.ArgumentParser(description="The search against other tuners' strategies.")
    parser.add_argument("data", type=Path, help="the folder that holds sweeps/")
    parser.add_argument("--item", type=int, action="append", choices=range(1, 7))
    parser.add_argument("--seeds", type=int, default=20, help="for each table")
    parser.add_argument("--trials", type=int, help="limit our search to first come near the best")
    parser.add_argument("--flip", action="store_true", help="rename and reverse the sweeps' axes")
    args = parser.parse_args()
    wanted = args.item or range(1, 7)
    tables = read_sweeps(args.data) if min(wanted) <= 3 else {}
    contest = Contest(
        {k: flipped(t) if args.flip else t for k, t in tables.items()}, args.seeds, args.trials
    )
    items: dict[int, tuple[str, Callable[[], None]]] = {
        # First, while the allocator has no freed memory to hide growth in.
        6: ("32 simulated workers, 1,000 trials", scale),
        1: ("Measured sweeps: to first come within 2% of the best", contest.first_arrival),
        2: ("Measured sweeps: the pick after 120 GPU-minutes", contest.recommendation),
        3: ("Measured sweeps: warm starts", contest.warm_start),
        4: ("Verdicts on made-up tables", lambda: verdicts(20 * args.seeds)),
        5: (
            "Simulated studies, with no prior and no screen",
            lambda: simulated(args.seeds, args.trials),
        ),
    }
    for number, (title, measure) in items.items():
        if number in wanted:
            print(f"{number}. {title}", flush=True)
            began = time.process_time()
            measure()
            print(f"  ({time.process_time() - began:.0f} CPU seconds)\n", flush=True)


if __name__ == "__main__":
    main()
