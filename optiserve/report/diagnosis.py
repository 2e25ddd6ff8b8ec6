"""Why a study came out as it did, and what to try next."""

from collections.abc import Iterator, Sequence

from optiserve.report import checks
from optiserve.report.comparison import compare
from optiserve.report.effects import SettingEffect, setting_effects
from optiserve.report.finding import Finding
from optiserve.report.walls import find_wall
from optiserve.report.wording import count, listing
from optiserve.store.stored import StoredRun

__all__ = ["Finding", "diagnose"]


def diagnose(stored: StoredRun) -> list[Finding]:
    """The walls, then what each setting did, then whatever casts doubt on the figures."""
    comparison = compare(stored)
    subject = comparison.chosen or comparison.tuned or comparison.baseline
    walls = [
        find_wall(stored, side, run.name)
        for side in (comparison.baseline, subject)
        if side
        for run in stored.config.benchmark.runs
    ]
    effects = setting_effects(stored)
    findings = [*dict.fromkeys(wall for wall in walls if wall), *_effects(stored, effects)]
    if subject:
        unreached = checks.unreached_limits(stored, subject)
        settled = {effect.name for effect in effects if effect.verdict == "no_effect"}
        findings += checks.prefix_cache(stored, subject)
        findings += checks.eager(stored, subject)
        findings += unreached.values()
        if comparison.chosen:
            findings += checks.range_edges(stored, subject, settled | unreached.keys())
    return [
        *findings,
        *checks.fp8_backend(stored),
        *checks.slow_client(stored),
        *checks.damaged_files(stored),
    ]


def _effects(stored: StoredRun, effects: Sequence[SettingEffect]) -> Iterator[Finding]:
    objective = stored.config.objectives[0].label
    scored = sum(result.score is not None for result in stored.searched)
    if mattered := [effect for effect in effects if effect.verdict == "mattered"]:
        yield Finding(
            "mattered",
            f"{_names(mattered)} mattered",
            " ".join(_moved(effect, objective) for effect in mattered),
            "Set these on purpose in the deployment, and tune them again when the traffic changes.",
        )
    if idle := [effect for effect in effects if effect.verdict == "no_effect"]:
        yield Finding(
            "no_effect",
            f"{_names(idle)} did not move anything",
            " ".join(
                f"{effect.name}: over {listing(effect.values)}, {objective} differs by "
                f"{effect.contrast.high:.1%} at most ({count(effect.contrast.trials, 'trial')})."
                for effect in idle
                if effect.contrast
            ),
            "Leave these out of the next search on this workload.",
        )
    if (unclear := [effect for effect in effects if effect.verdict == "undecided"]) and scored > 1:
        yield Finding(
            "undecided",
            f"The trials do not settle {_names(unclear)}",
            f"{count(scored, 'scored trial')} neither show an effect nor rule one out.",
            "To know, fix the settings that matter and run these with `sampler: grid`.",
        )


def _names(effects: Sequence[SettingEffect]) -> str:
    return listing([effect.name for effect in effects])


def _moved(effect: SettingEffect, objective: str) -> str:
    parts = [effect.fatal] if effect.fatal else []
    if (contrast := effect.contrast) and contrast.low > 0:
        basis = "that differ in nothing else" if contrast.matched else "fitted together"
        parts.append(
            f"{contrast.best} is {contrast.size:.1%} better than {contrast.worst} on {objective} "
            f"(at least {contrast.low:.1%}, from {contrast.trials} trials {basis})"
        )
    return f"{effect.name}: {'; '.join(parts)}."
