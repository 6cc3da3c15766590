"""The format of a trained bundle. What is written here must open in every later version."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from monai_apps.base.digests import digest, file_digest
from monai_apps.base.errors import UserError, remarks
from monai_apps.bundle import format1
from monai_apps.bundle.config import NUCLEI, Config, shipped
from monai_apps.evaluation.chance import chance_caution
from monai_apps.results.prediction import SYNTHETIC_NOTE
from monai_apps.slides.formats.decoders import ICC_POLICY
from monai_apps.stats.calibration import Calibration
from monai_apps.stats.class_calibration import ClassCalibration, Rule
from monai_apps.stats.fusion import Fusion
from monai_apps.tasks.task import Task, task_named
from monai_apps.tracking.registry import model_folder

FORMAT_VERSION = 2
METADATA = "configs/metadata.json"
INFERENCE_CONFIG = "configs/inference.yaml"
AS_TRAINED = "configs/inference.json"
"""The inference config as training left it, whatever is done to the YAML. `monai.bundle.load` reads only JSON."""
TRAINING_CONFIG = "configs/train.yaml"
SUMMARY = "docs/summary.json"
TUMORNET_FOLDER = "models/tumornet"
SEGMENTER_FOLDER = "models/segmenter"
"""In a fused bundle. With none, its nuclei are those of the paper's recipe."""
WRITTEN_FOLDERS = ("configs", "models", "docs")
SHAREABLE_FOLDERS = (*WRITTEN_FOLDERS, "scripts")
"""All but `eval`, which names patients. `scripts` holds a user's own steps."""


@dataclass(frozen=True, kw_only=True)
class Trained:
    """What training found: the `melapath` section of a trained bundle's metadata.json."""

    format_version: int = FORMAT_VERSION
    recipe: str
    model: str
    classes: list[str]
    tile_um: float | None
    tile_px: int | None
    """None for a model on imported features, as is `tile_um` if they do not state it."""
    icc_profile: str = ICC_POLICY
    threshold: float | None
    calibration: Rule | None = None
    fusion: Fusion | None = None
    folds: list[int]
    has_tumornet: bool
    synthetic: bool
    caution: str = ""
    checksums: dict[str, str] = field(default_factory=dict)
    """SHA-256 of each file that prediction needs as training left it."""
    settings_digest: str
    code_version: str
    mlflow_run: str
    formerly: dict[str, str] = field(default_factory=dict)
    """From the digest of all this to the identity in an earlier format, under which results are stored."""

    @property
    def task(self) -> Task:
        return task_named(self.model, self.classes)

    @property
    def note(self) -> str:
        return SYNTHETIC_NOTE if self.synthetic else ""

    @property
    def has_segmenter(self) -> bool:
        return f"{SEGMENTER_FOLDER}/{METADATA}" in self.checksums

    @property
    def identity(self) -> str:
        own = digest(asdict(self) | {"formerly": {}})
        return self.formerly.get(own, own)

    @property
    def version(self) -> str:
        return self.identity[:8]

    def known_as(self, identity: str) -> "Trained":
        return replace(self, formerly={replace(self, formerly={}).identity: identity})

    def verify(self, root: Path) -> None:
        for name, checksum in self.checksums.items():
            if not (root / name).is_file() or file_digest(root / name) != checksum:
                raise UserError(f"{root / name}: missing or damaged; copy the trained bundle again")
        for folder in [TUMORNET_FOLDER] * self.has_tumornet + [SEGMENTER_FOLDER] * self.has_segmenter:
            read_trained(root / folder).verify(root / folder)


def read_trained(root: Path) -> Trained:
    try:
        stored = json.loads((root / METADATA).read_bytes()).get("melapath")
        if stored is None:
            raise UserError(f"{root}: this bundle is not trained; give the output_dir of a training")
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{root}: of format {version}, and this melapath reads up to {FORMAT_VERSION}; upgrade melapath"
            )
        section = format1.section(stored) if version == 1 else stored
        parts = {"calibration": Calibration if len(section["classes"]) == 2 else ClassCalibration, "fusion": Fusion}
        trained = Trained(**section | {key: kind(**section[key]) for key, kind in parts.items() if section[key]})
        return trained.known_as(digest(stored)) if version == 1 else trained
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"{root}: not a trained bundle (no {METADATA}); give the output_dir of a training") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{root / METADATA}: damaged; copy the trained bundle again") from error


def refuse_segmenter(root: Path, trained: Trained) -> None:
    if trained.recipe == NUCLEI:
        raise UserError(f"{root}: this bundle finds nuclei; give it to melapath nuclei as --segmenter")


def segmenter_folder(model: str | None) -> Path:
    """With None, the shipped one."""
    root = model_folder(model) if model else shipped("models") / NUCLEI
    if (recipe := read_trained(root).recipe) != NUCLEI:
        raise UserError(f"{root}: a {recipe} bundle, which finds no nuclei; give a trained nuclei bundle")
    return root


def read_finished(root: Path) -> Trained:
    """A bundle that is fit to leave this machine."""
    trained = read_trained(root)
    trained.verify(root)
    if not (root / SUMMARY).is_file():
        raise UserError(f"{root}: its training has not finished; run the training command again")
    return trained


def read_config(root: Path, trained: Trained, name: str = INFERENCE_CONFIG) -> Config:
    path = root / (INFERENCE_CONFIG if trained.format_version == 1 else name)
    try:
        config = dict((json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes()))
    except FileNotFoundError as error:
        raise UserError(f"{path}: missing; copy the trained bundle again") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{path}: cannot be read ({' '.join(str(error).split())}); correct it") from error
    if trained.format_version == 1:
        return format1.config(config, json.loads((root / METADATA).read_bytes())["melapath"])
    return config


def read_summary(root: Path) -> dict[str, Any]:
    summary = json.loads((root / SUMMARY).read_bytes()) if (root / SUMMARY).is_file() else {}
    return format1.summary(summary) if summary and read_trained(root).format_version == 1 else summary


def caution_of(trained: Trained, summary: dict[str, Any]) -> str:
    """What must stand beside each call."""
    return "" if trained.task.outlined else remarks(chance_caution(summary.get("results", [])), trained.caution)


def bundle_parts(roots: Iterable[Path]) -> list[Path]:
    """Bundles as a command's input. Other folders may lie beside these."""
    return [root / name for root in roots for name in (*SHAREABLE_FOLDERS, "eval")]
