import random
from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.splits import SHARES, draw_folds, with_splits


def cohort(labels):
    return [
        SlideEntry(slide=Path(f"{n}-{k}"), slide_id=f"{n}-{k}", patient=f"p{n}", labels=own)
        for n, own in enumerate(labels)
        for k in range(1 + n % 3)
    ]


def splits_of(cases, seed=0, fixed=None):
    pairs = {(case.patient, case.split) for case in with_splits(cases, seed, fixed)}
    assert len(pairs) == len({case.patient for case in cases}), "a patient is in two splits"
    return dict(pairs)


@given(mutants=st.integers(3, 60), wild=st.integers(3, 60), seed=st.integers(0, 99))
def test_every_split_gets_its_share_of_each_class_in_any_row_order(mutants, wild, seed):
    cases = cohort([{"braf": "mutant"}] * mutants + [{"braf": "wildtype"}] * wild)
    splits = splits_of(cases, seed)
    assert splits == splits_of(random.Random(seed).sample(cases, len(cases)), seed)
    for patients in (range(mutants), range(mutants, mutants + wild)):
        counts = Counter(splits[f"p{n}"] for n in patients)
        assert all(
            counts[name] >= 1 and abs(counts[name] - share * len(patients)) < 1.6 for name, share in SHARES.items()
        )


def test_both_biomarkers_are_stratified_and_the_seed_matters():
    labels = [{"braf": ("mutant", "wildtype")[n % 2], "bap1": ("lost", "retained")[n % 5 > 0]} for n in range(200)]
    splits = splits_of(cohort(labels))
    tested = [labels[int(patient[1:])] for patient, split in splits.items() if split == "test"]
    assert len(tested) == 30
    assert abs(sum(own["braf"] == "mutant" for own in tested) - 15) <= 1
    assert abs(sum(own["bap1"] == "lost" for own in tested) - 6) <= 1
    assert splits != splits_of(cohort(labels), seed=1)


def test_patients_of_an_earlier_bundle_keep_their_split():
    fixed = {f"p{n}": "train" for n in range(10)} | {"p10": "test", "stranger": "val"}
    splits = splits_of(cohort([{"braf": "mutant"}] * 20), fixed=fixed)
    assert all(splits[f"p{n}"] == fixed[f"p{n}"] for n in range(11))
    assert Counter(splits.values()) == {"train": 14, "val": 3, "test": 3}


@given(lost=st.integers(5, 40), retained=st.integers(5, 40), folds=st.integers(2, 5))
def test_folds_are_even_in_each_class(lost, retained, folds):
    labels = {f"p{n}": "lost" if n < lost else "retained" for n in range(lost + retained)}
    drawn = draw_folds(labels, folds, 0)
    for names in (["lost"], ["retained"], ["lost", "retained"]):
        sizes = Counter(fold for patient, fold in drawn.items() if labels[patient] in names)
        assert len(sizes) == folds and max(sizes.values()) - min(sizes.values()) <= 1
