"""`melapath crossval`: the whole training once without each fold's patients, and once more on everyone."""

import gc
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.bundle.loading import with_scripts
from monai_apps.bundle.trained import WRITTEN_FOLDERS, bundle_parts, read_trained
from monai_apps.cohort.manifest import SlideEntry, inputs_of
from monai_apps.cohort.seen import CROSSVAL, SEEN_SPLITS
from monai_apps.evaluation.chance import chance_caution
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.evaluation.review import Questions
from monai_apps.evaluation.scores import LEVELS
from monai_apps.output.files import Receipt, write_csv, write_text
from monai_apps.output.ownership import claim, discard_matching
from monai_apps.pipeline.batch import Batch
from monai_apps.reports.cohort.evaluation import (
    STUDY_RECORD,
    Evaluation,
    evaluation_files,
    flat_metrics,
    write_evaluation,
)
from monai_apps.reports.cohort.model_card import results_of
from monai_apps.reports.cohort.review import review_files, survival_lines, write_review
from monai_apps.reports.cohort.study import STUDY_PAGE, Design, write_study
from monai_apps.results.prediction import Row
from monai_apps.results.tables import write_tables
from monai_apps.runtime import ranks
from monai_apps.study.out_of_fold import pooled_rows, study_scores
from monai_apps.study.plan import Fold, Plan, Recipe
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training.driver import fitted, train
from monai_apps.training.folder import close_progress
from monai_apps.training.held_out import without_outlines
from monai_apps.training.settings import Settings

FOLD_RECORD = ".fold.json"
SHARED_NAMES = ("predictions.csv", "patients.csv", "metrics.csv")
FOLDS, MODEL, SPLITS = "folds", "model", "splits.csv"
OUT_OF_FOLD = f"scored out of fold, by a model that was made only to test the method; see {STUDY_PAGE}"


@dataclass
class Study:
    plan: Plan
    out: Path
    questions: Questions
    label_source: str = ""

    def run(self) -> int:
        """Returns the exit status: 1 if a slide failed."""
        plan, name = self.plan, self.plan.task.name
        if ranks.launched() > 1:
            raise UserError("crossval runs in one process; start it without torchrun")
        if any(entry.split for entry in plan.everyone):
            say(f"{plan.manifest}: its split column is not used, since every labelled patient is cross-validated")
        tables = [*SHARED_NAMES, PAIRED_SCORES, STUDY_PAGE, STUDY_RECORD, f"{FOLDS}/*/{SPLITS}"]
        inputs = [*inputs_of(plan.everyone), *bundle_parts([plan.donor.root] if plan.donor else [])]
        with claim(self.out, [*tables, *evaluation_files([name]), *review_files([name])], inputs):
            self.version, folds = plan.digest, plan.all_folds
            with self.open_parent() as self.parent, with_scripts(plan.settings.scripts.parent):
                results = [self.score(fold) for fold in folds]
                figures, lines = self.write_results(results)
                say("\nThe model for use, on all patients")
                train(self.settings("all", [], self.out / MODEL), figures.metrics)
                self.parent.adopt(read_trained(self.out / MODEL).mlflow_run)
        print("\n".join([*lines, f"The study: {self.out / STUDY_PAGE}", f"Trained bundle: {self.out / MODEL}"]))
        return int(figures.metrics.failed.any())

    def open_parent(self) -> Run:
        """A study that is started again goes on in its own run."""
        record = json.loads((self.out / STUDY_RECORD).read_bytes()) if (self.out / STUDY_RECORD).is_file() else {}
        begun = any(self.out.glob(f"{FOLDS}/*/{FOLD_RECORD}")) or (self.out / MODEL).exists()
        if record and record["digest"] != self.version and begun:
            raise UserError(
                f"{self.out}: holds a study with other settings or data, and even one mended slide changes every "
                "fold; choose another --out, or delete this one"
            )
        if not record and (taken := [name for name in (MODEL, *SHARED_NAMES) if (self.out / name).exists()]):
            raise UserError(f"{self.out / taken[0]} is not of this study; move it away, or choose another --out")
        name = self.plan.recipe.keys.get("run_name") or self.out.resolve().name
        parent = Run.start(name, resume=record["mlflow_run"] if record.get("digest") == self.version else None)
        write_text(self.out / STUDY_RECORD, json.dumps({"digest": self.version, "mlflow_run": parent.id}))
        return parent

    def settings(self, name: str, tested: Sequence[SlideEntry], root: Path) -> Settings:
        """Of one whole training, after its TumorNet's if it needs one. Sites are kept apart only between folds."""
        plan, folder = self.plan, self.out / FOLDS / name
        write_csv(folder / SPLITS, pd.DataFrame(plan.splits_without(tested).items(), columns=["patient", "split"]))
        keys = {
            "manifest": plan.manifest,
            "seed": plan.seed,
            "study_splits": folder / SPLITS,
            "keep_sites_apart": False,
        }

        def of(recipe: Recipe, root: Path, run_name: str, **more: Any) -> Settings:
            return recipe.settings(**keys, **more, output_dir=root, run_name=run_name, parent_run=self.parent.id)

        if not plan.trains_tumornet:
            return of(plan.recipe, root, name)
        train(of(plan.tumornet, folder / "tumornet", f"{name}-tumornet"))
        return of(plan.recipe, root, name, tumornet=folder / "tumornet")

    def score(self, fold: Fold) -> dict[str, Any]:
        """The rows of the fold's patients, and what scored them. Its weights are not kept."""
        root = self.out / FOLDS / fold.name
        receipt = Receipt(root / FOLD_RECORD)
        if result := receipt.read(self.version):
            self.parent.adopt(result["mlflow_run"])
            return result
        say(f"\nFold {self.plan.all_folds.index(fold) + 1} of {len(self.plan.all_folds)}")
        with fitted(self.settings(fold.name, fold.tested, root)) as done:
            if done is None:
                raise UserError(f"{root}: holds a model that is not of this study; choose another --out")
            model, results = done.model, root / "results"
            model.caution = OUT_OF_FOLD
            batch = Batch([model])
            entries = [without_outlines(entry, model.finder) for entry in fold.tested]
            with batch.writing(entries, results):
                rows = batch.rows(entries)
            if leaked := [row["slide_id"] for row in rows if row["seen"] in SEEN_SPLITS]:
                raise UserError(f"{leaked[0]} is known to a bundle that this training builds on; leave that bundle out")
            facts = {"rows": rows, "parameters": done.parameters, "mlflow_run": done.progress.mlflow_run}
            receipt.write(self.version, result := json.loads(json.dumps(facts, default=str)), [])
            discard_matching(root, [f"{name}/**/*" for name in WRITTEN_FOLDERS])
            close_progress(root)
        gc.collect()
        return result

    def write_results(self, results: Sequence[dict[str, Any]]) -> tuple[Evaluation, list[str]]:
        plan, out, parameters = self.plan, self.out, results[0]["parameters"]
        by_fold: dict[str, list[Row]] = {
            fold.name: own["rows"] for fold, own in zip(plan.all_folds, results, strict=True)
        }
        rows = pooled_rows(plan, by_fold, f"{CROSSVAL}-{self.version[:8]}")
        scores = study_scores(plan, rows, by_fold, out / FOLDS)
        entries = [replace(entry, split="") for entry in plan.entries]
        figures = write_evaluation(out, scores, entries, LEVELS[not plan.task.outlined :])
        caution = "" if plan.task.outlined else chance_caution(results_of(plan.task, figures))
        write_tables(out, [row | {"caution": caution * (row["status"] == "ok")} for row in rows.values()])
        write_csv(out / PAIRED_SCORES, nameless_scores(scores[0]))
        tables = write_review(out, scores, self.questions)
        design = Design(plan.folds, plan.repeats, plan.seed, plan.sites_apart, plan.trains_tumornet, self.label_source)
        write_study(out, design, parameters, plan.everyone, scores[0], rows, figures, tables, self.questions, caution)
        self.record(results, figures, design)
        lines = [figures.summary(), *survival_lines(tables), *([f"Caution: {caution}"] if caution else [])]
        return figures, lines

    def record(self, results: Sequence[dict[str, Any]], figures: Evaluation, design: Design) -> None:
        """Survival and subgroups rest on clinical values, which MLflow does not receive."""
        own = {
            key: value for key, value in results[0]["parameters"].items() if key not in ("cohort_digest", "tumornet")
        }
        own |= {"study_folds": design.folds, "repeats": design.repeats, "keep_sites_apart": design.sites_apart}
        self.parent.log(params=own, tags={"model": self.plan.task.name, "study": self.version}, metrics=figures.flat())
        for file in (*figures.files, self.out / PAIRED_SCORES):
            self.parent.upload(file, RESULTS_ARTIFACT)
        for fold, result in zip(self.plan.all_folds, results, strict=True):
            Run(self.parent.client, result["mlflow_run"]).log(metrics=flat_metrics(figures.metrics, fold.name))
