"""`melapath nuclei`: measure every slide, add it to the output folder's tables, and analyse a labelled cohort.

The folder may hold the results of earlier runs. slides.csv has a row for each slide, and features.csv has the rows of
each patient, which pool all the slides of that patient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from monai_apps.base.errors import Status, UserError, some
from monai_apps.base.progress import say, track
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.cohort.seen import refuse_copies, refuse_shared
from monai_apps.nuclei.cellprofiler import KINDS
from monai_apps.nuclei.cohort_analysis import ANALYSIS_FILES, analyse_cohort
from monai_apps.nuclei.cohort_statistics import FEATURE_COLUMNS, patient_features
from monai_apps.nuclei.model_evaluation import CohortSlide
from monai_apps.nuclei.segmenter import PAPER, Segmenter
from monai_apps.nuclei.slide_result import RECEIPT_FILE, SLIDE_FILES, SlideMeasurer, SlideResult, read_stored_result
from monai_apps.output.ownership import claim, discard_matching, in_folders
from monai_apps.results.slide_table import SlideTable
from monai_apps.tracking.client import connect

if TYPE_CHECKING:
    from monai_apps.pipeline.tumor_finder import TumorFinder

SLIDES_FILE = "slides.csv"
FEATURES_FILE = "features.csv"
METHOD_COLUMNS = ["otsu_factor", "segmenter"]
SLIDE_COLUMNS = [
    "slide_id",
    "patient",
    "status",
    "reason",
    "tumor_from",
    "tiles",
    "tumor_tiles",
    *KINDS,
    "lymphocyte_like",
    *METHOD_COLUMNS,
]


class MeasuredSlide(NamedTuple):
    """A slide, and what this run or an earlier one made of it."""

    entry: SlideEntry
    result: SlideResult


@dataclass
class NucleiCommand:
    """One run of the command."""

    out: Path
    tumornet: "TumorFinder | None"
    segmenter: Segmenter | None
    """With None, each slide's nuclei are read from the file in the manifest's `nuclei` column."""

    @cached_property
    def measurer(self) -> SlideMeasurer:
        return SlideMeasurer(self.tumornet, self.segmenter)

    def run(self, entries: Sequence[SlideEntry], external: Sequence[SlideEntry]) -> int:
        """Process a cohort and an external one, which may be empty, and return the exit status."""
        self.check_inputs(entries, external)
        internal = self.without_archived(entries)
        if not internal:
            return 1
        external = [replace(entry, split="external") for entry in external]
        cohort = [*internal, *external]
        folders = [entry.slide_id for entry in internal] + [f"external/{entry.slide_id}" for entry in external]
        outputs = [SLIDES_FILE, FEATURES_FILE, *ANALYSIS_FILES, *in_folders(folders, [RECEIPT_FILE, *SLIDE_FILES])]

        with claim(self.out, outputs, inputs_of(cohort)):
            discard_matching(self.out, ANALYSIS_FILES)
            slide_table = self.open_table(SLIDES_FILE, SLIDE_COLUMNS)
            feature_table = self.open_table(FEATURES_FILE, [*FEATURE_COLUMNS, *METHOD_COLUMNS])
            earlier = self.withdraw_outdated(cohort, slide_table, feature_table)

            measured = []
            for entry, folder in track(zip(cohort, folders, strict=True), len(cohort), "Nuclei"):
                measured.append(MeasuredSlide(entry, self.measurer.result_for(entry, self.out / folder)))

            slide_rows = pd.DataFrame([slide.result for slide in measured], columns=SLIDE_COLUMNS)
            slide_rows = slide_rows.assign(**self.measurer.method).convert_dtypes()
            slide_table.write(slide_rows)
            features = patient_features([(entry, result.get("sums", {})) for entry, result in (*measured, *earlier)])
            feature_table.write(features.assign(**self.measurer.method))
            self.say_summary(slide_rows)
            self.analyse(measured, features)

        any_failed = any(slide.result["status"] == Status.FAILED for slide in measured)
        return 1 if any_failed or len(internal) < len(entries) else 0

    def check_inputs(self, entries: Sequence[SlideEntry], external: Sequence[SlideEntry]) -> None:
        """Refuse now whatever would otherwise fail after hours of measuring."""
        if self.segmenter is None:
            without_file = [entry.slide_id for entry in (*entries, *external) if not entry.nuclei]
            if without_file:
                raise UserError(
                    f"no nuclei file for {some(without_file)}, and two segmenters' nuclei cannot be compared",
                    "give every slide one, or choose a --segmenter for all",
                )
        if self.tumornet and not self.tumornet.task.finds_tumor:
            raise UserError(f"a {self.tumornet.name} bundle", "give --model a trained TumorNet", self.tumornet.root)
        if external:
            refuse_shared(entries, external)
        if any(entry.labels for entry in entries):
            refuse_copies(entries)
            connect()  # The models will be logged in MLflow.

    def without_archived(self, entries: Sequence[SlideEntry]) -> list[SlideEntry]:
        """Leave out each slide whose file is gone and that another segmenter measured, so that its result stays."""
        if not self.out.is_dir():
            return list(entries)
        to_measure = [
            entry
            for entry in entries
            if not self.measurer.has_same_method(read_stored_result(self.out / entry.slide_id))
        ]
        available = SlideTable(self.out / SLIDES_FILE, SLIDE_COLUMNS).without_archived(to_measure)
        archived = {entry.slide_id for entry in to_measure} - {entry.slide_id for entry in available}
        return [entry for entry in entries if entry.slide_id not in archived]

    def open_table(self, name: str, columns: list[str]) -> SlideTable:
        """Return one of the folder's tables. Rows that name no segmenter are the paper's."""
        table = SlideTable(self.out / name, columns)
        table.rows["segmenter"] = table.rows.segmenter.astype(object).fillna(PAPER)
        return table

    def withdraw_outdated(
        self, cohort: Sequence[SlideEntry], slide_table: SlideTable, feature_table: SlideTable
    ) -> list[MeasuredSlide]:
        """Remove the rows that this run will change, and return the earlier slides that it must pool with its own.

        Those are its patients' other slides, if their nuclei were found in the same way.
        """
        listed = [
            SlideEntry(slide=Path(), slide_id=row.slide_id, patient=row.patient)
            for row in slide_table.rows.itertuples()
        ]
        slide_ids = {entry.slide_id for entry in cohort}
        # A slide may have been listed under another patient, whose rows then change too.
        patients = {entry.patient_or_slide for entry in (*cohort, *listed) if entry.slide_id in slide_ids}
        slide_table.withdraw(slide_table.rows.slide_id.isin(slide_ids))
        feature_table.withdraw(feature_table.rows.patient.isin(patients))

        earlier = []
        for entry in listed:
            if entry.patient in patients and entry.slide_id not in slide_ids:
                result = read_stored_result(self.out / entry.slide_id)
                if self.measurer.has_same_method(result):
                    earlier.append(MeasuredSlide(entry, result))
        return earlier

    def say_summary(self, slide_rows: pd.DataFrame) -> None:
        statuses = ", ".join(f"{count} {status}" for status, count in slide_rows.status.value_counts().items())
        segmenter = self.measurer.method["segmenter"]
        say(f"{statuses}; {slide_rows.nuclei.sum()} nuclei ({segmenter}): {self.out / FEATURES_FILE}")

    def analyse(self, measured: Sequence[MeasuredSlide], features: pd.DataFrame) -> None:
        """Write the tests and the models, if the slides have labels."""
        slides = []
        for number, (entry, result) in enumerate(measured):
            # An external slide may have the id of an internal one, so the slides are told apart by number.
            numbered = replace(entry, slide_id=str(number), patient=entry.patient_or_slide)
            slides.append(CohortSlide(numbered, result["status"]))
        is_synthetic = any(slide.result.get("synthetic") for slide in measured)
        note = "synthetic slides" if is_synthetic else ""
        analyse_cohort(self.out, slides, features, method=self.measurer.method, note=note)
