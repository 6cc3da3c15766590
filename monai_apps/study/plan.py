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
from monai_apps.cohort.manifest import Case, read_manifest, require_patients
from monai_apps.cohort.seen import CROSSVAL, refuse_copies
from monai_apps.cohort.site_splits import deal_sites
from monai_apps.cohort.splits import deal, draw_folds, strata_of
from monai_apps.results.corrections import outline_of
from monai_apps.tasks.task import TUMOR, Target, name_for
from monai_apps.tiling.selection import TISSUE
from monai_apps.tracking.registry import model_folder
from monai_apps.training.cohort import missing_files, target_in
from monai_apps.training.launch import settings_of
from monai_apps.training.leaks import read_donor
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
    tested: list[Case]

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
        self.target: Target = target_in(self.manifest, *target_keys(self.config))
        if self.target.outlined and self.repeats > 1:
            raise UserError("TumorNet's tiles are not pooled over repeats; run it again with another --seed")
        reading = {key: parts[key] for key in ("mpp", "tumor_label")}
        self.everyone = read_manifest(self.manifest, targets=[self.target], **reading)
        self.cases = [replace(case, split=CROSSVAL) for case in self.everyone if case.has_label(self.target)]
        given, asked = (
            self.config.get("tumornet") and parts["tumornet"],
            bool(self.tumornet.overlays or self.tumornet.keys),
        )
        can = self.config.get("region") == "tumor" and not given and any(case.annotation for case in self.everyone)
        if asked and not can:
            raise UserError("this study trains no TumorNet; leave out --tumornet-overlay and --tumornet-set")
        self.trains_tumornet = can and (asked or not all(case.annotation for case in self.cases))
        inherited = ["quick"] * ("quick" in self.recipe.overlays and not self.tumornet.overlays)
        self.tumornet = replace(
            self.tumornet, overlays=[*inherited, *self.tumornet.overlays], keys=reading | {**self.tumornet.keys}
        )
        self.donor = read_donor(model_folder(given), parts["independent"]) if given else None
        self.refuse_unusable()

    def refuse_unusable(self) -> None:
        require_patients(self.cases)
        on_tissue = self.config.get("region") == TISSUE
        if missing := [problem for case in self.cases for problem in missing_files(case, on_tissue)]:
            raise UserError(f"{self.manifest}: {listed(missing)}")
        refuse_copies(self.cases)
        counts = Counter(self.labels.values())
        for name in ("outlined",) if self.target.outlined else self.target.classes:
            if counts[name] < self.folds:
                raise UserError(
                    f"{self.manifest}: {counts[name]} '{name}' patients cannot fill {self.folds} folds; "
                    "add patients, or lower --folds"
                )
        if self.donor and (seen := {case.patient for case in self.cases if self.donor.seen.split_of(case)}):
            raise UserError(
                f"{self.donor.root} was fitted on {len(seen)} of these patients, which would flatter the study; "
                "leave it out, and each fold trains its own TumorNet on its training patients' outlines"
            )

    @cached_property
    def labels(self) -> dict[str, str]:
        return {case.patient: case.labels.get(self.target.name, "outlined") for case in self.cases}

    @cached_property
    def all_folds(self) -> list[Fold]:
        folds = []
        for repeat in range(self.repeats):
            seed, shares = self.seed + 1000 * repeat, dict.fromkeys(range(self.folds), 1 / self.folds)
            if self.sites_apart:
                own = [replace(case, labels={self.target.name: self.labels[case.patient]}) for case in self.cases]
                dealt = deal_sites(own, shares, seed)
            else:
                dealt = draw_folds(self.labels, self.folds, seed)
            folds += [Fold(repeat, n, [case for case in self.cases if dealt[case.patient] == n]) for n in shares]
        return folds

    def splits_without(self, tested: Sequence[Case]) -> dict[str, str]:
        """`train` or `val` for every other patient. Those with no label may still teach a TumorNet."""
        patients, sites = {"", *(case.patient for case in tested)}, {case.site for case in tested if self.sites_apart}
        others = [case for case in self.everyone if case.patient not in patients and case.site not in sites]
        return deal(strata_of(others), INNER_SHARES, self.seed, {})

    @property
    def digest(self) -> str:
        """The same for the same study, wherever its files lie."""
        configs = [self.config, *([self.tumornet.settings().config] if self.trains_tumornet else [])]
        shaping = [{key: own for key, own in used_by(one).items() if not is_incidental(key)} for one in configs]
        data = [
            (
                case.slide_id,
                case.patient,
                case.site,
                case.labels.get(self.target.name),
                case.scans,
                case.given_mpp,
                outline_of(case),
            )
            for case in sorted(self.everyone, key=lambda case: case.slide_id)
        ]
        donors = [self.donor and self.donor.trained.identity, *(one["pretrained"] for one in configs)]
        return digest(shaping, data, donors, self.folds, self.repeats)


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
