"""Answers are the record. They survive being stored, and the rows of older releases turn into them without loss."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_apps.base.errors import NoCall, Problem
from monai_apps.results.conversion import answer_from_row, problems_in, promise_in, read_rows
from monai_apps.results.stored_answers import answer_from_stored, answer_to_stored
from monai_apps.results.tables import row_of
from monai_apps.stats.calibration import Calibration
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.catalog import BRAF
from monai_apps.tasks.promise import PromiseKind
from monai_apps.tasks.wording import CardKind

RELEASED_TABLES = sorted((Path(__file__).parents[1] / "stored/format2").rglob("predictions.csv"))
RULES = {
    PromiseKind.HOLDS: Calibration(low=0.4, high=0.6, fitted_on="calibration"),
    PromiseKind.APPROXIMATE: Calibration(low=0.4, high=0.6, fitted_on="held out"),
    PromiseKind.SCREEN: Calibration(fitted_on="calibration", screen="a screen: it finds most"),
    PromiseKind.NONE: Calibration(fitted_on="validation"),
}


def answer_under(rule):
    return (
        Answer(task=BRAF, slide_id="a", rule=rule, tiles=20, tumor_mm2=1)
        .under_rule(rule)
        .with_estimate(np.array([0.1, 0.9]))
    )


@given(st.sampled_from(list(RULES.values())), st.lists(st.builds(Problem, st.text(), st.text(), st.text()), max_size=3))
def test_an_answer_comes_back_from_json_as_it_was(rule, problems):
    answer = replace(answer_under(rule), problems=tuple(problems), doubts=tuple(problems[:1]))
    assert answer_from_stored(json.loads(json.dumps(answer_to_stored(answer)))) == answer


@pytest.mark.parametrize("kind", RULES)
def test_a_card_is_firm_only_under_a_promise_that_bounds_the_wrong_calls(kind):
    answer = answer_under(RULES[kind])
    is_bounded = kind in (PromiseKind.HOLDS, PromiseKind.APPROXIMATE)
    assert answer.promise.kind == promise_in(str(answer.promise)).kind == kind
    assert BRAF.card(answer).kind == (CardKind.FIRM if is_bounded else CardKind.UNPROVEN)
    assert BRAF.card(replace(answer, doubts=(Problem("it is new here"),))).kind == CardKind.UNPROVEN


def test_a_users_words_are_not_taken_for_an_instruction():
    """An outline's name may hold a semicolon and a verb."""
    refusal = NoCall("no outline is named 'tumor; check later'", "rename it")
    answer = answer_under(Calibration()).declined(refusal)
    assert (answer.cause, answer.next_step, answer.call) == (refusal.problem.cause, "rename it", "")


def test_an_old_reason_is_split_into_its_causes_and_remedies():
    found = problems_in("3 tiles were blurred; too little tumour; outline any that was missed; use another block")
    assert found == (
        Problem("3 tiles were blurred"),
        Problem("too little tumour", "outline any that was missed; use another block"),
    )


def test_an_unknown_guarantee_promises_nothing():
    promise = promise_in("surely right")
    assert (promise.bounds_wrong_calls, str(promise)) == (False, "surely right")


@pytest.mark.parametrize("table", RELEASED_TABLES, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_each_row_of_release_0_2_is_written_again_as_it_was(table):
    rows = read_rows(table)
    again = pd.DataFrame([row_of(answer_from_row(row)) for row in rows])
    stored = pd.DataFrame(rows).drop(columns=["split", "fold", "answer"], errors="ignore")
    written, expected = (table[stored.columns].astype(object).fillna("") for table in (again, stored))
    assert written.to_dict("records") == expected.to_dict("records")
