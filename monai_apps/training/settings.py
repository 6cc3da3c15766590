"""A training's config, and all that is read from it. Only the keys that its components refer to count."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_apps.base.digests import digest, file_digest
from monai_apps.base.errors import UserError
from monai_apps.bundle.config import Config, is_incidental, needed_by, recipe, trained_config
from monai_apps.bundle.handover import Request, refuse_ignored
from monai_apps.bundle.loading import Parts
from monai_apps.bundle.sharing import without_paths
from monai_apps.training.defaults import with_defaults
from monai_apps.training.tiles import CohortTiles

STEPS = (
    "recipe",
    "tiles",
    "stages",
    "encoder",
    "head_def",
    "familiarity",
    "calibration",
    "run_name",
    "parent_run",
    "title",
)
SHARED_BY_FOLDS = ("cohort", "cache", "finder", "tiles")


def used_by(config: Config) -> Config:
    return needed_by(config, [*STEPS, "output_dir"])


def target_keys(config: Config) -> tuple[str, list[str] | None]:
    """The target's name and classes. TumorNet's recipe has keys for neither."""
    parts = Parts(config)
    return parts["cohort#target"], config.get("classes") and parts["classes"]


@dataclass(frozen=True)
class Settings:
    config: Config
    scripts: Path
    """Where a user's own steps may lie."""

    @classmethod
    def of(cls, request: Request) -> "Settings":
        defaults = recipe(request.config["recipe"])
        if "without_backbone" in request.config:
            defaults = recipe(request.config["recipe"], "foundation.yaml") | defaults
        config = with_defaults({key: value for key, value in request.as_meant(defaults).items() if key != "_meta_"})
        refuse_unused(config, request.options(defaults))
        if config["pretrained"] == "@tumornet" and not config.get("tumornet"):
            raise UserError("no tumornet is given; add --tumornet")
        return cls(config, request.folder.parent / "scripts")

    def parameters(self, parts: Parts) -> dict[str, Any]:
        """For MLflow and the model card."""
        tiles, used = parts["tiles"], used_by(self.config)
        cohort, optimizer = tiles.cohort, used["optimizer"]
        keys = [
            key for key in self.config if key in used and not is_incidental(key) and key not in ("outputs", "head_def")
        ]
        # An expression that starts with a reference calls a method, and so builds a component.
        own = {key: parts[key] for key in keys if not str(used[key]).startswith(("{", "[", "@", "$@"))}
        if cohort.on_tissue:
            own.pop("tumor_cover", None)
        if tiles.imported:
            own |= {"features": str(tiles.imported), "backbone": tiles.imported.encoder or "imported features"}
            own |= {"slides_given_as_features": len(cohort.feature_files)}
        return own | {
            "model": cohort.task.name,
            "classes": ", ".join(cohort.task.classes),
            "pretrained": "frozen" if tiles.imported else cohort.weights_origin,
            "backbone": without_paths(own.get("backbone", type(parts["network_def"]).__name__), "backbone"),
            "optimizer": str(optimizer["_target_"] if isinstance(optimizer, dict) else optimizer).split(".")[-1],
            "tumornet": cohort.tumornet and cohort.tumornet.trained.identity,
            "cohort_digest": cohort.digest,
        }

    def digest(self, tiles: CohortTiles) -> str:
        """Tells one training from another."""
        shaping = {key: value for key, value in used_by(self.config).items() if not is_incidental(key)}
        cohort, frozen = tiles.cohort, tiles.encoder and tiles.encoder.digest
        weights = [
            *map(file_digest, cohort.weights_files),
            *(donor.trained.identity for donor in cohort.pretrained_sources),
        ]
        return digest(shaping, cohort.weights_origin, weights, cohort.digest, frozen)

    def for_fold(self, parts: Parts, fold: int | None) -> Parts:
        """The config anew: its own networks and engines, on the tiles that all folds share."""
        frozen = ("encoder", "network_def", "feature_kind") if parts["tiles"].imported else ()
        shared = {name: parts[name] for name in (*SHARED_BY_FOLDS, *frozen) if name in self.config}
        return Parts(self.config | shared | {"fold": fold})

    def for_inference(self, parts: Parts) -> Config:
        """The trained bundle's config, with all that shapes the tiles on their way to the validation's network."""
        config, tiles = self.config, parts["tiles"]
        sources = {name: config["tiles"][name] for name in ("tiling", "tile_steps")}
        sources |= {
            name: (config["encoder"] or {}).get(name) for name in ("tile_transform", "preprocessing", "inferer")
        }
        carried = {name: config.get(name) if own == f"@{name}" else own for name, own in sources.items()}
        carried["network_def"] = parts["network_def"].stored_config() if tiles.imported else config["network_def"]
        if not tiles.cohort.task.outlined:
            carried["feature_kind"] = tiles.imported and tiles.imported.stored_config()
        carried["head_def"] = config["head_def"]
        source = config | {"outputs": parts["outputs"]}
        trained = trained_config(config["recipe"], source, carried, len(tiles.cohort.folds))
        if tiles.cohort.task.outlined == ("decision" in trained):
            raise UserError("tumornet is no column of labels; to find tumour, train the bundle tumornet")
        try:
            if "cohort" not in trained:
                return json.loads(json.dumps(trained))
        except TypeError as error:
            raise UserError(f"a step that prediction needs cannot be stored ({error}); give it as a config") from error
        raise UserError("a step that prediction needs refers to the training cohort; give it plain values")


def refuse_unused(config: Config, options: Iterable[str]) -> None:
    what = f"this training of {config['recipe']}" + " on the manifest's features" * (config.get("encoder", ...) is None)
    refuse_ignored(config, used_by(config), options, what)
