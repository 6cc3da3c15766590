"""`eval/`: the stored bundle, run on held-out slides exactly as `melapath predict` would run it."""

from dataclasses import replace
from pathlib import Path

from monai_apps.cohort.manifest import Case
from monai_apps.cohort.seen import FITTED_SPLITS
from monai_apps.files import write_csv
from monai_apps.inference import ranks
from monai_apps.inference.batch import Batch
from monai_apps.inference.model import SlideModel, load_model
from monai_apps.inference.stored import Trained
from monai_apps.reports.evaluation import Evaluation, write_evaluation
from monai_apps.reports.prediction import Row
from monai_apps.reports.results import write_tables
from monai_apps.stats.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.stats.scores import read_scores
from monai_apps.training.guards import as_in_a_hospital, validation_sets
from monai_apps.training.tiles import CohortTiles

BY_OUTLINES = "outlines"


def load_stored(root: Path, tiles: CohortTiles, trained: Trained) -> SlideModel:
    model = load_model(root, tiles.device, trained=trained)
    if tiles.features:  # The same weights, so the device need not hold them twice.
        model.encoder, model.features = tiles.features.encoder, tiles.features
    return model


def evaluate_held_out(root: Path, model: SlideModel, tiles: CohortTiles) -> Evaluation | None:
    """Returns the figures to the rank that writes."""
    out = root / "eval"
    tested = [case for case in tiles.used_cases if case.split not in FITTED_SPLITS]
    everyone: list[Case] = []
    rows: list[Row] = []
    for cases, member in validation_sets(model, tiles):
        rows += Batch([member], out).rows([as_in_a_hospital(case, model) for case in cases])
        everyone += cases
    rows += Batch([model], out).rows([as_in_a_hospital(case, model) for case in tested])
    everyone += tested
    outlined = [case for case in tested if case.annotation and model.tumornet]
    outlined_rows = Batch([model], out / BY_OUTLINES).rows(outlined)
    if not ranks.is_writer():
        return None
    write_tables(out, with_splits(rows, everyone))
    scores = read_scores(out / "predictions.csv", everyone)
    write_csv(out / PAIRED_SCORES, nameless_scores(scores[0]))
    if outlined:
        write_tables(out / BY_OUTLINES, with_splits(outlined_rows, outlined))
        scores.append(replace(read_scores(out / BY_OUTLINES / "predictions.csv", outlined)[0], variant=BY_OUTLINES))
    return write_evaluation(out, scores, tiles.sited_cases)


def with_splits(rows: list[Row], cases: list[Case]) -> list[Row]:
    return [row | {"split": case.split} for row, case in zip(rows, cases, strict=True)]
