"""Predictions joined with the truth, at the level of tiles, slides and patients."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.base.errors import NoCall, SlideError
from monai_apps.base.progress import say
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.seen import CROSSVAL, SEEN_SPLITS
from monai_apps.results.tile_scores import TileScores, as_columns, as_matrix
from monai_apps.stats.class_calibration import Rule, plain_rule, rule_of
from monai_apps.tasks.task import TUMORNET_COVER, Task
from monai_apps.tiling.grid import boxes_of, cover_of_boxes

LEVELS = ("tile", "slide", "patient")


def no_tiles(task: Task) -> pd.DataFrame:
    numbers = dict.fromkeys(["label", "cover", *task.columns()], float)
    return pd.DataFrame(columns=["slide_id", *numbers]).astype(numbers | {"slide_id": str})


@dataclass(frozen=True, kw_only=True)
class Scores:
    """What one variant of one model made of a cohort. Its probabilities stand in the target's `columns`."""

    task: Task
    variant: str
    slides: pd.DataFrame
    """slide_id, patient, split, site, status (or `missing`) and label; from predictions, score and seen."""
    tiles: pd.DataFrame
    """slide_id, label and cover, of the slides that are `ok`."""
    rule: Rule
    note: str
    rules: Mapping[str, Rule] = field(default_factory=dict)
    """By patient, where they are not all `rule`: each fold of a cross-validation has its own."""

    @property
    def model(self) -> str:
        return self.task.name

    def calls(self, level: str, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Each row's leading class, and whether it is too close to call."""
        probabilities = as_matrix(self.task, rows)
        # A biomarker's rule is for calibrated probabilities, and its tiles have none.
        is_ruled = level != "tile" or self.task.outlined
        rule = self.rule if is_ruled else plain_rule(len(self.task.classes))
        lead, close = rule.lead(probabilities), rule.is_close(probabilities)
        for patient, own in rows.groupby("patient").indices.items() if is_ruled and self.rules else ():
            rule = self.rules.get(str(patient), self.rule)
            lead[own], close[own] = rule.lead(probabilities[own]), rule.is_close(probabilities[own])
        return lead, close

    def of_split(self, split: str) -> pd.DataFrame:
        return self.slides[self.slides.split == split]

    def uncalibrated(self) -> "Scores":
        """Of two classes: the mean over the tiles, called at 0.5, as the papers call."""
        return replace(self, slides=self.slides.assign(probability=self.slides.score), rule=plain_rule(2), rules={})

    def rows(self, level: str, slides: pd.DataFrame) -> pd.DataFrame:
        """patient, label and probabilities of each unit among `slides`."""
        answered, columns = slides[slides.status == "ok"], self.task.columns()
        tiles = self.tiles.merge(answered[["slide_id", "patient"]])
        if level == "tile":
            return tiles
        if self.task.outlined:
            # As in the paper, a slide stands twice: with the mean of its tumour tiles, and with that of the rest.
            answered = tiles.groupby(["slide_id", "patient", "label"], as_index=False)[columns].mean()
        if level == "slide":
            return answered
        return answered.groupby(["patient", "label"], as_index=False)[columns].mean()

    def against_rest(self, rows: pd.DataFrame) -> dict[int, pd.DataFrame]:
        """For the finding, or for each of more classes: the rows with a `label` of 1 for it, and its `probability`."""
        return {
            number: rows.assign(label=(rows.label == number).astype(int), probability=rows[column])
            for number, column in enumerate(self.task.columns(), self.task.is_binary)
        }


def cohort_scores(
    task: Task, entries: Sequence[SlideEntry], rows: Mapping[str, Mapping[str, Any]], tiles: Mapping[str, TileScores]
) -> list[Scores]:
    """The model's own scores, and then each variant's. `rows` and `tiles` are by `slide_id`."""
    records, tables, means = [], defaultdict(list), defaultdict(list)
    for entry in entries:
        row = rows.get(entry.slide_id, {"status": "missing"})
        status, label = row["status"], np.nan if task.outlined else entry.label(task)
        if status == "ok" and (scored := tiles.get(entry.slide_id)) is not None:
            try:
                truth = tile_truth(scored, entry, task)
            except (SlideError, NoCall) as error:
                say(f"{entry.slide_id}: {error}")
                status = error.status
            else:
                for variant, own in {"": scored, **scored.variants}.items():
                    tables[variant].append(pd.DataFrame(truth | as_columns(task, own.probabilities)))
                    means[variant].append({"slide_id": entry.slide_id} | as_columns(task, own.mean()))
        records.append(
            {
                "slide_id": entry.slide_id,
                "patient": entry.patient or row.get("patient") or entry.patient_or_slide,
                "split": CROSSVAL if row.get("split") == CROSSVAL else entry.split or row.get("split", ""),
                "site": entry.site,
                "status": status,
                "label": label,
                "seen": row.get("seen") in SEEN_SPLITS,
                **{name: np.nan if row.get(name) is None else row[name] for name in ("score", *task.columns())},
            }
        )
    slides = pd.DataFrame(records)
    if len(tables[""]) < (slides.status == "ok").sum():
        tables = defaultdict(list)  # Tile figures from only some of the slides would pass for those of all.
    first = min(rows.values(), key=lambda row: row["status"] != "ok")
    note = next((row["note"] for row in rows.values() if row.get("note")), "")

    def scores(variant: str, slides: pd.DataFrame, rule: Rule) -> Scores:
        own = pd.concat([no_tiles(task), *tables[variant]], ignore_index=True)
        own = own.astype({"slide_id": slides.slide_id.dtype})
        return Scores(task=task, variant=variant, slides=slides, tiles=own, rule=rule, note=note)

    rule, answered = rule_of(task, first), slides[slides.status == "ok"]
    rules = {
        patient: rule_of(task, rows[name]) for name, patient in zip(answered.slide_id, answered.patient, strict=True)
    }
    variants = [
        replace(scores("", slides, rule), rules={patient: own for patient, own in rules.items() if own != rule})
    ]
    for variant in sorted(tables.keys() - {""}):
        table = slides.drop(columns=task.columns()).merge(pd.DataFrame(means[variant]), "left", "slide_id")
        table["score"] = table[task.columns()[-1]]
        # A fold scores only its own validation slides; the other folds' are not gaps.
        covered = table[table.score.notna() | (table.status != "ok")]
        variants.append(scores(variant, covered, plain_rule(len(task.classes))))
    return variants


def tile_truth(scored: TileScores, entry: SlideEntry, task: Task) -> dict[str, Any]:
    if not task.outlined:
        return {"slide_id": entry.slide_id, "label": float(entry.label(task)), "cover": np.nan}
    cover = cover_of_boxes(entry.survey().tumor, boxes_of(scored.places))
    return {"slide_id": entry.slide_id, "label": (cover >= TUMORNET_COVER).astype(float), "cover": cover}
