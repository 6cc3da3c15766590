"""The tables that a reviewer asks for, by patient, for each model and split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.base.errors import UserError
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.outcomes import read_groups, read_outcomes
from monai_apps.evaluation.metrics import COLUMNS, measure
from monai_apps.evaluation.scores import Scores
from monai_apps.stats import survival
from monai_apps.stats.call_figures import decision_curve, threshold_table
from monai_apps.tasks.task import INDETERMINATE

BY_CALL, BY_FIRM_CALL, BY_LABEL = "call", "firm_call", "label"
NOT_STATED = "not stated"


@dataclass(frozen=True)
class Questions:
    """What is asked beyond the metrics. It is read before any work, so that a mistake costs none."""

    outcomes: pd.DataFrame | None = None
    groups: Sequence[pd.Series] = ()
    time: str = ""
    event: str = ""

    @classmethod
    def read(
        cls, entries: Sequence[SlideEntry], time: str | None, event: str | None, by: Sequence[str], makes_calls: bool
    ) -> "Questions":
        if (time or event or by) and not makes_calls:
            raise UserError("--time, --event and --by are for a biomarker's calls, and TumorNet makes none")
        groups = [read_groups(entries, name) for name in dict.fromkeys(by)]
        return cls(read_outcomes(entries, time, event), groups, time or "", event or "")


@dataclass(frozen=True)
class Patients:
    """One model's answered patients in one split. `rows` has patient, label, the probabilities, lead and close."""

    scores: Scores
    split: str
    rows: pd.DataFrame

    @classmethod
    def of(cls, all_scores: Sequence[Scores]) -> Iterator["Patients"]:
        for scores in (one for one in all_scores if not one.variant and not one.task.outlined):
            for split, slides in scores.slides.groupby("split"):
                if len(rows := scores.rows("patient", slides)):
                    lead, close = scores.calls("patient", rows)
                    yield cls(scores, str(split), rows.assign(lead=lead, close=close))

    @property
    def where(self) -> dict[str, str]:
        return {"model": self.scores.model, "split": self.split}

    @property
    def classes(self) -> np.ndarray:
        return np.array(self.scores.task.classes, object)

    def against_rest(self) -> dict[str, pd.DataFrame]:
        return {self.classes[number]: own for number, own in self.scores.against_rest(self.rows).items()}

    def confusion(self) -> pd.DataFrame:
        """`patients` counts by the leading class, and `indeterminate` those of them that were too close to call."""
        records = []
        for (label, name), (lead, call) in ((a, b) for a in enumerate(self.classes) for b in enumerate(self.classes)):
            own = self.rows[(self.rows.label == label) & (self.rows.lead == lead)]
            records.append({"label": name, "call": call, "patients": len(own), INDETERMINATE: int(own.close.sum())})
        return pd.DataFrame(records)

    def thresholds(self) -> pd.DataFrame:
        return by_class({name: threshold_table(own) for name, own in self.against_rest().items()})

    def decisions(self) -> pd.DataFrame:
        return by_class({name: decision_curve(own) for name, own in self.against_rest().items()})

    def subgroups(self, groups: Sequence[pd.Series]) -> pd.DataFrame:
        slides, records = self.scores.of_split(self.split), []
        for values in groups:
            for value, own in slides.groupby(slides.patient.map(values).fillna(NOT_STATED)):
                for name, figures in measure(self.scores, "patient", own).items():
                    records.append({"column": values.name, "value": value, "class": name} | figures)
        kept = [name for name in COLUMNS[COLUMNS.index("class") :] if not name.startswith(("calibration", "dice"))]
        return pd.DataFrame(records, columns=["column", "value", *kept])

    def groupings(self, outcomes: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """The patients with an outcome, each with their `group`. Close cases count, or the model would select."""
        rows = self.rows.join(outcomes, "patient", "inner")
        groupings = {BY_CALL: rows.assign(group=rows.lead)}
        if rows.close.any():
            groupings[BY_FIRM_CALL] = groupings[BY_CALL][~rows.close]
        return groupings | {BY_LABEL: rows.assign(group=rows.label.astype(int))}

    def survival(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """With more than two classes: all groups together, and then each class against the rest."""
        records: list[dict[str, Any]] = []
        for grouping, rows in self.groupings(outcomes).items():
            about = {"groups": grouping, "no_outcome": int((~self.rows.patient.isin(outcomes.index)).sum())}
            if not self.scores.task.is_binary:
                counts = {"patients": len(rows), "events": rows.event.sum(), "note": ""}
                records.append(
                    about | counts | {"class": "", "logrank_p": survival.logrank_p(rows, rows.group.to_numpy())}
                )
            for number, own in self.scores.against_rest(rows).items():
                flagged = rows.group.to_numpy() == number
                risk = flagged.astype(float) if grouping == BY_LABEL else own.probability.to_numpy()
                records.append(about | {"class": self.classes[number]} | survival.compare_survival(rows, flagged, risk))
        return pd.DataFrame(records, columns=["groups", "class", "no_outcome", *survival.COLUMNS])


def by_class(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["class"]).reset_index(level=0)


def review_tables(everyone: Sequence[Patients], questions: Questions) -> dict[str, pd.DataFrame]:
    """By the name of each one's file."""
    makers: dict[str, Any] = {"confusion": Patients.confusion, "thresholds": Patients.thresholds}
    makers["decision_curve"] = Patients.decisions
    if questions.groups:
        makers["subgroups"] = lambda own: own.subgroups(questions.groups)
    if questions.outcomes is not None:
        makers["survival"] = lambda own: own.survival(questions.outcomes)

    def placed(own: Patients, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(**own.where)[[*own.where, *table]]

    return {
        name: pd.concat([placed(own, make(own)) for own in everyone], ignore_index=True)
        for name, make in (makers.items() if everyone else ())
    }
