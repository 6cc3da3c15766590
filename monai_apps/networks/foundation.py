"""Frozen encoders from timm, Hugging Face or a folder."""

import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import nn

from monai_apps.base.errors import UserError, one_line, require_extra
from monai_apps.networks.export import Traced
from monai_apps.networks.presets import SWIGLU_OPTIONS, Preset, find_preset


class FrozenEncoder(Traced):
    """Takes RGB from 0 to 1 and gives features.

    `description` is JSON that rebuilds the encoder with no download. It holds `mean` and `std`, and either timm's
    `architecture` and `options`, or transformers' `config` and a `pooling`.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, description: str, tile_px: int, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.description = description
        self.settings = json.loads(description)
        self.tile_px = tile_px
        self.example_px = tile_px
        self.backbone = create_untrained(self.settings) if backbone is None else backbone
        self.register_buffer("mean", torch.tensor(self.settings["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(self.settings["std"]).view(3, 1, 1))
        self.requires_grad_(False).eval()
        try:
            self.num_features = self(torch.zeros(1, 3, tile_px, tile_px)).shape[1]
        except (AssertionError, ValueError, RuntimeError) as error:
            raise UserError(f"the encoder does not take tiles of {tile_px} px ({error})", "change --tile_px") from error

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        output = self.backbone((tiles - self.mean) / self.std)
        if isinstance(output, torch.Tensor):
            return self.pool_timm_output(output)
        return self.pool_transformers_output(output.last_hidden_state)

    def pool_timm_output(self, output: torch.Tensor) -> torch.Tensor:
        """Return one row for each tile. Most timm models have pooled already, but some give tokens or a map."""
        if output.ndim == 2:
            return output
        if output.ndim == 4 and getattr(self.backbone, "output_fmt", "") == "NHWC":
            output = output.movedim(-1, 1)
        has_class_token = getattr(self.backbone, "cls_token", None) is not None
        pooling = "class and mean" if has_class_token else "mean"
        return pool_tokens(output, pooling, prefix_tokens=getattr(self.backbone, "num_prefix_tokens", 0))

    def pool_transformers_output(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return one row for each tile, pooled as the description says."""
        pooling = self.settings["pooling"] or "class"
        class_tokens = 0 if pooling == "mean" else 1
        registers = getattr(self.backbone.config, "num_register_tokens", 0)
        return pool_tokens(tokens, pooling, prefix_tokens=class_tokens + registers)

    @cached_property
    def checksum(self) -> str:
        """A digest of the weights, which is the same wherever and under whatever name they were loaded."""
        hashed = hashlib.sha256(str((self.tile_px, self.num_features)).encode())
        for tensor in self.state_dict().values():
            hashed.update(tensor.cpu().numpy().tobytes())
        return hashed.hexdigest()[:16]

    def stored_config(self) -> dict[str, Any]:
        """Return the config with which a trained bundle rebuilds this encoder."""
        return {
            "_target_": "monai_apps.networks.FrozenEncoder",
            "description": self.description,
            "tile_px": self.tile_px,
        }


class NoEncoder(nn.Module):
    """Stands where the encoder would, in a bundle that takes features made elsewhere."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_features = width
        self.register_buffer("width", torch.tensor(width))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features

    def stored_config(self) -> dict[str, Any]:
        """Return the config with which a trained bundle rebuilds this stand-in."""
        return {"_target_": "monai_apps.networks.NoEncoder", "width": self.num_features}


def pool_tokens(tokens: torch.Tensor, pooling: str, prefix_tokens: int) -> torch.Tensor:
    """Pool a map (tiles, width, rows, cols) or tokens (tiles, tokens, width) into one row for each tile.

    The first `prefix_tokens` are the class token and the registers, which stand for no patch.
    """
    if tokens.ndim == 4:
        return tokens.mean((2, 3))
    if pooling == "class":
        return tokens[:, 0]
    patch_mean = tokens[:, prefix_tokens:].mean(1)
    if pooling == "class and mean":
        return torch.cat([tokens[:, 0], patch_mean], dim=1)
    return patch_mean


class LoadedBackbone(NamedTuple):
    """A backbone with its weights, and the settings that become its encoder's description."""

    network: nn.Module
    settings: dict[str, Any]


def load_encoder(backbone: str, tile_px: int, pretrained: bool | str = True) -> FrozenEncoder:
    """Load a frozen encoder with its published weights.

    `backbone` is a preset, a timm name, a Hugging Face id or a folder. `pretrained` may name a preset's folder.
    """
    if not pretrained:
        raise UserError("a frozen encoder needs weights", "give --pretrained True, or a folder")
    preset = find_preset(backbone)
    if isinstance(pretrained, str):
        source = pretrained
    elif preset and not Path(backbone).is_dir():
        source = preset.source
    else:
        source = backbone
    try:
        if is_timm_folder(source):
            source = f"local-dir:{source}"
        loaded = load_from_timm(source, preset) if is_timm_source(source) else load_from_transformers(source, preset)
    except UserError:
        raise
    except Exception as error:  # The hub's client, timm and transformers each raise errors of their own.
        raise UserError(
            f"cannot load the encoder {source} ({one_line(error, 150)})",
            "check the name, log in to Hugging Face if the model is gated, "
            "or give --pretrained a folder with its files",
        ) from error
    return FrozenEncoder(json.dumps(loaded.settings), tile_px, loaded.network)


def is_timm_folder(source: str) -> bool:
    """Return whether this is a folder in timm's layout. That of transformers has no `architecture` in its config."""
    folder = Path(source)
    return folder.is_dir() and "architecture" in json.loads((folder / "config.json").read_bytes())


def is_timm_source(source: str) -> bool:
    """Return whether the source has one of timm's prefixes, or is a bare name that is no folder."""
    if source.startswith(("hf-hub:", "local-dir:")):
        return True
    return "/" not in source and not Path(source).is_dir()


def load_from_timm(source: str, preset: Preset | None) -> LoadedBackbone:
    """Load a timm model, and collect all that rebuilds it without its hub page or its folder."""
    options = preset.options if preset else {}
    origin, name = timm.models.parse_model_name(source)
    network = create_timm(source, options, pretrained=True)
    published = network.pretrained_cfg
    if origin:
        options = published_options(origin, name) | options
    if published.get("fixed_input_size"):
        options = {"img_size": published["input_size"][-1]} | options
    settings = {
        "architecture": published["architecture"] if origin else name,
        "options": options,
        "mean": preset.mean if preset else published["mean"],
        "std": preset.std if preset else published["std"],
    }
    return LoadedBackbone(network, settings)


def published_options(origin: str, name: str) -> dict[str, Any]:
    """Return the arguments in a timm model's `config.json`, on the hub or in a folder, less its number of classes."""
    hub = timm.models._hub
    load_config = hub.load_model_config_from_hf if origin == "hf-hub" else hub.load_model_config_from_path
    *_, arguments = load_config(name)
    return {key: value for key, value in arguments.items() if key != "num_classes"}


def load_from_transformers(source: str, preset: Preset | None) -> LoadedBackbone:
    """Load a model of transformers, and collect all that rebuilds it. Code from the hub is never run."""
    transformers = require_extra("transformers", "foundation")
    transformers.utils.logging.disable_progress_bar()
    network = transformers.AutoModel.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
    if preset is None:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        preset = Preset(source=source, mean=processor.image_mean, std=processor.image_std)
    full_config = json.loads(network.config.to_json_string(use_diff=False))
    # Private keys hold the path that the model was loaded from.
    config = {key: value for key, value in full_config.items() if not key.startswith("_")}
    has_class_token = any(re.search("cls_token|class_embedding", name) for name, _ in network.named_parameters())
    pooling = preset.pooling or ("class" if has_class_token else "mean")
    return LoadedBackbone(network, {"config": config, "mean": preset.mean, "std": preset.std, "pooling": pooling})


def create_untrained(settings: dict[str, Any]) -> nn.Module:
    """Build the backbone that an encoder's description names, ready for stored weights."""
    if "architecture" in settings:
        return create_timm(settings["architecture"], settings["options"])
    transformers = require_extra("transformers", "foundation")
    config = transformers.AutoConfig.for_model(**settings["config"])
    return transformers.AutoModel.from_config(config, dtype=torch.float32)


def create_timm(name: str, options: dict[str, Any], pretrained: bool = False) -> Any:
    """Return a timm model with no classifier. `options` are JSON, so a layer is given there by its name."""
    arguments = dict(options)
    if options.get("mlp_layer") == SWIGLU_OPTIONS["mlp_layer"]:
        arguments["mlp_layer"] = timm.layers.SwiGLUPacked
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **arguments)
