import ast
import typing
from string import Formatter

from optiserve.records.notices import NoticeKind, StopReason, StudyNotice, VerdictNote
from optiserve.report.notices import WORDS, describe
from tests.studies import ROOT

KINDS = {family.__name__: family for family in typing.get_args(NoticeKind)}


def test_every_kind_has_words_and_a_name_of_its_own():
    kinds = [kind for family in KINDS.values() for kind in family]
    assert sorted(kinds) == sorted(WORDS)


def test_every_notice_is_made_with_the_facts_that_its_words_need():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("optiserve/**/*.py")]
    checked = 0
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Call(ast.Attribute(ast.Name(family), name), _, keywords) if family in KINDS:
                given = {keyword.arg for keyword in keywords} - {"remedy"}
                words = WORDS[KINDS[family][name]]
                needed = {field for _, field, _, _ in Formatter().parse(words) if field}
                assert given == needed or None in given, name
                checked += 1
    assert checked > len(WORDS) / 2


def test_facts_stay_text_and_may_be_counts_lists_or_notices():
    failure = StopReason.REPEATED_FAILURE(failure="{0.__class__} {x}")
    assert describe(StudyNotice.SEARCH_ENDED(reason=failure)).endswith("({0.__class__} {x}).")
    assert describe(VerdictNote.RACES_STAND(trials=1)).startswith("1 trial lost")
    assert "changes a, b." in describe(VerdictNote.ACCURACY_UNTESTED(trial=2, changes=["a", "b"]))
