"""`eval/`: the stored bundle, run on held-out slides exactly as `melapath predict` would run it."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from monai_apps.cohort.manifest import Case
from monai_apps.files import write_csv
from monai_apps.inference import ranks
from monai_apps.inference.batch import Row, predict_rows
from monai_apps.inference.model import load_model
from monai_apps.reports.evaluation import write_evaluation
from monai_apps.reports.results import write_tables
from monai_apps.stats.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.stats.scores import read_scores
from monai_apps.training.leaks import FITTED_SPLITS
from monai_apps.training.tiles import CohortTiles

BY_OUTLINES = "outlines"


def evaluate_held_out(root: Path, tiles: CohortTiles) -> pd.DataFrame | None:
    """Returns the metrics to the rank that writes."""
    cohort, out = tiles.cohort, root / "eval"
    model = load_model(root, tiles.device)
    cases = [case for case in cohort.cases if case.slide_id not in tiles.passed_over]
    rows: list[Row] = []
    validated: list[Case] = []
    folds: list[int | None] = [*cohort.folds] or [None]
    for fold in folds:
        own = [replace(case, split="val") for case in cases if cohort.role(case, fold) == "val"]
        rows += predict_rows(own, [model if fold is None else model.only(fold)], out)
        validated += own
    tested = [case for case in cases if case.split not in FITTED_SPLITS]
    # A hospital has no outlines, so the headline is what TumorNet's tiles give.
    rows += predict_rows([replace(case, annotation=None) if model.tumornet else case for case in tested], [model], out)
    outlined = [case for case in tested if case.annotation and model.tumornet]
    outlined_rows = predict_rows(outlined, [model], out / BY_OUTLINES)
    if not ranks.is_writer():
        return None
    everyone = validated + tested
    write_tables(out, with_splits(rows, everyone))
    scores = read_scores(out / "predictions.csv", everyone)
    write_csv(out / PAIRED_SCORES, nameless_scores(scores[0]))
    if outlined:
        write_tables(out / BY_OUTLINES, with_splits(outlined_rows, outlined))
        scores.append(replace(read_scores(out / BY_OUTLINES / "predictions.csv", outlined)[0], variant=BY_OUTLINES))
    return write_evaluation(out, scores)


def with_splits(rows: list[Row], cases: list[Case]) -> list[Row]:
    return [row | {"split": case.split} for row, case in zip(rows, cases, strict=True)]
