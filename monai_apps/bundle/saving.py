"""Writing a trained bundle, for training, `fuse` and `upgrade`."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import monai
import numpy as np
import torch
import yaml

from monai_apps.base.digests import file_digest
from monai_apps.base.errors import UserError
from monai_apps.bundle import format1
from monai_apps.bundle import trained as stored
from monai_apps.bundle.config import TRAINED_MARK, Config, as_yaml, needed_by, recipe_file
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import AS_TRAINED, FORMAT_VERSION, METADATA, SUMMARY, TUMORNET_FOLDER, Trained
from monai_apps.cohort.seen import SCANS_FILE
from monai_apps.networks import AttentionPool, FrozenEncoder
from monai_apps.networks.pretrained import save_tensors
from monai_apps.output.files import copy_file, write_text
from monai_apps.output.ownership import claim
from monai_apps.pipeline.model import SlideModel

SUMMED = (
    AS_TRAINED,
    "models/[!.]*.pt",
    SCANS_FILE,
    *(f"{folder}/{METADATA}" for folder in (TUMORNET_FOLDER, stored.SEGMENTER_FOLDER)),
)


def write_configs(root: Path, bundle: str, config: Config) -> None:
    """`config` is the whole inference config. The recipe's text is kept for its comments."""
    head, mark, tail = recipe_file(bundle, "inference.yaml").read_text(encoding="utf-8").partition(TRAINED_MARK)
    fixed = yaml.safe_load(head)
    rest = as_yaml({key: value for key, value in config.items() if key not in fixed})
    is_recipes = all(config.get(key) == value for key, value in fixed.items())
    text = f"{head}{mark}{tail.splitlines()[0]}\n\n{rest}" if is_recipes else as_yaml(config)
    write_text(root / stored.INFERENCE_CONFIG, text)
    write_text(root / AS_TRAINED, json.dumps(config, indent=2) + "\n")
    # Where `monai.bundle.load` looks for the network by default.
    write_text(root / "configs/train.json", json.dumps(needed_by(config, ["network_def"]), indent=2) + "\n")
    for file in (recipe_file(bundle, name) for name in ("evaluate.yaml", "logging.conf")):
        if file.is_file():
            copy_file(file, root / "configs" / file.name)


def with_checksums(root: Path, trained: Trained) -> Trained:
    files = sorted(file for pattern in SUMMED for file in root.glob(pattern))
    return replace(trained, checksums={file.relative_to(root).as_posix(): file_digest(file) for file in files})


def write_metadata(root: Path, trained: Trained, model: SlideModel, backbone: str) -> None:
    """This makes the folder a trained bundle. `model` shows what its network takes and gives."""
    metadata, task = json.loads(recipe_file(trained.recipe, "metadata.json").read_bytes()), trained.task
    shapes, parts = metadata["network_data_format"], [Path(backbone).name]
    image, output = shapes["inputs"]["image"], shapes["outputs"]["pred"]
    output |= {"num_channels": len(task.classes), "channel_def": dict(enumerate(task.classes))}
    if model.encoder:
        image["spatial_shape"] = list(model.encoder.example.shape[2:])
    features = {"type": "feature", "format": "embedding", "channel_def": {}}
    if model.encoder and isinstance(network := model.encoder.networks[0], FrozenEncoder):
        output |= features | {"num_channels": network.num_features}
        parts[0] += ", frozen"
    elif model.imported:
        for end in (image, output):
            end |= features | {"num_channels": model.imported.width, "spatial_shape": [], "value_range": []}
        parts[0] = str(model.imported)
    parts += ["an attention head" if isinstance(head, AttentionPool) else "a U-Net" for head in model.scorer.heads[:1]]
    parts += ["a fusion with clinical data"] if trained.fusion else []
    purpose = f"{task.title} ({', '.join(task.classes)}) in H&E slides"
    tiles = f", on tiles of {trained.tile_um:g} µm" if model.encoder else ""
    metadata |= {
        "name": f"melapath {task.name}",
        "task": purpose,
        "description": f"{purpose}{tiles}: {'; then '.join(parts)}. {trained.note}".strip(),
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__,
        "numpy_version": np.__version__,
    }
    write_text(root / METADATA, json.dumps(metadata | {"melapath": asdict(trained)}, indent=2) + "\n")


def copy_parts(model: SlideModel, to: Path) -> Trained:
    """All but the metadata and the summary, in today's format and naming nobody. Returns the metadata to be."""
    root, trained = model.root, model.trained
    replaced = format1.REPLACED if trained.format_version == 1 else ()
    copy_shareable(root, to, leave_out=(METADATA, SUMMARY, TUMORNET_FOLDER, *replaced))
    for name in ("model", "head"):
        if format1.fold_files(root, name, trained.folds):
            save_tensors(model.bundle.weights(name), to / f"models/{name}.pt")
    if trained.has_tumornet:
        copy_bundle(root / TUMORNET_FOLDER, to / TUMORNET_FOLDER)
    write_configs(to, trained.recipe, stored.read_config(root, trained))
    return replace(trained, format_version=FORMAT_VERSION, fusion=trained.fusion and trained.fusion.sealed())


def copy_bundle(root: Path, to: Path) -> None:
    """Without `eval/`, and in today's format."""
    if stored.read_trained(root).format_version == FORMAT_VERSION:
        return copy_shareable(root, to)
    model = load_model(root, "cpu", plain=True)
    trained = with_checksums(to, copy_parts(model, to)).known_as(model.trained.identity)
    write_text(to / SUMMARY, json.dumps(model.bundle.summary, indent=2) + "\n")
    return write_metadata(to, trained, model, model.bundle.summary.get("backbone", "a network"))


def upgrade(root: Path, out: Path) -> str:
    if (version := stored.read_finished(root).format_version) == FORMAT_VERSION:
        return f"{root} has format {version} already, so nothing was written"
    if (out / METADATA).is_file() and stored.read_trained(out).identity != stored.read_trained(root).identity:
        raise UserError(f"{out}: the bundle there would be overwritten; choose another --out")
    with claim(out, [f"{folder}/**" for folder in (*stored.SHAREABLE_FOLDERS, "eval")], stored.bundle_parts([root])):
        for file in (file for file in (root / "eval").rglob("[!.]*") if file.is_file()):
            copy_file(file, out / file.relative_to(root))
        if (root / stored.TRAINING_CONFIG).is_file():  # A record of how it was trained, which today's code cannot run.
            copy_file(root / stored.TRAINING_CONFIG, out / "docs/train.yaml")
        copy_bundle(root, out)
    return f"Trained bundle of format {FORMAT_VERSION}: {out}"
