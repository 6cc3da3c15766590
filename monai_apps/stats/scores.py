"""Predictions joined with the truth, at the level of tiles, slides and patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.cohort.labels import BIOMARKERS, CALL_THRESHOLD, CLASSES, TUMORNET_COVER
from monai_apps.cohort.manifest import Case
from monai_apps.cohort.seen import SEEN_SPLITS
from monai_apps.cohort.tables import parse_number, read_table
from monai_apps.errors import NoCall, SlideError, UserError, listed, some
from monai_apps.progress import say
from monai_apps.slides.grid import boxes_of, cover_of_boxes

LEVELS = ("tile", "slide", "patient")
STATUSES = ("ok", "no_call", "failed")
VARIANT_PREFIX = "probability_"
BAND_COLUMNS = ("indeterminate_from", "indeterminate_to")
KNOWN_COLUMNS = ("slide_id", "probability", "model", "status", "threshold", "patient", "split")
TILE_COLUMNS = ["slide_id", "label", "cover", "probability"]
NO_TILES = pd.DataFrame(columns=TILE_COLUMNS).astype(dict.fromkeys(TILE_COLUMNS[1:], float) | {"slide_id": str})


@dataclass(frozen=True, kw_only=True)
class Scores:
    """What one variant of one model made of a cohort."""

    model: str
    variant: str
    slides: pd.DataFrame
    """slide_id, patient, split, site, status (or `missing`), label, probability; from a table, score and seen."""
    tiles: pd.DataFrame
    """slide_id, label, cover, probability, of the slides that are `ok`."""
    threshold: float
    note: str
    band: tuple[float, float] | None = None
    """The probabilities that are called indeterminate."""

    def threshold_at(self, level: str) -> float:
        """A biomarker's threshold is for calibrated probabilities, and its tiles have none."""
        return CALL_THRESHOLD if level == "tile" and self.model != "tumornet" else self.threshold

    def uncalibrated(self) -> "Scores":
        """The mean over the tiles, called at 0.5: as the papers call, and as every fold and stage is called."""
        return replace(
            self, slides=self.slides.assign(probability=self.slides.score), threshold=CALL_THRESHOLD, band=None
        )

    def rows(self, level: str, slides: pd.DataFrame) -> pd.DataFrame:
        """patient, label and probability of each unit among `slides`."""
        answered = slides[slides.status == "ok"]
        tiles = self.tiles.merge(answered[["slide_id", "patient"]])
        if level == "tile":
            return tiles
        if self.model == "tumornet":
            # As in the paper, a slide stands twice: with the mean of its tumour tiles, and with that of the rest.
            answered = tiles.groupby(["slide_id", "patient", "label"], as_index=False).probability.mean()
        if level == "slide":
            return answered
        return answered.groupby(["patient", "label"], as_index=False).probability.mean()


def read_scores(path: Path, cases: Sequence[Case]) -> list[Scores]:
    """Read a predictions table, and the tile tables beside it if there are any."""
    table = read_predictions(path, cases)
    by_id = {case.slide_id: case for case in cases}
    if strangers := sorted(set(table.slide_id) - set(by_id)):
        # A results folder may hold several cohorts. In another tool's table, these are more likely misspelt.
        if "model_version" not in table or (table := table[table.slide_id.isin(by_id)]).empty:
            raise UserError(
                f"{path}: {some(strangers)} not in the manifest; give the manifest that these slides are in"
            )
        say(f"{path}: {len(strangers)} slides are not in the manifest and are left out: {some(strangers)}")
    scores = []
    for model, rows in table.groupby("model"):
        if len(versions := set(rows[rows.status == "ok"].get("model_version", [])) - {""}) > 1:
            raise UserError(f"{path}: {len(versions)} different {model} bundles scored these slides; predict with one")
        labelled = [case for case in cases if (case.annotation if model == "tumornet" else model in case.labels)]
        if unlabelled := set(rows.slide_id) - {case.slide_id for case in labelled}:
            say(f"{model}: {len(unlabelled)} of {len(rows)} slides have no label in the manifest and are left out")
        if len(unlabelled) < len(rows):
            scores += variants_of(str(model), rows.set_index("slide_id"), labelled, path.parent)
    if not scores:
        raise UserError(
            f"{path}: the manifest labels none of these slides; fill in its bap1, braf or annotation column"
        )
    return scores


def read_predictions(path: Path, cases: Sequence[Case]) -> pd.DataFrame:
    table = read_table(path, ["slide_id", "probability"], known=KNOWN_COLUMNS)
    if "model" not in table:
        labelled = [name for name in BIOMARKERS if any(name in case.labels for case in cases)]
        if len(labelled) != 1:
            raise UserError(f"{path}: no model column; add one that says bap1 or braf")
        table["model"] = labelled[0]
    table["model"] = table.model.str.casefold()
    empty = table.probability.str.casefold().isin(["", "na", "nan", "n/a"])
    if "status" not in table:
        table["status"] = np.where(empty, "no_call", "ok")
    table["status"] = table.status.str.casefold()
    table["probability"] = [as_probability(cell) for cell in table.probability]
    numbers = table.filter(["threshold", *BAND_COLUMNS])
    checks = {
        f"{', '.join(numbers)} must be from 0 to 1": ((numbers != "") & numbers.map(as_probability).isna()).any(axis=1),
        f"the model must be one of {', '.join(CLASSES)}": ~table.model.isin(CLASSES),
        f"the status must be one of {', '.join(STATUSES)}": ~table.status.isin(STATUSES),
        "this slide and model stand twice; keep one row": table.duplicated(["slide_id", "model"]),
        "the probability must be a number from 0 to 1": (table.status == "ok")
        & (table.model != "tumornet")
        & table.probability.isna(),
    }
    if problems := sorted((row, rule) for rule, broken in checks.items() for row in table.index[broken]):
        raise UserError(f"{path}: {listed([f'row {row}: {rule}' for row, rule in problems])}")
    return table


def as_probability(cell: str) -> float:
    try:
        value = parse_number(cell)
    except ValueError:
        return np.nan
    return value if 0 <= value <= 1 else np.nan


def variants_of(model: str, rows: pd.DataFrame, cases: Sequence[Case], folder: Path) -> list[Scores]:
    predicted = rows.to_dict("index")
    records, tile_tables = [], [NO_TILES]
    for case in cases:
        row = predicted.get(case.slide_id, {"status": "missing", "probability": np.nan})
        status = row["status"]
        label = CLASSES[model].index(case.labels[model]) if model in case.labels else np.nan
        tiles_file = folder / case.slide_id / f"{model}_tiles.csv"
        if status == "ok" and (model == "tumornet" or tiles_file.is_file()):
            try:
                tile_tables.append(labelled_tiles(tiles_file, case, label))
            except (SlideError, NoCall) as error:
                say(f"{case.slide_id}: {error}")
                status = error.status
        records.append(
            {
                "slide_id": case.slide_id,
                "patient": case.patient or row.get("patient") or case.patient_or_slide,
                "split": case.split or row.get("split", ""),
                "site": case.site,
                "status": status,
                "label": label,
                "probability": row["probability"],
                "score": as_probability(row.get("score", "")),
                "seen": row.get("seen") in SEEN_SPLITS,
            }
        )
    slides, tiles = pd.DataFrame(records), pd.concat(tile_tables, ignore_index=True)
    tiles["slide_id"] = tiles.slide_id.astype(slides.slide_id.dtype)
    if model != "tumornet" and set(tiles.slide_id) != set(slides.slide_id[slides.status == "ok"]):
        # Tile figures from only some of the slides would pass for those of all.
        tiles = tiles.loc[[], TILE_COLUMNS]
    rows = rows.sort_values("status", key=lambda status: status != "ok", kind="stable")
    thresholds = [parse_number(cell) for cell in rows.get("threshold", []) if cell]
    threshold = thresholds[0] if thresholds else CALL_THRESHOLD
    common: dict[str, Any] = {"model": model, "note": next((note for note in rows.get("note", []) if note), "")}
    edges = [next((parse_number(cell) for cell in rows.get(name, []) if cell), None) for name in BAND_COLUMNS]
    band = None if edges[0] is None or edges[1] is None else (edges[0], edges[1])
    variants = [Scores(variant="", slides=slides, tiles=tiles[TILE_COLUMNS], threshold=threshold, band=band, **common)]
    for column in sorted(column for column in tiles if column.startswith(VARIANT_PREFIX)):
        variant = column.removeprefix(VARIANT_PREFIX)
        own = tiles.assign(probability=tiles[column], weight=tiles.get(f"attention_{variant}", 1.0))
        own = own.dropna(subset="probability").assign(weighted=lambda own: own.probability * own.weight)
        sums = own.groupby("slide_id")[["weighted", "weight"]].sum()
        means = slides.slide_id.map(sums.weighted / sums.weight)
        # A fold scores only its own validation slides; the other folds' are not gaps.
        covered = slides.assign(probability=means, score=means)[means.notna() | (slides.status != "ok")]
        variants.append(
            Scores(variant=variant, slides=covered, tiles=own[TILE_COLUMNS], threshold=CALL_THRESHOLD, **common)
        )
    return variants


def labelled_tiles(path: Path, case: Case, label: float) -> pd.DataFrame:
    if not path.is_file():
        raise UserError(f"{path}: no such file; TumorNet is judged on its tiles, so keep them beside the predictions")
    tiles = pd.read_csv(path).assign(slide_id=case.slide_id, label=label, cover=np.nan)
    if np.isnan(label):
        tiles["cover"] = cover_of_boxes(case.survey().tumor, boxes_of(tiles))
        tiles["label"] = (tiles.cover >= TUMORNET_COVER).astype(float)
    return tiles
