"""Who is trained on, validated on and tested on. Nothing here reads a pixel."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.digests import digest, file_digest
from monai_apps.base.errors import UserError, listed
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import bundle_parts
from monai_apps.cohort.manifest import SlideEntry, inputs_of, name_key, read_manifest, values_in
from monai_apps.cohort.seen import FITTED_SPLITS, refuse_copies, scans_of
from monai_apps.cohort.site_splits import deal_sites, draw_site_splits, refuse_shared_sites
from monai_apps.cohort.splits import draw_folds, shuffled, with_splits
from monai_apps.cohort.tables import read_table
from monai_apps.tasks.task import BUILT_IN, SPLIT, Task, name_for, task_named
from monai_apps.tiling.selection import TISSUE
from monai_apps.tracking.registry import model_folder
from monai_apps.training.leaks import read_source_bundle


class TrainingCohort:
    """With `folds`, they cover `train` and `val` together; `fold` keeps one of them.

    `study_splits` is cross-validation's table of each patient's split, which replaces the manifest's.
    """

    def __init__(
        self,
        target: str,
        manifest: str,
        classes: list[str] | None = None,
        dataset_dir: str = ".",
        seed: int = 0,
        tumornet: str | None = None,
        pretrained: bool | str = False,
        independent: bool = False,
        folds: int | None = None,
        fold: int | None = None,
        mpp: float | None = None,
        tumor_label: str | None = None,
        use_outlines: bool = True,
        train_share: float = 1,
        keep_sites_apart: bool = False,
        region: str = "tumor",
        study_splits: str | None = None,
    ) -> None:
        self.on_tissue, self.in_study = region == TISSUE, study_splits is not None
        if self.on_tissue and (tumornet or not use_outlines):
            raise UserError(
                "region is tissue, so no tumour is looked for; leave out the TumorNet, or give region=tumor"
            )
        self.manifest = Path(dataset_dir) / manifest
        self.task = task_in(self.manifest, target, classes)
        self.tumornet = read_source_bundle(model_folder(tumornet), independent) if tumornet else None
        if self.tumornet and not self.tumornet.trained.task.outlined:
            raise UserError(f"{tumornet}: a {self.tumornet.trained.model} bundle; give --tumornet a trained TumorNet")
        weights_from = bundle_of(model_folder(pretrained)) if isinstance(pretrained, str) else None
        giver = read_source_bundle(weights_from, independent) if weights_from else None
        self.pretrained_sources = [donor for donor in (self.tumornet, giver) if donor]
        self.weights_files = [Path(pretrained)] if isinstance(pretrained, str) and Path(pretrained).is_file() else []
        origin = "file" if isinstance(pretrained, str) else "imagenet" if pretrained else "scratch"
        self.weights_origin = giver.trained.model if giver else origin
        self.keep_sites_apart = keep_sites_apart
        rows = read_manifest(self.manifest, tasks=[self.task], mpp=mpp, tumor_label=tumor_label)
        self.feature_files = [entry.features for entry in rows if entry.features and entry.has_label(self.task)]
        if study_splits:
            given = read_table(Path(study_splits), ["patient", "split"]).set_index("patient").split
            rows = [replace(entry, split=given[entry.patient]) for entry in rows if entry.patient in given]
        fixed = {
            entry.patient: own
            for donor in self.pretrained_sources[::-1]
            for entry in rows
            if (own := donor.split_of(entry))
        }
        if keep_sites_apart and not any(entry.split for entry in rows):
            fixed = draw_site_splits(rows, seed) | fixed
        self.everyone = with_splits(rows, seed, fixed)
        self.entries = [entry for entry in self.everyone if entry.has_label(self.task)]
        unoutlined = SPLIT.classes if self.on_tissue else () if use_outlines else FITTED_SPLITS
        self.entries = [
            replace(entry, annotation=None) if entry.split in unoutlined else entry for entry in self.entries
        ]
        self.refuse_unusable_rows()
        refuse_copies(self.entries)
        if keep_sites_apart:
            refuse_shared_sites(self.entries)
        self.set_aside = self.beyond_share(train_share, seed)
        self.entries = [entry for entry in self.entries if entry.patient not in self.set_aside]
        for donor in self.pretrained_sources:
            donor.refuse_leak(self.entries)
        self.fold_of = self.drawn_folds(folds, fold, seed) if folds else {}
        self.folds = [] if not folds else list(range(folds)) if fold is None else [fold]
        self.fits: list[int | None] = [*self.folds] or [None]

    def refuse_unusable_rows(self) -> None:
        column = "annotation" if self.task.outlined else self.task.name
        problems = [] if self.entries else [f"no slide has a value in the column '{column}'; fill it in"]
        for entry in self.entries:
            rules = {
                "no patient; fill in the patient column": not entry.patient,
                "no split, though other rows have one; fill it in, or remove the column": not entry.split,
                "no outline and no TumorNet, so normal tissue would be learnt as tumour; "
                "fill in the annotation column, or give --tumornet or --region tissue": not (
                    entry.annotation or self.tumornet or self.on_tissue
                ),
            }
            problems += [f"{entry.where}: {rule}" for rule, broken in rules.items() if broken]
            problems += missing_files(entry, self.on_tissue)
        if problems:
            raise UserError(f"{self.manifest}: {listed(problems)}")

    def beyond_share(self, share: float, seed: int) -> set[str]:
        """The training patients that `train_share` leaves out, class by class. A smaller share is part of a larger."""
        if not 0 < share <= 1:
            raise UserError(f"train_share is {share}; give a share above 0, up to 1")
        labels = {entry.patient: entry.labels.get(self.task.name) for entry in self.entries if entry.split == "train"}
        set_aside: set[str] = set()
        for name in set(labels.values()):
            patients = shuffled([patient for patient, label in labels.items() if label == name], seed)
            set_aside.update(patients[max(1, round(share * len(patients))) :])
        return set_aside

    def drawn_folds(self, folds: int, fold: int | None, seed: int) -> dict[str, int]:
        labels = {entry.patient: entry.labels[self.task.name] for entry in self.entries if entry.split in FITTED_SPLITS}
        if folds < 2 or fold not in (None, *range(folds)):
            raise UserError(f"folds is {folds} and fold is {fold}; give 2 or more folds, and a fold counted from 0")
        counts = Counter(labels.values())
        for name in self.task.classes:
            if counts[name] < folds and self.in_study:
                raise UserError(
                    f"{self.manifest}: without one fold's patients, {counts[name]} '{name}' ones are left, and "
                    f"training takes {folds}; add patients or sites, raise --folds, or give --set folds=2"
                )
            if counts[name] < folds:
                raise UserError(
                    f"{self.manifest}: {counts[name]} '{name}' patients outside the test split cannot fill {folds} "
                    "folds; add patients, or lower --folds"
                )
        if self.keep_sites_apart:
            fitted = [entry for entry in self.entries if entry.split in FITTED_SPLITS]
            return deal_sites(fitted, dict.fromkeys(range(folds), 1 / folds), seed)
        return draw_folds(labels, folds, seed)

    def role(self, entry: SlideEntry, fold: int | None) -> str:
        """The split, which for a fold is `val` for its own patients and `train` for the other folds'."""
        if fold is None or entry.patient not in self.fold_of:
            return entry.split
        return "val" if self.fold_of[entry.patient] == fold else "train"

    @property
    def digest(self) -> str:
        """The same for the same slides, outlines, labels and splits, wherever the files lie."""

        def of(entry: SlideEntry) -> str:
            size, label = entry.slide.is_file() and entry.slide.stat().st_size, entry.labels.get(self.task.name)
            row = [
                entry.slide_id,
                entry.patient,
                entry.split,
                entry.site,
                entry.given_mpp,
                label,
                *filter(None, [entry.scene]),
            ]
            return digest(
                row, size, entry.annotation and file_digest(entry.annotation), *entry.scans[-1:] * bool(entry.features)
            )

        return digest(sorted(map(of, self.entries)))

    @property
    def inputs(self) -> list[Path]:
        return [
            *inputs_of(self.everyone),
            *bundle_parts(donor.root for donor in self.pretrained_sources),
            *self.weights_files,
        ]

    def finder(self, device: Any) -> Any:
        return self.tumornet and load_model(self.tumornet.root, device)

    @property
    def seen_scans(self) -> dict[str, str]:
        theirs = {
            scan: own
            for donor in self.pretrained_sources
            for scan, own in donor.seen.scans.items()
            if own in FITTED_SPLITS
        }
        used = [entry for entry in self.entries if entry.split in FITTED_SPLITS or not self.task.outlined]
        return theirs | scans_of(used)

    def splits_table(self, left_out: dict[str, str]) -> pd.DataFrame:
        """Every row of the manifest, and the patients that a donor was fitted on, who are thereby in this model too."""
        inherited = {name: donor.splits[name_key(name)] for donor in self.pretrained_sources for name in donor.fitted}
        rows = []
        for entry in self.everyone:
            reason = left_out.get(entry.slide_id, "") if entry.has_label(self.task) else "no label"
            reason = "beyond train_share" if entry.patient in self.set_aside else reason
            fitted = entry.patient in inherited or (not reason and entry.split in FITTED_SPLITS)
            rows.append([entry.slide_id, entry.patient, entry.split, self.fold_of.get(entry.patient), fitted, reason])
        outsiders = inherited.keys() - {entry.patient for entry in self.everyone}
        rows += [["", patient, inherited[patient], None, True, "in an earlier bundle"] for patient in sorted(outsiders)]
        columns = ["slide_id", "patient", "split", "fold", "fitted", "left_out"]
        return pd.DataFrame(rows, columns=columns).astype({"fold": "Int64"})


def missing_files(entry: SlideEntry, on_tissue: bool) -> list[str]:
    """Features of all tissue do without their slide."""
    needed = [entry.features or entry.slide] if on_tissue else entry.files
    return [f"{entry.where}: no such file as {file}; check the path" for file in needed if not file.exists()]


def task_in(manifest: Path, target: str, classes: list[str] | None) -> Task:
    if not classes and name_for(target) not in BUILT_IN:
        raise UserError(
            f"{manifest}: the column '{target}' holds {values_in(manifest, target)}; give its classes in "
            "order, as in --classes wildtype,mutant. Of two, the second is the finding"
        )
    return task_named(target, classes)


def bundle_of(weights: Path) -> Path | None:
    """The trained bundle that `pretrained` names, also where it names a weights file inside one."""
    if weights.is_dir():
        return None if (weights / "config.json").is_file() else weights  # That file marks a frozen encoder's folder.
    return next((folder.parent for folder in weights.parents[:2] if is_models_folder(folder)), None)


def is_models_folder(folder: Path) -> bool:
    return folder.name == "models" and (folder.parent / "configs" / "metadata.json").is_file()
