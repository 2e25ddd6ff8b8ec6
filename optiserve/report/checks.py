"""Mistakes that make a study's figures mislead. Each check is silent when all is well."""

from collections.abc import Iterator, Sequence

from optiserve.config.dimension import is_number
from optiserve.flags.parallelism import PARALLEL_SIZES
from optiserve.records.notices import (
    TrialWarning,
)
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import Side
from optiserve.report.finding import Finding
from optiserve.report.notices import cause
from optiserve.report.pressure import pressure_on, slack_limits
from optiserve.report.wording import count, listing
from optiserve.store.files import DamagedFile
from optiserve.store.stored import StoredRun
from optiserve.store.unsent import unsent_switches

_STRAY_HITS = 0.1
"""A chat template and chance give a few hits even to prompts that share nothing."""
_MOST_NAMED = 20
"""Damaged or missing files that a finding lists by name."""


def prefix_cache(stored: StoredRun, side: Side) -> Iterator[Finding]:
    server = side.launches[0].server
    for run in stored.config.benchmark.runs:
        workload, pressure = run.workload, pressure_on(stored, side, run.name)
        if not (server and pressure and workload and workload.prompt_tokens) or workload.dataset:
            continue
        shared, hits = workload.shared_prefix_tokens, pressure.hit_rate or 0.0
        expected, block = shared / workload.prompt_tokens, server.block_size or 1
        where = f" in {run.name}" if len(stored.config.benchmark.runs) > 1 else ""
        evidence = (
            f"{hits:.0%} of prompt tokens hit the cache{where} ({side.name}); "
            f"the workload shares {expected:.0%}."
        )
        # A preempted request finds its own blocks again, which is no fault of the benchmark.
        if hits > expected + _STRAY_HITS and not pressure.preemptions:
            yield Finding(
                "prefix_cache",
                "The prefix cache hit more often than the workload allows",
                evidence,
                "These figures flatter the server. Serve on loopback, so that the cache is reset "
                "between repeats, and check that the prompts differ.",
            )
        elif hits < expected / 2 and expected > _STRAY_HITS:
            remedy = (
                "The prefix is being evicted, or read again by each replica: enlarge the cache."
            )
            if (
                server.prefix_caching is False
                or side.settings.get("enable-prefix-caching") is False
            ):
                remedy = "Prefix caching is off: turn enable-prefix-caching on."
            elif shared // block * block < 0.75 * shared:
                remedy = (
                    f"Only whole blocks of {block} tokens are reused: try a smaller block-size."
                )
            yield Finding("prefix_cache", "The shared prefix is not being reused", evidence, remedy)


def eager(stored: StoredRun, side: Side) -> Iterator[Finding]:
    # Where it was tuned, it was measured both ways.
    if side.settings.get("enforce-eager") is True and "enforce-eager" not in stored.config.tune:
        yield Finding(
            "eager",
            "enforce-eager was left on",
            "Every trial ran without compilation and CUDA graphs, which starts sooner and "
            "usually decodes slower.",
            "Remove it, or tune it over [true, false]: where the cache is the wall, the memory "
            "that it frees can win.",
        )


def fp8_backend(stored: StoredRun) -> Iterator[Finding]:
    """The backend under an 8-bit cache, against that of the most similar trial without one."""
    config = stored.config
    started = [r for r in stored.searched if r.server and r.server.attention_backend]
    settings = {r.number: config.launch(r.candidate).settings for r in started}
    fp8 = {n for n, each in settings.items() if str(each.get("kv-cache-dtype")).startswith("fp8")}
    plain = {
        (str(settings[r.number].get("attention-backend")), _backend(r)): r
        for r in reversed(started)
        if r.number not in fp8
    }
    for result in (r for r in started if r.number in fp8):
        asked = str(settings[result.number].get("attention-backend"))
        usual = {backend: r for (named, backend), r in plain.items() if named == asked}
        if usual and _backend(result) not in usual:
            backend, other = next(iter(usual.items()))
            yield Finding(
                "fp8_backend",
                "The attention backend changed under the FP8 cache",
                f"With an FP8 cache, {result.trial} ran on {_backend(result)}; without one, "
                f"{other.trial} ran on {backend}. Their difference is not the cache's alone.",
                "Set attention-backend to one that supports FP8 on this card, or tune it.",
            )
            return


def unreached_limits(stored: StoredRun, side: Side) -> Iterator[Finding]:
    slack = {k: v for k, v in slack_limits(stored, side).items() if k in stored.config.tune}
    if slack:
        yield Finding(
            "unreached_limit",
            f"The load never reached the limit set by {listing(list(slack))}",
            f"In {side.phrase}, {'; '.join(dict.fromkeys(slack.values()))}.",
            "Higher values cannot help at this load. Search lower ones only, "
            "or test the load that you expect at the peak.",
        )


def range_edges(stored: StoredRun, side: Side, settled: set[str]) -> Iterator[Finding]:
    """`settled` names the settings that a wider range is known not to help."""
    tuned = side.result.candidate.params | side.result.candidate.env
    edges = []
    for name, dimension in (stored.config.tune | stored.config.tune_env).items():
        if name in settled or name in PARALLEL_SIZES or name not in tuned:
            continue
        index = dimension.index(tuned[name])
        if index is None or dimension.size < 3 or not is_number(value := dimension.value(index)):
            continue
        is_share = isinstance(value, float) and value <= 1
        if dimension.ordered and index == 0 and value > (0 if is_share else 1):
            edges.append(f"{name} {value} is the lowest value tried")
        elif dimension.ordered and index == dimension.size - 1 and not (is_share and value >= 0.98):
            edges.append(f"{name} {value} is the highest value tried")
    if edges:
        yield Finding(
            "range_edge",
            f"{side.name.capitalize()} lies at the edge of the search space",
            f"{listing(edges)}.",
            "Widen the range past that edge, with this run as optimization.warm_start.",
        )


def slow_client(stored: StoredRun) -> Iterator[Finding]:
    launches = [result for result in (*stored.searched, *stored.reruns) if result.repeats]
    complaints = [
        (result, warning)
        for result in launches
        for warning in result.warnings
        if warning.kind in (TrialWarning.CLIENT_SATURATED, TrialWarning.CLIENT_LATE)
    ]
    if complaints:
        affected = len({id(result) for result, _ in complaints})
        _, first = complaints[0]
        yield Finding(
            "client",
            "The load generator could not keep up",
            f"In {affected} of {count(len(launches), 'launch')}: {cause(first)}",
            first.facts["remedy"],
        )


def lost_switches(stored: StoredRun) -> Iterator[Finding]:
    if unsent := unsent_switches(stored, (*stored.searched, *stored.reruns)):
        title = "Some servers did not get all of their settings"
        yield Finding("unsent", title, unsent, "Run the study again with --new.")


def damaged_files(stored: StoredRun) -> Iterator[Finding]:
    missing = stored.missing
    if unreadable := [each for each in stored.damaged if each not in missing]:
        yield Finding(
            "damaged",
            f"{count(len(unreadable), 'trial file')} cannot be read",
            f"Left out of all that is shown here: {file_names(stored, unreadable)}.",
            "Restore the run folder from a copy.",
        )
    if missing:
        remedy = "Restore what was deleted from a copy"
        if all(each.trial for each in missing):
            remedy += ", or measure it again with `optiserve study FILE --resume RUN`"
        yield Finding(
            "damaged",
            f"{count(len(missing), 'trial')} {'is' if len(missing) == 1 else 'are'} missing",
            f"Deleted, and left out of all that is shown here: {file_names(stored, missing)}.",
            f"{remedy}.",
        )


def file_names(stored: StoredRun, files: Sequence[DamagedFile]) -> str:
    paths = sorted(str(each.path.relative_to(stored.layout.folder)) for each in files)
    more = [f"{len(paths) - _MOST_NAMED} more"] if len(paths) > _MOST_NAMED else []
    return listing([*paths[:_MOST_NAMED], *more])


def _backend(result: TrialResult) -> str:
    return (result.server and result.server.attention_backend) or ""
