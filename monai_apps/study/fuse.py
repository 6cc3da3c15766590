"""`melapath fuse`: clinical data added to a trained bundle, fitted on patients that its network did not train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.cells import column_name
from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError, some
from monai_apps.base.progress import say, track
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import SEGMENTER_FOLDER, SUMMARY, bundle_parts, read_finished
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.cohort.identity import name_key
from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE, Seen, refuse_copies
from monai_apps.cohort.tables import read_table
from monai_apps.evaluation.comparison import RunResults, paired_tests
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.nuclei.measurement import LYMPHOCYTE_SHARE, PAPER_FEATURES
from monai_apps.nuclei.network_segmenter import NucleusFinder
from monai_apps.nuclei.segmenter import PAPER, Segmenter
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import claim, discard
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.cohort.evaluation import Evaluation, write_evaluation
from monai_apps.reports.cohort.model_card import write_summary
from monai_apps.stats.calibration import Calibration
from monai_apps.stats.fusion import IMAGE, NUCLEAR_PREFIX
from monai_apps.study.derived import extended_splits, inherited_settings, refuse_finished, write_derived
from monai_apps.study.fusion_fit import FusedModel, FusionSlide, check_columns, fit_fused_model, score_slide
from monai_apps.tasks.judge import describe_figure
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training.folder import BUNDLE_FILES
from monai_apps.training.held_out import (
    UNFITTED_SPLITS,
    HeldOutSlide,
    Predictions,
    as_scores,
    published_fields,
    without_outlines,
    write_held_out_tables,
)
from monai_apps.training.leaks import read_source_bundle
from monai_apps.training.record import record_bundle

UNFINISHED = ".fusing"
PAIRED_TESTS = "eval/paired_tests.csv"
FUSED = "fused"
"""What the printed lines and the paired tests call the model itself, whose variant has no name."""


def fuse(
    root: Path,
    entries: Sequence[SlideEntry],
    columns: Sequence[str],
    nuclear: Sequence[str],
    segmenter: Segmenter,
    out: Path,
    independent: bool,
) -> int:
    """Write a copy of the bundle `root` into `out`, fused with these columns and nuclear features.

    Return the exit status.
    """
    trained = read_finished(root)
    added = columns_to_add(columns, nuclear, entries, segmenter)
    if not isinstance(trained.calibration, Calibration) or trained.fusion:
        raise UserError("cannot be fused", "give a biomarker of two classes, as its training left it", root)
    if trained.model.casefold() in added:
        raise UserError(f"{trained.model} is what this model predicts", "leave it out of --columns")
    refuse_finished(out, UNFINISHED)
    if nuclear and any(entry.nuclei for entry in entries):
        say(f"The nuclei column is not used: a fused model finds its own nuclei, with {segmenter.name}")
    model = load_model(root)
    held_out = usable_slides(model, entries, independent)
    check_columns([slide.entry for slide in held_out], model.task, added)

    inputs = [*inputs_of(entries), *bundle_parts([root])]
    with claim(out, [*BUNDLE_FILES, UNFINISHED], inputs), Run.start(out.resolve().name) as run:
        slides = []
        for entry, fold in track(held_out, len(held_out), "Scoring"):
            slides.append(score_slide(entry, model.for_fold(fold), added, segmenter))
        return FusedBundle(model, slides, added, segmenter, out).write(run)


def columns_to_add(
    columns: Sequence[str], nuclear: Sequence[str], entries: Sequence[SlideEntry], segmenter: Segmenter
) -> list[str]:
    """Return the fusion's columns besides the image's score. One that does not exist is refused."""
    clinical = [column_name(column) for column in columns]
    filled = [name for name in entries[0].clinical_values if any(entry.clinical_values[name] for entry in entries)]
    require_among(clinical, filled, "clinical column")
    measured = list(PAPER_FEATURES) if segmenter.name == PAPER else [*PAPER_FEATURES, LYMPHOCYTE_SHARE]
    require_among(nuclear, measured, "nuclear feature")
    if not clinical and not nuclear:
        raise UserError("nothing to add to the image score", "give --columns, or --nuclear-features")
    return list(dict.fromkeys([*clinical, *(NUCLEAR_PREFIX + name for name in nuclear)]))


def require_among(names: Sequence[str], choices: Sequence[str], kind: str) -> None:
    for name in names:
        if name not in choices:
            raise UserError(
                f"no {kind} '{name}'", f"choose from {some(choices, 20) or 'none: add one to the manifest'}"
            )


def usable_slides(model: SlideModel, entries: Sequence[SlideEntry], independent: bool) -> list[HeldOutSlide]:
    """Return the labelled slides that the network, or one of its folds, did not train on.

    The bundle's own patients keep their split. A new patient fits the fusion, unless the manifest holds them out.
    """
    source = read_source_bundle(model.root, independent)
    fold_of = validating_folds(model.root) if source.splits else {}
    labelled = [entry for entry in entries if entry.has_label(model.task)]
    usable = []
    for entry in labelled:
        if not entry.patient:
            raise UserError("no patient", "fill in the patient column", entry.where)
        entry = without_outlines(entry, model.finder)
        fold = fold_of.get(name_key(entry.patient))
        if fold is not None:
            if fold in model.trained.folds:
                usable.append(HeldOutSlide(replace(entry, split="val"), fold))
            continue
        split = source.split_of(entry) or (entry.split if entry.split in UNFITTED_SPLITS else "val")
        # Some fold of an ensemble has trained on every fitted scan, and it is not known here which one has not.
        is_in_some_fold = model.trained.folds and source.seen.split_of_scan(entry) in FITTED_SPLITS
        if split != "train" and not is_in_some_fold:
            usable.append(HeldOutSlide(replace(entry, split=split), fold=None))
    refuse_copies(labelled)
    source.refuse_leak([slide.entry for slide in usable])
    return usable


def validating_folds(root: Path) -> dict[str, int]:
    """Return the fold of an ensemble that held out each patient, by the key of the patient's name."""
    splits = read_table(root / SPLITS_FILE, ["patient"])
    return {name_key(row.patient): int(row.fold) for row in splits.itertuples() if row.fold}


@dataclass
class FusedBundle:
    """Fits the fusion on scored slides, and writes the new bundle into `out`."""

    image_model: SlideModel
    slides: Sequence[FusionSlide]
    added: list[str]
    segmenter: Segmenter
    out: Path

    @property
    def entries(self) -> list[SlideEntry]:
        return [slide.entry for slide in self.slides]

    def write(self, run: Run) -> int:
        """Write the bundle with its evaluation, record it in MLflow, and print its figures."""
        out = self.out
        fused = fit_fused_model(self.slides, [IMAGE, *self.added], self.image_model.rule.error_rate)
        variants = self.variants(fused)
        write_text(out / UNFINISHED, "")
        figures, tests = self.write_figures(variants)
        splits = extended_splits(self.image_model.root, self.entries)
        write_csv(out / SPLITS_FILE, splits)
        self.write_model(fused, run)

        settings = self.settings()
        write_summary(out / SUMMARY, self.image_model.task, settings, splits, figures)
        for variant, predictions in variants.items():
            fields = {} if variant == "image" else published_fields(out)  # The image's answers are the first bundle's.
            write_held_out_tables(out / "eval" / variant, self.entries, predictions, Seen.read([out]), **fields)

        run.log(params=settings, tags={"model": self.image_model.name})
        record_bundle(out, run, settings, splits, figures)
        run.upload(out / PAIRED_TESTS, RESULTS_ARTIFACT)
        discard([out / UNFINISHED])
        say("\n".join([*closing_lines(figures, fused, tests), f"Trained bundle: {out}"]))
        return int(figures.metrics.failed.any())

    def variants(self, fused: FusedModel) -> dict[str, Predictions]:
        """Return the predictions of the fusion, of the image alone, and of the added values alone."""
        # The image gets no answer where the fusion has none, so that the figures are of the same slides.
        by_image = []
        for slide, prediction in zip(self.slides, fused.predictions, strict=True):
            by_image.append(slide.image_prediction if prediction.answer.is_ok else prediction)
        clinical = fit_fused_model(self.slides, self.added, self.image_model.rule.error_rate)
        variants = {"": fused.predictions, "image": by_image, "clinical": clinical.predictions}
        return {
            variant: {prediction.slide_id: prediction for prediction in predictions}
            for variant, predictions in variants.items()
        }

    def write_figures(self, variants: Mapping[str, Predictions]) -> tuple[Evaluation, pd.DataFrame]:
        """Write the variants' metrics and the paired tests between them, and return both."""
        all_scores = []
        for variant, predictions in variants.items():
            scores = as_scores(self.entries, predictions, with_tiles=False)[0]
            all_scores.append(replace(scores, variant=variant))
        figures = write_evaluation(self.out / "eval", all_scores, self.entries)
        write_csv(self.out / "eval" / PAIRED_SCORES, nameless_scores(all_scores[0]))
        runs = [RunResults(scores.variant or FUSED, figures.metrics, nameless_scores(scores)) for scores in all_scores]
        tests = paired_tests(runs)
        write_csv(self.out / PAIRED_TESTS, tests)
        return figures, tests

    def write_model(self, fused: FusedModel, run: Run) -> None:
        """Write what prediction needs. Clinical categories are readable only in `eval/`, which is never shared."""
        categories = []
        for column, weights in fused.fusion.categories.items():
            categories += [(column, value, weight) for value, weight in weights.items()]
        write_csv(self.out / "eval/categories.csv", pd.DataFrame(categories, columns=["column", "value", "weight"]))
        if isinstance(self.segmenter, NucleusFinder):
            copy_shareable(self.segmenter.root, self.out / SEGMENTER_FOLDER)
        write_derived(
            self.image_model,
            self.out,
            self.entries,
            fused.rule,
            mlflow_run=run.id,
            fusion=fused.fusion.with_hashed_categories(),
            caution="",
            settings_digest=digest(self.image_model.identity, self.added),
        )

    def settings(self) -> dict[str, Any]:
        """Return the settings that the model card and MLflow show."""
        trained = self.image_model.trained
        fused_with = ", ".join(self.added)
        if any(column.startswith(NUCLEAR_PREFIX) for column in self.added):
            fused_with += f" (segmenter: {self.segmenter.name})"
        settings = {"model": trained.model, "tile_um": trained.tile_um, "tile_px": trained.tile_px}
        return (
            settings
            | inherited_settings(self.image_model)
            | {"fused_with": fused_with, "image_model": trained.identity}
        )


def closing_lines(figures: Evaluation, fused: FusedModel, tests: pd.DataFrame) -> list[str]:
    """Return each variant's AUC on patients, and how the fusion compares with the other two."""
    by_patient = figures.metrics.query("level == 'patient' and site == ''").sort_values("split", kind="stable")
    lines = []
    for row in by_patient.itertuples():
        lines.append(f"{row.split}, {row.variant or FUSED}: AUC {describe_figure(row, 'auc')}, {row.n} patients")
    unanswered = [prediction for prediction in fused.predictions if not prediction.answer.is_ok]
    lines.append(f"Slides with no answer: {len(unanswered)} of {len(fused.predictions)}")
    for row in tests[tests["first"] == FUSED].itertuples():
        outcome = row.note if pd.isna(row.p) else f"p = {row.p:.3g}"
        lines.append(f"{row.split}, fused against {row.second}: {outcome}")
    return lines + [f"Warning: {warning}" for warning in figures.warnings]
