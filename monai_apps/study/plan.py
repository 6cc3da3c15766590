"""What a cross-validation trains, and on whom. Nothing here reads a pixel."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError, listed
from monai_apps.bundle.config import recipe_file
from monai_apps.bundle.loading import Parts
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import require_patients
from monai_apps.cohort.manifest import read_manifest
from monai_apps.cohort.seen import CROSSVAL, refuse_copies
from monai_apps.cohort.site_splits import deal_sites
from monai_apps.cohort.splits import deal, draw_folds, strata_of
from monai_apps.tasks.catalog import TUMOR, name_for
from monai_apps.tasks.task import Task
from monai_apps.tiling.selection import TISSUE_REGION
from monai_apps.tracking.registry import model_folder
from monai_apps.training import release_0_2
from monai_apps.training.cohort import missing_files, task_in
from monai_apps.training.launch import checked_settings
from monai_apps.training.leaks import PretrainedSource, read_source_bundle
from monai_apps.training.settings import TUMOR_REGION, Settings, target_keys

DEFAULT_BUNDLE = "mil"
MIL_AS_OVERLAYS = ("foundation", "ensemble")
"""`braf` with these overlays is the same model as `mil`. So `--overlay 10x`, which `mil` lacks, can still be obeyed."""
SET_BY_THE_STUDY = ("manifest", "output_dir", "target", "classes", "seed", "study_splits", "parent_run", "fold")
"""The keys that `--set` may not give."""
INNER_SHARES = {"train": 0.8, "val": 0.2}
"""How the patients outside a fold are divided for its training."""
MAX_REPEATS = 100
SEED_STEP = 1000
"""From one repeat's seed to the next one's, so that studies with seeds 0 and 1 share no folds."""


@dataclass(frozen=True)
class Recipe:
    """A bundle with overlays and keys, as `melapath train` takes them."""

    bundle: str
    overlays: Sequence[str] = ()
    keys: Mapping[str, Any] = field(default_factory=dict)

    def settings(self, **more_keys: Any) -> Settings:
        return checked_settings(self.bundle, self.overlays, {**self.keys, **more_keys})


@dataclass(frozen=True)
class Fold:
    """The slides that one of a study's trainings never sees, and then scores."""

    repeat: int
    number: int
    tested: list[SlideEntry]

    @property
    def name(self) -> str:
        if self.repeat == 0:
            return f"fold{self.number}"
        return f"repeat{self.repeat}-fold{self.number}"


@dataclass
class Plan:
    """A study's recipe, patients and folds. Making one refuses a study that could not be finished."""

    manifest: Path
    recipe: Recipe
    tumornet_recipe: Recipe
    """The recipe of each fold's own TumorNet, where one is needed."""
    folds: int
    repeats: int
    seed: int

    settings: Settings = field(init=False)
    task: Task = field(init=False)
    sites_apart: bool = field(init=False)
    all_entries: list[SlideEntry] = field(init=False)
    """Every row of the manifest."""
    entries: list[SlideEntry] = field(init=False)
    """The rows that have a label, and so are cross-validated."""
    trains_tumornet: bool = field(init=False)
    given_tumornet: PretrainedSource | None = field(init=False, default=None)
    """A trained TumorNet that serves every fold."""

    def __post_init__(self) -> None:
        if self.folds < 2 or not 1 <= self.repeats <= MAX_REPEATS:
            raise UserError(f"give 2 or more --folds, and 1 to {MAX_REPEATS} --repeats")
        self.settings = self.recipe.settings(manifest=self.manifest, seed=self.seed)
        self.config = self.settings.config
        parts = Parts(self.config)
        self.sites_apart = bool(parts["keep_sites_apart"])
        self.task = task_in(self.manifest, *target_keys(self.config), kind=self.config.get("task"))
        if self.task.finds_tumor and self.repeats > 1:
            raise UserError(
                "TumorNet's tiles are not pooled over repeats",
                "leave out --repeats, and run it again with another --seed",
            )

        reading_keys = {"mpp": parts["mpp"], "tumor_label": parts["tumor_label"]}
        self.all_entries = read_manifest(self.manifest, tasks=[self.task], **reading_keys)
        self.entries = [replace(entry, split=CROSSVAL) for entry in self.all_entries if entry.has_label(self.task)]

        if self.config.get("tumornet") and parts["tumornet"]:
            # `independent` is the user's word that it saw none of these patients, where its bundle cannot tell.
            self.given_tumornet = read_source_bundle(model_folder(parts["tumornet"]), parts["independent"])
        self.trains_tumornet = self.needs_tumornet_in_each_fold()
        self.tumornet_recipe = self.completed_tumornet_recipe(reading_keys)
        self.refuse_unusable()

    def needs_tumornet_in_each_fold(self) -> bool:
        """Tell whether each fold trains a TumorNet: where some slides lack outlines, or where the user asks for it."""
        is_asked_for = bool(self.tumornet_recipe.overlays or self.tumornet_recipe.keys)
        has_outlines = any(entry.annotation for entry in self.all_entries)
        if self.config.get("region") == TUMOR_REGION and has_outlines and not self.given_tumornet:
            return is_asked_for or not all(entry.annotation for entry in self.entries)
        if is_asked_for:
            raise UserError("this study trains no TumorNet", "leave out --tumornet-overlay and --tumornet-set")
        return False

    def completed_tumornet_recipe(self, reading_keys: Mapping[str, Any]) -> Recipe:
        """Return TumorNet's recipe, reading slides as the study does. A quick study gets a quick TumorNet."""
        overlays = self.tumornet_recipe.overlays
        if not overlays and "quick" in self.recipe.overlays:
            overlays = ["quick"]
        return replace(self.tumornet_recipe, overlays=overlays, keys={**reading_keys, **self.tumornet_recipe.keys})

    def refuse_unusable(self) -> None:
        """Refuse missing files, copies of slides, too few patients, and a TumorNet that has seen any of them."""
        require_patients(self.entries)
        on_tissue = self.config.get("region") == TISSUE_REGION
        missing = [problem for entry in self.entries for problem in missing_files(entry, on_tissue)]
        if missing:
            raise UserError(listed(missing), path=self.manifest)
        refuse_copies(self.entries)

        counts = Counter(self.strata.values())
        for name in self.task.required_strata:
            if counts[name] < self.folds:
                cause = f"{counts[name]} '{name}' patients cannot fill {self.folds} folds"
                raise UserError(cause, "add patients, or lower --folds", self.manifest)

        if self.given_tumornet:
            seen = {entry.patient for entry in self.entries if self.given_tumornet.seen.split_of(entry)}
            if seen:
                raise UserError(
                    f"{self.given_tumornet.root} was fitted on {len(seen)} of these patients, "
                    "which would flatter the study",
                    "leave it out, and each fold trains its own TumorNet on its training patients' outlines",
                )

    @cached_property
    def strata(self) -> dict[str, str]:
        """Each patient's group, of which every fold takes an even share. For a label of classes, it is the class."""
        return self.task.patient_strata({entry.patient: entry for entry in self.entries})

    @cached_property
    def all_folds(self) -> list[Fold]:
        """The folds of every repeat."""
        folds = []
        for repeat in range(self.repeats):
            fold_of = self.deal_patients(self.seed + SEED_STEP * repeat)
            for number in range(self.folds):
                tested = [entry for entry in self.entries if fold_of[entry.patient] == number]
                folds.append(Fold(repeat, number, tested))
        return folds

    def deal_patients(self, seed: int) -> dict[str, int]:
        """Return the number of each patient's fold."""
        if not self.sites_apart:
            return draw_folds(self.strata, self.folds, seed)
        # The other labels are left out, so that the sites are balanced on the target alone.
        entries = [replace(entry, labels={self.task.name: self.strata[entry.patient]}) for entry in self.entries]
        equal_shares = dict.fromkeys(range(self.folds), 1 / self.folds)
        return deal_sites(entries, equal_shares, seed)

    def splits_without(self, tested: Sequence[SlideEntry]) -> dict[str, str]:
        """Return `train` or `val` for every patient who is not tested. One with no label may still teach a TumorNet."""
        tested_patients = {entry.patient for entry in tested}
        others = [entry for entry in self.all_entries if entry.patient and entry.patient not in tested_patients]
        if self.sites_apart:
            tested_sites = {entry.site for entry in tested}
            others = [entry for entry in others if entry.site not in tested_sites]
        return deal(strata_of(others, self.task), INNER_SHARES, self.seed, fixed={})

    @property
    def digest(self) -> str:
        """What tells this study from any other. It is the same wherever the study's files lie."""
        configs = [settings.config_digest() for settings in self.all_settings]
        return digest(configs, self.describe_slides(), self.folds, self.repeats)

    def digest_in_0_2(self, trained_roots: Sequence[Path]) -> str | None:
        """Return the digest under which release 0.2.0 would have stored this study, or None if its scripts differ.

        `trained_roots` are the study's finished trainings, each of which holds a copy of the scripts that it ran.
        """
        recipe_root = self.settings.recipe_root
        same_scripts = [release_0_2.has_same_scripts(self.config, recipe_root, root) for root in trained_roots]
        if not trained_roots or not all(same_scripts):
            return None
        return release_0_2.study_digest(
            configs=[settings.config for settings in self.all_settings],
            slides=self.describe_slides(),
            tumornet_identity=self.given_tumornet.trained.identity if self.given_tumornet else None,
            folds=self.folds,
            repeats=self.repeats,
        )

    @cached_property
    def all_settings(self) -> list[Settings]:
        """The settings of the study's model, and then those of its TumorNets if it trains any."""
        if self.trains_tumornet:
            return [self.settings, self.tumornet_recipe.settings()]
        return [self.settings]

    def describe_slides(self) -> list[list[object]]:
        """Return all that the study takes from each row of the manifest. Stored digests hold these, in this order."""
        return [
            [
                entry.slide_id,
                entry.patient,
                entry.site,
                entry.labels.get(self.task.name),
                entry.scans,
                entry.given_mpp,
                entry.outline_digest,
            ]
            for entry in sorted(self.all_entries, key=lambda entry: entry.slide_id)
        ]


def recipe_for(
    target: str, classes: str | None, bundle: str | None, overlays: Sequence[str], keys: Mapping[str, Any]
) -> Recipe:
    """Return the recipe that the options of `melapath crossval` ask for."""
    if name_for(target) == TUMOR.name:
        return Recipe(bundle or TUMOR.name, overlays, keys)
    if bundle == TUMOR.name:
        raise UserError("TumorNet learns from outlines, and no column", "give --target tumornet")
    label_keys = {"target": target}
    if classes:
        label_keys["classes"] = classes
    keys = {**label_keys, **keys}
    if bundle:
        return Recipe(bundle, overlays, keys)
    overlays = [name for name in overlays if name not in MIL_AS_OVERLAYS]
    if any(has_overlay("braf", name) and not has_overlay(DEFAULT_BUNDLE, name) for name in overlays):
        return Recipe("braf", [*MIL_AS_OVERLAYS, *overlays], keys)  # Such as 10x, which only braf has.
    return Recipe(DEFAULT_BUNDLE, overlays, keys)


def has_overlay(bundle: str, name: str) -> bool:
    """Tell whether a shipped bundle has an overlay of this name."""
    return recipe_file(bundle, f"{name}.yaml").is_file()
