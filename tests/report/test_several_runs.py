import re

from optiserve.cli import wording
from tests.report.runs import text_of
from tests.studies import run_simulated


def test_a_mean_over_runs_is_not_called_a_rate_and_each_run_has_its_own(tmp_path):
    lengths = {"prompt_tokens": 64, "output_tokens": 4, "requests": 40}
    runs = [
        {"name": name, "workload": {**lengths, "load": {"rate": rate}}}
        for name, rate in (("busy", 20), ("quiet", 2))
    ]
    stored = run_simulated(tmp_path, workload=None, benchmark={"repeats": 1, "runs": runs})
    line = wording.outcome(stored.config, stored.baseline)
    pattern = r"goodput (\S+) \(geometric mean of 2 runs\); goodput in "
    pattern += r"busy (\S+) req/s, quiet (\S+) req/s"
    score, busy, quiet = map(float, re.fullmatch(pattern, line).groups())
    assert quiet < score < busy
    assert "goodput (geometric mean of 2 runs)" in text_of(stored)
