"""What a valid study may not mean as its author expects."""

from collections.abc import Iterator

from optiserve.config.study import StudyConfig


def notices(config: StudyConfig) -> Iterator[tuple[str, str]]:
    """The path of a key, and what there is to say about it."""
    trials = config.optimization.trials
    if trials and not config.auto_tune and trials > config.space_size:
        yield "optimization.trials", f"the space has only {config.space_size} points."
