"""What a card says must follow from its row."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_apps.base.errors import NoCall, SlideError, without_folders
from monai_apps.reports.slide.cards import card_of
from monai_apps.results.tables import patient_row, row_of
from monai_apps.stats.calibration import Calibration, FittedOn
from monai_apps.stats.class_calibration import ClassCalibration
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.catalog import BRAF, task_named
from monai_apps.tasks.promise import Checked
from monai_apps.tiling.selection import TumorSource

RULE = Calibration(threshold=0.5, low=0.3, high=0.7, fitted_on=FittedOn.CALIBRATION)
probabilities = st.integers(1, 999_999).map(lambda number: number / 1e6)


def answer_of(estimate, rule=RULE, task=BRAF, checked=Checked.ALIKE, tiles=20):
    answer = Answer(task=task, slide_id="a", patient="P", rule=rule, tiles=tiles, tumor_from=TumorSource.TISSUE)
    answer = answer.under_rule(rule).with_estimate(np.array(estimate))
    return replace(answer, promise=replace(answer.promise, checked=checked))


def text_of(card):
    return " ".join([card.headline, *card.sentences, card.next_step, *card.warnings])


@given(st.lists(probabilities, min_size=3, max_size=3), st.integers(0, 2), st.integers(-3000, 3000))
def test_a_reader_who_applies_the_cards_rule_to_its_number_gets_its_call(edges, near, offset):
    low, threshold, high = sorted(edges)
    probability = round(float(np.clip(sorted(edges)[near] + offset / 1e6, 0, 1)), 6)
    answer = answer_of([1 - probability, probability], replace(RULE, low=low, threshold=threshold, high=high))
    card, row = card_of(answer), row_of(answer)
    shown = re.search(r"is (over |under )?([\d.]+)%", text_of(card))
    number = float(shown[2]) + {"over ": 1e-9, "under ": -1e-9, None: 0}[shown[1]]
    below, above = map(float, re.search(r"below ([\d.]+)%, and BRAF mutant above ([\d.]+)%", text_of(card)).groups())
    assert row["call"] == ("wildtype" if number < below else "mutant" if number > above else "indeterminate")
    (scale,) = card.scales
    assert (scale.value, scale.threshold) == (row["probability"], row["threshold"])
    assert scale.band == (row["indeterminate_from"], row["indeterminate_to"])


@pytest.mark.parametrize(
    ("rule", "checked", "word"),
    [
        (RULE, Checked.ALIKE, "holds"),
        (RULE, Checked.NOT_YET, "unchecked"),
        (RULE, Checked.DIFFERS, "withdrawn"),
        (replace(RULE, fitted_on=FittedOn.HELD_OUT), Checked.ALIKE, "approximate"),
        (Calibration(fitted_on=FittedOn.HELD_OUT), Checked.ALIKE, "none"),
        (RULE.with_threshold(0.4), Checked.ALIKE, "none"),
    ],
)
def test_a_card_gives_an_error_rate_only_with_a_promise(rule, checked, word):
    answer = answer_of([0.1, 0.9], rule, checked=checked)
    card, row = card_of(answer), row_of(answer)
    is_promised = word in ("holds", "approximate", "unchecked")
    assert row["promise"] == patient_row([answer])["promise"] == word
    assert ("10%" in text_of(card), "10%" in row["guarantee"], card.kind == "firm") == (is_promised,) * 3
    assert ("known only for the lab" in text_of(card)) == (word == "unchecked")
    assert ("melapath calibrate" in card.next_step) == (word == "withdrawn")


def test_of_three_classes_a_close_card_names_the_one_that_cannot_be_ruled_out():
    rule = ClassCalibration(
        intercepts=[0] * 3, thresholds=[0.5, 0.3, 0.2], limits=[0.3, 0.2, 0.1], fitted_on="held out"
    )
    task = task_named("driver", ["A", "B", "C"])
    assert "C cannot be ruled out, which takes under 10%" in text_of(card_of(answer_of([0.8, 0.05, 0.15], rule, task)))
    assert "ruled out" not in text_of(card_of(answer_of([0.9, 0.05, 0.05], rule, task)))


def test_a_scrap_does_not_outvote_the_resection():
    row = patient_row([answer_of([0.99, 0.01], tiles=1), answer_of([0.2, 0.8], tiles=999)])
    assert (row["call"], row["probability"]) == ("mutant", 0.79921)


@pytest.mark.parametrize(
    "error",
    [
        SlideError("no such file", "check the path", "/srv/Dr Smith/a.svs"),
        SlideError("no such file", "check the path", "Smith/a.svs"),
        SlideError("cannot be read ([Errno 13] Permission denied: '/srv/Dr Smith/a.svs')"),
        NoCall("/srv/Dr Smith/a.svs is blank", "look in /srv/Smith/b"),
    ],
)
def test_a_card_names_no_folder(error):
    text = text_of(card_of(answer_of([0.5, 0.5]).declined(error)))
    assert "a.svs" in text and "Smith" not in text and "srv" not in text


def test_a_slash_that_is_no_path_stays():
    text = "0.5 µm/px, and/or models:/braf@champion; 3 / 4"
    assert without_folders(text) == text
    assert without_folders("[/srv/a b/x.svs]: 3/4 is bad") == "[x.svs]: 3/4 is bad"
