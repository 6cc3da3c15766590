"""`melapath fuse`: clinical data added to a trained bundle, fitted on patients that its network did not train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.progress import say, track
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import SEGMENTER_FOLDER, SUMMARY, bundle_parts, licence_notice
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.cohort.seen import SPLITS_FILE, Seen
from monai_apps.evaluation.chance import chance_doubts
from monai_apps.evaluation.comparison import RunResults, paired_tests
from monai_apps.evaluation.metrics import overall
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.nuclei.network_segmenter import NucleusFinder
from monai_apps.nuclei.segmenter import Segmenter
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import claim, discard
from monai_apps.pipeline.model import SlideModel
from monai_apps.planning.fusion import UNFINISHED, FusionPlan
from monai_apps.reports.cohort.evaluation import Evaluation, write_evaluation
from monai_apps.reports.cohort.model_card import write_summary
from monai_apps.stats.calibration import FittedOn
from monai_apps.stats.fusion import IMAGE, NUCLEAR_PREFIX
from monai_apps.study.derived import extended_splits, inherited_settings, write_derived
from monai_apps.study.fusion_fit import FusedModel, FusionSlide, fit_fused_model, score_slide
from monai_apps.tasks.judge import describe_figure
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training.folder import BUNDLE_FILES
from monai_apps.training.held_out import Predictions, as_scores, published_fields, write_held_out_tables
from monai_apps.training.record import record_bundle

PAIRED_TESTS = "eval/paired_tests.csv"
FUSED = "fused"
"""What the printed lines and the paired tests call the model itself, whose variant has no name."""


def fuse(root: Path, plan: FusionPlan, segmenter: Segmenter, out: Path) -> int:
    """Write a copy of the bundle `root` into `out`, fused as planned. Return the exit status."""
    added, held_out = plan
    model = load_model(root)
    inputs = [*inputs_of(slide.entry for slide in held_out), *bundle_parts([root])]
    with claim(out, [*BUNDLE_FILES, UNFINISHED], inputs), Run.start(out.resolve().name) as run:
        slides = []
        for entry, fold in track(held_out, len(held_out), "Scoring"):
            slides.append(score_slide(entry, model.for_fold(fold), added, segmenter))
        return FusedBundle(model, slides, added, segmenter, out).write(run)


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
        write_summary(
            out / SUMMARY,
            self.image_model.task,
            settings,
            splits,
            figures,
            unbiased_splits=["val"] if self.is_fairly_tested_on_val(figures) else [],
            inherited_site_doubt=self.image_model.bundle.summary.get("site_doubt", ""),
        )
        for variant, predictions in variants.items():
            fields = {} if variant == "image" else published_fields(out)  # The image's answers are the first bundle's.
            write_held_out_tables(out / "eval" / variant, self.entries, predictions, Seen.read([out]), **fields)

        run.log(params=settings, tags={"model": self.image_model.name})
        record_bundle(out, run, settings, splits, figures)
        run.upload(out / PAIRED_TESTS, RESULTS_ARTIFACT)
        discard([out / UNFINISHED])
        licence = licence_notice(out)
        say(
            "\n".join(
                [*closing_lines(figures, fused, tests), *([licence] if licence else []), f"Trained bundle: {out}"]
            )
        )
        return int(figures.metrics.failed.any())

    def is_fairly_tested_on_val(self, figures: Evaluation) -> bool:
        """Return whether the figure on `val` can show that the fusion beats chance.

        The fusion scores each of those patients without having been fitted on them. But if they chose the network's
        epoch, its score flatters, and so one of the two parts must have beaten chance by itself.
        """
        model = self.image_model
        if model.rule.fitted_on == FittedOn.HELD_OUT:
            return True
        clinical = overall(figures.metrics).query("variant == 'clinical' and level == 'patient' and split == 'val'")
        image_beats_chance = not chance_doubts(model.task, model.bundle.summary.get("results", []))
        return image_beats_chance or bool((clinical.auc_low > model.task.judge.chance).any())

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
        uses_nuclei = any(column.startswith(NUCLEAR_PREFIX) for column in self.added)
        if uses_nuclei and isinstance(self.segmenter, NucleusFinder):
            copy_shareable(self.segmenter.root, self.out / SEGMENTER_FOLDER)
        write_derived(
            self.image_model,
            self.out,
            self.entries,
            {prediction.slide_id: prediction for prediction in fused.predictions},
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
