"""A sweep: one parent run in MLflow, a training for each member, and the paper's tables and figures."""

import gc
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from monai_apps.base.errors import UserError, causes, user_error_in
from monai_apps.base.progress import say, track
from monai_apps.bundle.config import read_recipe
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import TRAINING_CONFIG, read_trained
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.cohort.manifest import read_manifest
from monai_apps.cohort.seen import SPLITS_FILE, refuse_shared
from monai_apps.cohort.tables import read_table
from monai_apps.evaluation.metrics import flat_metrics, metrics_table, read_metrics
from monai_apps.evaluation.score_tables import read_scores
from monai_apps.experiments.bap1_paper import write_bap1_report
from monai_apps.experiments.cohort_size import write_cohort_size_report
from monai_apps.experiments.overview import MemberResults, write_overview
from monai_apps.experiments.plan import Member, Plan
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import claim, discard_matching
from monai_apps.pipeline.batch import predict
from monai_apps.planning.held_out import without_outlines
from monai_apps.planning.leaks import read_source_bundle
from monai_apps.reports.cohort.comparison import COMPARISON_FILES
from monai_apps.tasks.catalog import task_named
from monai_apps.tasks.scores import Scores
from monai_apps.tasks.task import Task
from monai_apps.tracking.runs import Run
from monai_apps.training.launch import merged_config, train
from monai_apps.training.settings import target_keys

REPORTS = {"bap1": write_bap1_report, "cohort_size": write_cohort_size_report}
RESULT_FILES = (
    *("table.csv", "metrics.csv", "failures.csv", *COMPARISON_FILES, "roc.png", "learning_curves.png"),
    *("table[3-6].csv", "figure[45].png", "figure5_with_slides.png", "figures6_7.png", "power_law.csv"),
    "cohort_size.png",
)
PARENT_RUN_FILE = ".mlflow_run"
STARTING_WEIGHTS = {True: "imagenet", False: "scratch", "@tumornet": "tumornet"}
"""What the tables call each value of `pretrained`. Any other value is a file."""


@dataclass
class Sweep:
    """Runs an experiment into the folder `out`. Started again, it skips the members that are finished."""

    plan: Plan
    manifest: Path
    out: Path
    external: Path | None = None
    """The manifest of a second cohort, on which every member is tested."""
    tumornet: str | None = None
    """The TumorNet of the members that the experiment gives none."""
    failures: dict[str, str] = field(default_factory=dict)
    """The cause for each member that failed."""

    def run(self) -> int:
        """Return the exit status, which is 1 if a member or a slide failed."""
        plan = self.plan
        if plan.needs_external and self.external is None:
            raise UserError(f"{plan.name} needs a second cohort", "give its manifest with --external")
        if plan.report not in (None, *REPORTS):
            raise UserError(f"no report '{plan.report}'", f"choose from {', '.join(REPORTS)}", plan.name)
        self.read_cohorts()

        inputs = inputs_of([*self.entries, *self.external_entries])
        with claim(self.out, [PARENT_RUN_FILE, *RESULT_FILES], inputs):
            self.parent_run = self.start_parent_run()
            try:
                results = self.train_members()
                self.write_report(results)
            except BaseException:
                self.parent_run.end("FAILED")
                raise
            self.parent_run.end("FAILED" if self.failures else "FINISHED")
        has_failed_slides = any(member.metrics.failed.any() for member in results)
        return 1 if self.failures or has_failed_slides else 0

    def member_tasks(self) -> list[Task]:
        tasks: list[Task] = []
        for member in self.plan.members:
            config = merged_config(member.model, member.overlays, member.settings)
            tasks.append(task_named(*target_keys(config)))
        if any(len(task.output_names) != 2 for task in tasks):
            raise UserError("an experiment's tables are for two classes", "for more, use melapath train and compare")
        return tasks

    def read_cohorts(self) -> None:
        """Read both manifests as the first member would, and refuse any patient or scan that they share."""
        tasks = self.member_tasks()
        settings = self.plan.members[0].settings

        def read(manifest: Path) -> list[SlideEntry]:
            return read_manifest(
                manifest, tasks=tasks, mpp=settings.get("mpp"), tumor_label=settings.get("tumor_label")
            )

        self.entries = read(self.manifest)
        external_entries = read(self.external) if self.external else []
        self.external_entries = [replace(entry, split="external") for entry in external_entries]
        refuse_shared([entry for entry in self.entries if entry.patient], self.external_entries)

    def start_parent_run(self) -> Run:
        """Go on in the run that `mlflow run` has opened, or in that of an earlier start, or else start a new one."""
        record = self.out / PARENT_RUN_FILE
        earlier = record.read_text(encoding="utf-8") if record.is_file() else None
        run = Run.start(self.plan.name, resume=os.environ.get("MLFLOW_RUN_ID") or earlier)
        write_text(record, run.id)
        run.log(tags={"mlflow.runName": self.plan.name, "mlflow.note.content": self.plan.title})
        return run

    def train_members(self) -> list[MemberResults]:
        """Train the TumorNets and then the members, and return the results of the members that finished."""
        results = []
        members = [*self.plan.tumornets, *self.plan.members]
        for member in track(members, len(members), "The experiment's trainings"):
            say(f"\n{self.plan.name}: {member.name}")
            try:
                self.train(member)
                if member in self.plan.members:
                    results.append(self.results_of(member))
            except Exception as error:  # Days of work on the other members must not depend on this one.
                self.failures[member.name] = describe_failure(error)
                say(self.failures[member.name])
            gc.collect()
        return results

    def write_report(self, results: list[MemberResults]) -> None:
        """Write the tables and figures, and send those that name nobody to MLflow."""
        discard_matching(self.out, RESULT_FILES)
        shareable = write_overview(self.out, self.plan.title, results, self.failures)
        if self.plan.report:
            shareable += REPORTS[self.plan.report](self.out, results, self.entries)
        for file in shareable:
            self.parent_run.upload(file)
        self.parent_run.log(tags={"failed_members": ", ".join(self.failures) or "none"})
        # The causes can name slides and patients, so they stay on this machine.
        write_csv(self.out / "failures.csv", pd.DataFrame(self.failures.items(), columns=["member", "cause"]))
        say(f"\n{len(results)} of {len(self.plan.members)} members finished: {self.out / 'table.csv'}")

    def train(self, member: Member) -> None:
        if member.tumornet in self.failures:
            raise UserError(f"{member.tumornet} failed, and this member needs it", "mend that and run the sweep again")
        folder = self.out / member.name
        settings = member.settings | {"manifest": str(self.manifest), "output_dir": str(folder)}
        tumornet = str(self.out / member.tumornet) if member.tumornet else self.tumornet
        if tumornet and "tumornet" in read_recipe(member.model):
            settings["tumornet"] = tumornet
        # A training exits if a held-out slide failed. The model is whole then, and the tables count that slide.
        with suppress(SystemExit):
            train(member.model, member.overlays, settings | {"parent_run": self.parent_run.id})
        self.parent_run.adopt(read_trained(folder).mlflow_run)

    def results_of(self, member: Member) -> MemberResults:
        """Read a trained member's held-out results, and add those on the second cohort if there is one."""
        folder = self.out / member.name
        predictions = folder / "eval/predictions.csv"
        splits = read_table(predictions, ["slide_id"]).set_index("slide_id").split
        held_out = [replace(entry, split=splits[entry.slide_id]) for entry in self.entries if entry.slide_id in splits]
        scores = read_scores(predictions, held_out)
        metrics = read_metrics(folder / "eval/metrics.csv")
        if self.external_entries:
            external_scores = self.score_external(member)
            external_metrics = metrics_table(external_scores)
            Run(self.parent_run.client, read_trained(folder).mlflow_run).log(metrics=flat_metrics(external_metrics))
            scores += external_scores
            metrics = pd.concat([metrics, external_metrics])
        settings = settings_in_tables(folder)
        return MemberResults(name=member.name, folder=folder, settings=settings, scores=scores, metrics=metrics)

    def score_external(self, member: Member) -> list[Scores]:
        folder = self.out / member.name
        out = self.out / "external" / member.name
        read_source_bundle(folder, independent=False).refuse_leak(self.external_entries)
        model = load_model(folder)
        predict([without_outlines(entry, model.finder) for entry in self.external_entries], [model], out)
        return read_scores(out / "predictions.csv", self.external_entries)


def settings_in_tables(folder: Path) -> dict[str, Any]:
    """Return the settings of a trained member that stand beside its figures."""
    config = yaml.safe_load((folder / TRAINING_CONFIG).read_bytes())
    settings = {
        "backbone": config["backbone"],
        "pretrained": STARTING_WEIGHTS.get(config["pretrained"], "file"),
        "tile_um": config["tile_um"],
    }
    if not read_trained(folder).folds:
        splits = read_table(folder / SPLITS_FILE, ["split"])
        settings["train_slides"] = len(splits.query("left_out == '' and split == 'train'"))
    return settings


def describe_failure(error: Exception) -> str:
    """Return a user's mistake in its own words, or else the first cause of a bug."""
    if mistake := user_error_in(error):
        return f"error: {mistake}"
    return f"error: {list(causes(error))[-1]!r}"
