import json

import pytest

from optiserve.records.notices import StopReason, StudyNotice, TrialWarning, VerdictNote
from optiserve.report.notices import describe
from optiserve.store.stored import read_run
from tests.studies import run_simulated

# As format 1 stored them.
WARNINGS = {
    TrialWarning.CLIENT_SATURATED: "A client process used a whole core, so latencies may be the "
    "client's and not the server's. Give the worker more cores.",
    TrialWarning.CLIENT_LATE: "The client sent over 5% of the requests more than 100 ms late, so "
    "the server did not meet the load that was asked for. Raise any limit on concurrency. Or so.",
    TrialWarning.CPU_CACHE_CHOSEN: "vLLM's CPU build wants more memory by default than is free "
    "here, so it ran with VLLM_CPU_KVCACHE_SPACE=4. Set that under `env` to choose.",
    StudyNotice.FORMAT_1_TEXT: "GPU 0 is shared with {another} process.",
}
UNTESTED = (
    "Accuracy was not tested, and trial 2 changes dtype, speculative-config.method. "
    "Set quality.prompts or quality.command to check it."
)


def rewrite(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def test_the_words_of_format_1_become_notices_that_read_as_they_did(tmp_path):
    layout = run_simulated(tmp_path, analysis={"finalist_validation": False}).layout

    def old_state(state):
        state["format_version"] = 1
        state["search_end"]["reason"] = "the budget leaves no room for another trial"
        del state["verdict"]["notices"]
        state["verdict"]["notes"] = [UNTESTED]

    cause = "5 of 9 failed (limit 0%) (not rescored: that ended it after 1 scored repeat)"
    old = {"warnings": [*WARNINGS.values()], "failure": {"kind": "crashed", "message": cause}}
    rewrite(layout.state, old_state)
    rewrite(layout.searched(1) / "trial.json", lambda trial: trial.update(old))

    run = read_run(layout.folder)
    trial, (note,) = run.searched[1], run.state.verdict.notices
    assert {warning.kind: describe(warning) for warning in trial.warnings} == WARNINGS
    assert (note.kind, describe(note)) == (VerdictNote.ACCURACY_UNTESTED, UNTESTED)
    assert run.state.search_end.reason.kind is StopReason.BUDGET_SPENT
    assert trial.failure.rescoring and str(trial.failure) == f"crashed: {cause}"


@pytest.mark.parametrize("text", ["[]", "null", '{"warnings": 3}', '{"failure": {"kind": 1}}'])
def test_json_of_another_shape_is_damage(tmp_path, text):
    layout = run_simulated(tmp_path, analysis={"finalist_validation": False}).layout
    (layout.searched(1) / "trial.json").write_text(text)
    assert [damage.path.parent.name for damage in read_run(layout.folder).damaged] == ["0001"]
