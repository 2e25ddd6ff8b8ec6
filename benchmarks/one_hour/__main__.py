"""What a whole study costs, and how right its answer is, on a server whose speed is hidden.

python -m benchmarks.one_hour DATA_FOLDER [--study NAME]... [--item N]... [--seeds N] [--jobs N]
    [--held-out] [--verbose]

Item 1 is the cost, item 2 the accuracy, and item 3 the race against Optuna's TPE. Each figure
comes with its 95% interval and says whether its target is met. docs/benchmarks.md has the method.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from benchmarks.one_hour.items import Benchmark
from benchmarks.one_hour.studies import development, flag_only, held_out


def main() -> None:
    parser = argparse.ArgumentParser(description="Whole studies on a server of hidden speed.")
    parser.add_argument("data", type=Path, help="the folder that holds traces/")
    parser.add_argument("--study", action="append", metavar="NAME", help="by default, all")
    parser.add_argument("--item", type=int, action="append", choices=range(1, 4))
    parser.add_argument("--seeds", type=int, default=10, help="for each study")
    parser.add_argument("--jobs", type=int, default=1, help="processes that run the seeds")
    parser.add_argument("--held-out", action="store_true", help="run the studies kept apart")
    parser.add_argument(
        "--verbose",
        action="count",
        default=0,
        help="print each run's trials; given twice, with a reference for each",
    )
    args = parser.parse_args()
    if min(args.seeds, args.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    studies, equal = held_out() if args.held_out else development(args.data), flag_only()
    names = [study.name for study in (studies if args.held_out else [*studies, equal])]
    if unknown := set(args.study or ()) - set(names):
        parser.error(f"no study is called {min(unknown)}. Choose from {', '.join(names)}")
    wanted, items = args.study or names, args.item or range(1, 4)

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn) if args.jobs > 1 else nullcontext() as workers:
        benchmark = Benchmark(items, args.seeds, workers, args.verbose)
        for study in studies:
            if study.name in wanted:
                benchmark.study(study)
        benchmark.overall()
        if 2 in items and equal.name in wanted:
            benchmark.verdicts(equal)


if __name__ == "__main__":
    main()
