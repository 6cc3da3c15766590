"""A sweep: one parent run in MLflow, a training for each member, and the paper's tables and figures."""

import gc
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import yaml

from monai_apps.base.errors import UserError, causes, explain
from monai_apps.base.progress import say
from monai_apps.bundle.config import recipe
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import TRAINING_CONFIG, read_trained
from monai_apps.cohort.manifest import SlideEntry, inputs_of, read_manifest
from monai_apps.cohort.seen import SPLITS_FILE, refuse_shared
from monai_apps.cohort.tables import read_table
from monai_apps.evaluation.metrics import metrics_table, read_metrics
from monai_apps.evaluation.score_tables import read_scores
from monai_apps.evaluation.scores import Scores
from monai_apps.experiments.bap1_paper import write_bap1_report
from monai_apps.experiments.cohort_size import write_cohort_size_report
from monai_apps.experiments.overview import MemberResults, write_overview
from monai_apps.experiments.plan import Member, Plan
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import claim, discard_matching
from monai_apps.pipeline.batch import predict
from monai_apps.reports.cohort.comparison import COMPARISON_FILES
from monai_apps.reports.cohort.evaluation import flat_metrics
from monai_apps.tasks.task import task_named
from monai_apps.tracking.runs import Run
from monai_apps.training.held_out import without_outlines
from monai_apps.training.launch import merged_config, train
from monai_apps.training.leaks import read_source_bundle
from monai_apps.training.settings import target_keys

REPORTS = {"bap1": write_bap1_report, "cohort_size": write_cohort_size_report}
RESULT_FILES = (
    *("table.csv", "metrics.csv", "failures.csv", *COMPARISON_FILES, "roc.png", "learning_curves.png"),
    *("table[3-6].csv", "figure[45].png", "figure5_with_slides.png", "figures6_7.png", "power_law.csv"),
    "cohort_size.png",
)
SWEEP_FILES = (".mlflow_run", *RESULT_FILES)


@dataclass
class Sweep:
    plan: Plan
    manifest: Path
    out: Path
    external: Path | None = None
    tumornet: str | None = None
    """For the members that the experiment gives none."""
    failures: dict[str, str] = field(default_factory=dict)

    def run(self) -> int:
        """Returns the exit status: 1 if a member or a slide failed."""
        if self.plan.needs_external and self.external is None:
            raise UserError(f"{self.plan.name} needs a second cohort; give its manifest with --external")
        if self.plan.report not in (None, *REPORTS):
            raise UserError(f"{self.plan.name}: no report '{self.plan.report}'; choose from {', '.join(REPORTS)}")
        configs = [merged_config(one.model, one.overlays, one.settings) for one in self.plan.members]
        self.tasks = [task_named(*target_keys(config)) for config in configs]
        if not all(task.is_binary for task in self.tasks):
            raise UserError("an experiment's tables are for two classes; for more, use melapath train and compare")
        self.entries = self.read(self.manifest)
        self.external_entries = [replace(entry, split="external") for entry in self.read(self.external)]
        refuse_shared([entry for entry in self.entries if entry.patient], self.external_entries)
        with claim(self.out, SWEEP_FILES, inputs_of([*self.entries, *self.external_entries])):
            self.parent = self.open_parent()
            try:
                results = self.train_and_report()
            except BaseException:
                self.parent.end("FAILED")
                raise
            self.parent.end("FAILED" if self.failures else "FINISHED")
        return int(bool(self.failures) or any(member.metrics.failed.any() for member in results))

    def read(self, manifest: Path | None) -> list[SlideEntry]:
        settings = self.plan.members[0].settings
        if manifest is None:
            return []
        return read_manifest(
            manifest, tasks=self.tasks, mpp=settings.get("mpp"), tumor_label=settings.get("tumor_label")
        )

    def open_parent(self) -> Run:
        """`mlflow run` has opened a run for us; otherwise a sweep that is started again goes on in its own."""
        record = self.out / ".mlflow_run"
        earlier = record.read_text(encoding="utf-8") if record.is_file() else None
        parent = Run.start(self.plan.name, resume=os.environ.get("MLFLOW_RUN_ID") or earlier)
        write_text(record, parent.id)
        parent.log(tags={"mlflow.runName": self.plan.name, "mlflow.note.content": self.plan.title})
        return parent

    def train_and_report(self) -> list[MemberResults]:
        results = []
        for member in [*self.plan.tumornets, *self.plan.members]:
            say(f"\n{self.plan.name}: {member.name}")
            try:
                self.train(member)
                if member in self.plan.members:
                    results.append(self.results_of(member))
            except Exception as error:  # Days of other members must not depend on this one.
                self.failures[member.name] = (explain(error) or [f"error: {[*causes(error)][-1]!r}"])[0]
                say(self.failures[member.name])
            gc.collect()
        discard_matching(self.out, RESULT_FILES)
        shareable = write_overview(self.out, self.plan.title, results, self.failures)
        if self.plan.report:
            shareable += REPORTS[self.plan.report](self.out, results, self.entries)
        for file in shareable:
            self.parent.upload(file)
        self.parent.log(tags={"failed_members": ", ".join(self.failures) or "none"})
        # The causes can name slides and patients, so they stay here.
        write_csv(self.out / "failures.csv", pd.DataFrame(self.failures.items(), columns=["member", "cause"]))
        say(f"\n{len(results)} of {len(self.plan.members)} members finished: {self.out / 'table.csv'}")
        return results

    def train(self, member: Member) -> None:
        if member.tumornet in self.failures:
            raise UserError(f"{member.tumornet} failed, and this member needs it; mend that and run the sweep again")
        folder = self.out / member.name
        settings = member.settings | {"manifest": str(self.manifest), "output_dir": str(folder)}
        if "tumornet" in recipe(member.model) and (member.tumornet or self.tumornet):
            settings["tumornet"] = str(self.out / member.tumornet) if member.tumornet else self.tumornet
        # Training exits if a held-out slide failed. The model is whole then, and the tables count that slide.
        with suppress(SystemExit):
            train(member.model, member.overlays, settings | {"parent_run": self.parent.id})
        self.parent.adopt(read_trained(folder).mlflow_run)

    def results_of(self, member: Member) -> MemberResults:
        folder = self.out / member.name
        predictions = folder / "eval/predictions.csv"
        splits = read_table(predictions, ["slide_id"]).set_index("slide_id").split
        held_out = [replace(entry, split=splits[entry.slide_id]) for entry in self.entries if entry.slide_id in splits]
        scores, metrics = read_scores(predictions, held_out), read_metrics(folder / "eval/metrics.csv")
        if self.external_entries:
            external = self.score_external(member)
            scores, metrics = scores + external, pd.concat([metrics, external_metrics := metrics_table(external)])
            run = Run(self.parent.client, read_trained(folder).mlflow_run)
            run.log(metrics=flat_metrics(external_metrics))
        config = yaml.safe_load((folder / TRAINING_CONFIG).read_bytes())
        used = read_table(folder / SPLITS_FILE, ["split"]).query("left_out == '' and split == 'train'")
        start = {True: "imagenet", False: "scratch", "@tumornet": "tumornet"}.get(config["pretrained"], "file")
        settings = {"backbone": config["backbone"], "pretrained": start, "tile_um": config["tile_um"]}
        if not read_trained(folder).folds:
            settings["train_slides"] = len(used)
        return MemberResults(name=member.name, folder=folder, settings=settings, scores=scores, metrics=metrics)

    def score_external(self, member: Member) -> list[Scores]:
        read_source_bundle(self.out / member.name, independent=False).refuse_leak(self.external_entries)
        model, out = load_model(self.out / member.name), self.out / "external" / member.name
        predict([without_outlines(entry, model.finder) for entry in self.external_entries], [model], out)
        return read_scores(out / "predictions.csv", self.external_entries)
