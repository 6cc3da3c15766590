"""The format of a trained bundle. What is written here must open in every later version."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from monai_apps.digests import digest, file_digest
from monai_apps.errors import UserError, remarks
from monai_apps.files import write_text
from monai_apps.reports.prediction import SYNTHETIC_NOTE
from monai_apps.slides.decoders import ICC_POLICY
from monai_apps.slides.grid import Tiling
from monai_apps.stats.calibration import Calibration
from monai_apps.stats.chance import chance_caution
from monai_apps.stats.fusion import Fusion

FORMAT_VERSION = 2
METADATA = "configs/metadata.json"
INFERENCE_CONFIG = "configs/inference.yaml"
TRAINING_CONFIG = "configs/train.yaml"
SUMMARY = "docs/summary.json"
TUMORNET_FOLDER = "models/tumornet"
SHAREABLE_FOLDERS = ("configs", "models", "docs")
"""All but `eval`, which names patients."""
TRAINED_IDS = ("network_def", "head_def", "preprocessing")
"""The ids of `inference.yaml` that must be as they were in training."""
FORMAT_1_CAUTION = (
    "this older model may favour whichever class was commoner in training; train it again, into a new folder"
)


def shipped(folder: str) -> Path:
    """`bundles` or `mlflow`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def recipe_folder(model: str) -> Path:
    """The untrained bundle."""
    return shipped("bundles") / model


def weights_name(network: str, fold: int | None) -> str:
    return f"models/{network}.pt" if fold is None else f"models/fold{fold}/{network}.pt"


@dataclass(frozen=True, kw_only=True)
class Trained:
    """The `melapath` section of a trained bundle's metadata.json."""

    format_version: int = FORMAT_VERSION
    model: str
    tile_um: float
    tile_px: int
    max_background: float
    min_focus: float
    stain_normalization: bool
    icc_profile: str = ICC_POLICY
    threshold: float
    tumor_cover: float | None
    calibration: Calibration | None = None
    fusion: Fusion | None = None
    folds: list[int]
    has_tumornet: bool
    synthetic: bool
    checksums: dict[str, str]
    """SHA-256 of each weights file, and of the metadata of the TumorNet inside."""
    settings_digest: str
    code_version: str
    mlflow_run: str

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile_um, self.tile_px, self.max_background, self.min_focus)

    @property
    def note(self) -> str:
        return SYNTHETIC_NOTE if self.synthetic else ""

    @property
    def identity(self) -> str:
        return digest(self.section())

    @property
    def version(self) -> str:
        return self.identity[:8]

    def section(self) -> dict[str, Any]:
        section = asdict(self)
        if self.calibration:
            del section["calibration"]["threshold"]
        return section

    def write(self, root: Path, metadata: dict[str, Any]) -> None:
        write_text(root / METADATA, json.dumps(metadata | {"melapath": self.section()}, indent=2) + "\n")

    def verify(self, root: Path) -> None:
        for name, checksum in self.checksums.items():
            if not (root / name).is_file() or file_digest(root / name) != checksum:
                raise UserError(f"{root / name}: missing or damaged; copy the trained bundle again")
        if self.has_tumornet:
            read_trained(root / TUMORNET_FOLDER).verify(root / TUMORNET_FOLDER)


def read_trained(root: Path) -> Trained:
    try:
        section = json.loads((root / METADATA).read_bytes()).get("melapath")
        if section is None:
            raise UserError(f"{root}: this bundle is not trained; give the output_dir of a training")
        if section["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{root}: a bundle of format {section['format_version']}, and this melapath reads up to "
                f"{FORMAT_VERSION}; upgrade melapath"
            )
        parts: dict[str, Any] = {"calibration": partial(Calibration, threshold=section["threshold"]), "fusion": Fusion}
        return Trained(**section | {key: kind(**section[key]) for key, kind in parts.items() if section[key]})
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"{root}: not a trained bundle (no {METADATA}); give the output_dir of a training") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{root / METADATA}: damaged; copy the trained bundle again") from error


def read_finished(root: Path) -> Trained:
    """A bundle that is fit to leave this machine."""
    trained = read_trained(root)
    trained.verify(root)
    if not (root / SUMMARY).is_file():
        raise UserError(f"{root}: its training has not finished; run the training command again")
    return trained


def read_summary(root: Path) -> dict[str, Any]:
    return json.loads((root / SUMMARY).read_bytes()) if (root / SUMMARY).is_file() else {}


def read_facts(root: Path) -> dict[str, Any]:
    """What a slide's report says about the model."""
    trained = read_trained(root)
    version = f"{trained.version} (melapath {trained.code_version})"
    return read_summary(root) | {"version": version, "tile_um": trained.tile_um}


def caution_of(root: Path, trained: Trained) -> str:
    """What must stand beside each call."""
    if trained.calibration is None:
        return ""
    chance = chance_caution(read_summary(root).get("results", []))
    return remarks(chance, FORMAT_1_CAUTION if trained.format_version == 1 else "")


def bundle_parts(roots: Iterable[Path]) -> list[Path]:
    """Bundles as a command's input. Other folders may lie beside these."""
    return [root / name for root in roots for name in (*SHAREABLE_FOLDERS, "eval")]


def references(config: Any) -> set[str]:
    """The top-level ids that a piece of config refers to."""
    return set(re.findall(r"@(\w+)", repr(config)))


def trained_part(config: dict[str, Any]) -> dict[str, Any]:
    """The `TRAINED_IDS` of a config, with all that they refer to."""
    keys = set(TRAINED_IDS) & set(config)
    while more := (references([config[key] for key in keys]) & set(config)) - keys:
        keys |= more
    return {key: value for key, value in config.items() if key in keys}
