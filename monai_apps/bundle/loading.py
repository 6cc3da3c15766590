"""A trained bundle, opened: its config built into components, with their weights."""

import importlib
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import nn

from monai_apps.base.digests import digest, file_digest
from monai_apps.base.errors import UserError, causes, unwrapped
from monai_apps.base.progress import doing
from monai_apps.bundle import format1
from monai_apps.bundle.config import Config, mapped, needed_by, texts_in
from monai_apps.bundle.trained import (
    AS_TRAINED,
    INFERENCE_CONFIG,
    TUMORNET_FOLDER,
    Trained,
    read_config,
    read_summary,
    read_trained,
    refuse_segmenter,
)
from monai_apps.networks.export import joined_weights
from monai_apps.networks.pretrained import Weights, read_weights
from monai_apps.runtime.devices import usable

LIBRARIES = ("monai_apps", "monai", "torch", "torchvision", "timm")


class Parts:
    """Builds the ids of a config, each once."""

    def __init__(self, config: Config) -> None:
        self.parser = ConfigParser(mapped(config, lambda leaf: leaf))

    def __getitem__(self, name: str) -> Any:
        with unwrapped():
            return self.parser.get_parsed_content(name)


def expanded(config: Config) -> Config:
    """With its macros filled in, as MONAI runs it."""
    parser = Parts(config).parser
    parser.resolve_macro_and_relative_ids()
    return parser.get()


@dataclass
class Bundle:
    root: Path
    trained: Trained
    settings: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The digest of the config that runs. Where that is not known, no result is ever reused."""
    changed: list[str] = field(default_factory=list)
    """The ids that shape an answer, and are not as they were in training."""

    def __post_init__(self) -> None:
        self.trained.verify(self.root)
        self.summary = read_summary(self.root)

    def weights(self, name: str) -> Weights:
        if self.trained.format_version == 1 and (files := format1.fold_files(self.root, name, self.trained.folds)):
            return joined_weights(list(map(read_weights, files)))
        return read_weights(self.root / f"models/{name}.pt")

    def load(self, network: nn.Module | None, name: str) -> nn.Module | None:
        try:
            if network is not None:
                network.load_state_dict(self.weights(name))
        except RuntimeError as error:
            raise UserError(
                f"{self.root}: {name}.pt does not fit this network; leave the network as trained"
            ) from error
        return network

    def tumornet(self, device: torch.device, plain: bool = False) -> Any:
        return load_model(self.root / TUMORNET_FOLDER, device, plain=plain) if self.trained.has_tumornet else None


def open_bundle(root: str | Path | None) -> Bundle:
    """For a program that builds the config's ids itself."""
    if root is None:
        raise UserError("no bundle_root is given; set it to the trained bundle's folder")
    return Bundle(Path(root), read_trained(Path(root)))


def own_code(config: Config) -> list[str]:
    """Digests of the modules that hold a user's own steps."""
    names = {text.rpartition(".")[0] for text in texts_in(config)} & sys.modules.keys()
    files = [
        getattr(sys.modules[name], "__file__", None) for name in sorted(names) if name.split(".")[0] not in LIBRARIES
    ]
    return [file_digest(Path(file)) for file in files if file]


@contextmanager
def with_scripts(root: Path) -> Iterator[None]:
    """MONAI's place for a bundle's own code. Every bundle's has the same name, so none may stay imported."""

    def forget() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "scripts"}

    earlier = forget()
    sys.path.insert(0, str(root.absolute()))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(root.absolute()))
        forget()
        sys.modules.update(earlier)


def build(root: Path, trained: Trained, config: Config) -> Parts:
    """With `slide_model` built, and its bundle told what ran."""
    config, given = expanded(config), ("bundle", "device")
    ours, theirs = (
        needed_by(own, ["slide_model"], (*given, "writers", "plain"))
        for own in (config, expanded(read_config(root, trained, AS_TRAINED)))
    )
    bundle = Bundle(root, trained, changed=[key for key in ours if digest(ours[key]) != digest(theirs.get(key))])
    parts = Parts(config | {"bundle": bundle, "bundle_root": root})
    with with_scripts(root):
        try:
            parts["slide_model"]
        except (RuntimeError, ImportError, KeyError, ValueError) as error:
            cause = " ".join(str([*causes(error)][-1]).split())[:300]
            raise UserError(f"{root / INFERENCE_CONFIG}: a step cannot be built ({cause}); correct it") from error
        settings = needed_by(config, ["slide_model"], given)
        bundle.settings = digest(settings, own_code(settings))
    return parts


def load_model(root: Path, device: torch.device | str | None = None, trained: Trained | None = None, **ids: Any) -> Any:
    """The `slide_model` of a bundle's own inference.yaml. Training passes `trained` before it has written it."""
    refuse_segmenter(root, trained := trained or read_trained(root))
    return built_model(root, device, trained, ids)


def load_segmenter(root: Path, device: torch.device | str | None = None) -> Any:
    return built_model(root, device, read_trained(root), {})


def built_model(root: Path, device: torch.device | str | None, trained: Trained, ids: Config) -> Any:
    with doing(f"Loading {root}"):
        config = read_config(root, trained) | ids | ({"device": usable(device)} if device else {})
        return build(root, trained, config)["slide_model"]
