"""Watching a study's launches, and halting it at one."""

import pytest

from optiserve.study.observer import Observer
from tests.studies import run_here


class Halted(Exception):
    pass


class Watch(Observer):
    """Notes each launch, and halts the study as launch number `halt` begins."""

    def __init__(self, halt=None):
        self.halt, self.launched, self.notices = halt, [], []

    def started(self, worker, trial):
        if len(self.launched) + 1 == self.halt:
            raise Halted
        self.launched.append((trial.number, trial.round))

    def notice(self, text):
        self.notices.append(text)


def halted(study, launch):
    watch = Watch(launch)
    with pytest.raises(Halted):
        run_here(study, watch)
    return watch.launched
