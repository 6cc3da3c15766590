"""What a cross-validation trains, and on whom. Nothing here reads a pixel."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError, listed
from monai_apps.bundle.config import is_incidental
from monai_apps.bundle.loading import Parts
from monai_apps.cohort.manifest import SlideEntry, read_manifest, require_patients
from monai_apps.cohort.seen import CROSSVAL, refuse_copies
from monai_apps.cohort.site_splits import deal_sites
from monai_apps.cohort.splits import deal, draw_folds, strata_of
from monai_apps.results.corrections import outline_of
from monai_apps.tasks.task import TUMOR, Task, name_for
from monai_apps.tiling.selection import TISSUE
from monai_apps.tracking.registry import model_folder
from monai_apps.training.cohort import missing_files, task_in
from monai_apps.training.launch import settings_of
from monai_apps.training.leaks import read_source_bundle
from monai_apps.training.settings import Settings, target_keys, used_by

SET_BY_THE_STUDY = ("manifest", "output_dir", "target", "classes", "seed", "study_splits", "parent_run", "fold")
INNER_SHARES = {"train": 0.8, "val": 0.2}
MAX_REPEATS = 100


@dataclass(frozen=True)
class Recipe:
    bundle: str
    overlays: Sequence[str] = ()
    keys: Mapping[str, Any] = field(default_factory=dict)

    def settings(self, **more: Any) -> Settings:
        return settings_of(self.bundle, self.overlays, {**self.keys, **more})


ATTENTION = Recipe("braf", ["foundation", "ensemble"])
"""The default, whatever the target."""


@dataclass(frozen=True)
class Fold:
    repeat: int
    number: int
    tested: list[SlideEntry]

    @property
    def name(self) -> str:
        return f"repeat{self.repeat}-" * bool(self.repeat) + f"fold{self.number}"


@dataclass
class Plan:
    manifest: Path
    recipe: Recipe
    tumornet: Recipe
    """For each fold's own TumorNet, where one is needed."""
    folds: int
    repeats: int
    seed: int

    def __post_init__(self) -> None:
        if self.folds < 2 or not 1 <= self.repeats <= MAX_REPEATS:
            raise UserError(f"give 2 or more --folds, and 1 to {MAX_REPEATS} --repeats")
        self.settings = self.recipe.settings(manifest=self.manifest, seed=self.seed)
        self.config, parts = self.settings.config, Parts(self.settings.config)
        self.sites_apart = bool(parts["keep_sites_apart"])
        self.task: Task = task_in(self.manifest, *target_keys(self.config))
        if self.task.outlined and self.repeats > 1:
            raise UserError("TumorNet's tiles are not pooled over repeats; run it again with another --seed")
        reading = {key: parts[key] for key in ("mpp", "tumor_label")}
        self.everyone = read_manifest(self.manifest, tasks=[self.task], **reading)
        self.entries = [replace(entry, split=CROSSVAL) for entry in self.everyone if entry.has_label(self.task)]
        given, asked = (
            self.config.get("tumornet") and parts["tumornet"],
            bool(self.tumornet.overlays or self.tumornet.keys),
        )
        can = self.config.get("region") == "tumor" and not given and any(entry.annotation for entry in self.everyone)
        if asked and not can:
            raise UserError("this study trains no TumorNet; leave out --tumornet-overlay and --tumornet-set")
        self.trains_tumornet = can and (asked or not all(entry.annotation for entry in self.entries))
        inherited = ["quick"] * ("quick" in self.recipe.overlays and not self.tumornet.overlays)
        self.tumornet = replace(
            self.tumornet, overlays=[*inherited, *self.tumornet.overlays], keys=reading | {**self.tumornet.keys}
        )
        self.donor = read_source_bundle(model_folder(given), parts["independent"]) if given else None
        self.refuse_unusable()

    def refuse_unusable(self) -> None:
        require_patients(self.entries)
        on_tissue = self.config.get("region") == TISSUE
        if missing := [problem for entry in self.entries for problem in missing_files(entry, on_tissue)]:
            raise UserError(f"{self.manifest}: {listed(missing)}")
        refuse_copies(self.entries)
        counts = Counter(self.labels.values())
        for name in ("outlined",) if self.task.outlined else self.task.classes:
            if counts[name] < self.folds:
                raise UserError(
                    f"{self.manifest}: {counts[name]} '{name}' patients cannot fill {self.folds} folds; "
                    "add patients, or lower --folds"
                )
        if self.donor and (seen := {entry.patient for entry in self.entries if self.donor.seen.split_of(entry)}):
            raise UserError(
                f"{self.donor.root} was fitted on {len(seen)} of these patients, which would flatter the study; "
                "leave it out, and each fold trains its own TumorNet on its training patients' outlines"
            )

    @cached_property
    def labels(self) -> dict[str, str]:
        return {entry.patient: entry.labels.get(self.task.name, "outlined") for entry in self.entries}

    @cached_property
    def all_folds(self) -> list[Fold]:
        folds = []
        for repeat in range(self.repeats):
            seed, shares = self.seed + 1000 * repeat, dict.fromkeys(range(self.folds), 1 / self.folds)
            if self.sites_apart:
                own = [replace(entry, labels={self.task.name: self.labels[entry.patient]}) for entry in self.entries]
                dealt = deal_sites(own, shares, seed)
            else:
                dealt = draw_folds(self.labels, self.folds, seed)
            folds += [Fold(repeat, n, [entry for entry in self.entries if dealt[entry.patient] == n]) for n in shares]
        return folds

    def splits_without(self, tested: Sequence[SlideEntry]) -> dict[str, str]:
        """`train` or `val` for every other patient. Those with no label may still teach a TumorNet."""
        patients, sites = (
            {"", *(entry.patient for entry in tested)},
            {entry.site for entry in tested if self.sites_apart},
        )
        others = [entry for entry in self.everyone if entry.patient not in patients and entry.site not in sites]
        return deal(strata_of(others), INNER_SHARES, self.seed, {})

    @property
    def digest(self) -> str:
        """The same for the same study, wherever its files lie."""
        configs = [self.config, *([self.tumornet.settings().config] if self.trains_tumornet else [])]
        shaping = [{key: own for key, own in used_by(one).items() if not is_incidental(key)} for one in configs]
        data = [
            (
                entry.slide_id,
                entry.patient,
                entry.site,
                entry.labels.get(self.task.name),
                entry.scans,
                entry.given_mpp,
                outline_of(entry),
            )
            for entry in sorted(self.everyone, key=lambda entry: entry.slide_id)
        ]
        pretrained_sources = [self.donor and self.donor.trained.identity, *(one["pretrained"] for one in configs)]
        return digest(shaping, data, pretrained_sources, self.folds, self.repeats)


def recipe_for(
    target: str, classes: str | None, bundle: str | None, overlays: Sequence[str], keys: Mapping[str, Any]
) -> Recipe:
    if name_for(target) == TUMOR.name:
        return Recipe(bundle or TUMOR.name, overlays, keys)
    if bundle == TUMOR.name:
        raise UserError("TumorNet learns from outlines, and no column; give --target tumornet")
    keys = {"target": target, **({"classes": classes} if classes else {}), **keys}
    if bundle:
        return Recipe(bundle, overlays, keys)
    own = [name for name in overlays if name not in ATTENTION.overlays]
    return Recipe(ATTENTION.bundle, [*ATTENTION.overlays, *own], keys)
