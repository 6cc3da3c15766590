"""Frozen encoders from timm, Hugging Face or a folder."""

import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from monai_apps.base.errors import UserError, require_extra
from monai_apps.networks.export import Traced

SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
UNI2 = {
    "source": "hf-hub:MahmoodLab/UNI2-h",
    "options": SWIGLU
    | {"img_size": 224, "patch_size": 14, "embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 2.66667 * 2}
    | {"init_values": 1e-5, "no_embed_class": True, "reg_tokens": 8, "dynamic_img_size": True},
} | IMAGENET
# From the models' published usage. All want 224 px at 0.5 µm per pixel.
PRESETS: dict[str, dict[str, Any]] = {
    "h-optimus-0": {
        "source": "hf-hub:bioptimus/H-optimus-0",
        "options": {"init_values": 1e-5, "dynamic_img_size": False},
        "mean": [0.707223, 0.578729, 0.703617],
        "std": [0.211883, 0.230117, 0.177517],
    },
    "midnight": {"source": "kaiko-ai/midnight", "mean": [0.5] * 3, "std": [0.5] * 3, "pooling": "class and mean"},
    "uni2": UNI2,
    "uni2-h": UNI2,
    "virchow2": {"source": "hf-hub:paige-ai/Virchow2", "options": SWIGLU} | IMAGENET,
}


class FrozenEncoder(Traced):
    """Takes RGB from 0 to 1 and gives features. `description` is JSON that rebuilds it with no download."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, description: str, tile_px: int, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.description, self.facts = description, json.loads(description)
        self.tile_px = self.example_px = tile_px
        self.backbone = backbone or self.untrained()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.facts[name]).view(3, 1, 1))
        self.requires_grad_(False).eval()
        try:
            self.num_features = self(torch.zeros(1, 3, tile_px, tile_px)).shape[1]
        except (AssertionError, ValueError, RuntimeError) as error:
            raise UserError(f"the encoder does not take tiles of {tile_px} px ({error}); change --tile_px") from error

    def untrained(self) -> nn.Module:
        if "architecture" in self.facts:
            return create_timm(self.facts["architecture"], self.facts["options"])
        transformers = require_extra("transformers", "foundation")
        config = transformers.AutoConfig.for_model(**self.facts["config"])
        return transformers.AutoModel.from_config(config, dtype=torch.float32)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        output = self.backbone((tiles - self.mean) / self.std)
        if not isinstance(output, torch.Tensor):
            prefix = (self.facts["pooling"] != "mean") + getattr(self.backbone.config, "num_register_tokens", 0)
            return pooled(output.last_hidden_state, self.facts["pooling"] or "class", prefix)
        if output.ndim == 4 and getattr(self.backbone, "output_fmt", "") == "NHWC":
            output = output.movedim(-1, 1)
        prefix = getattr(self.backbone, "num_prefix_tokens", 0)
        has_class_token = getattr(self.backbone, "cls_token", None) is not None
        return output if output.ndim == 2 else pooled(output, "class and mean" if has_class_token else "mean", prefix)

    @cached_property
    def checksum(self) -> str:
        """The same wherever, and under whatever name, these weights were loaded."""
        hashed = hashlib.sha256(str((self.tile_px, self.num_features)).encode())
        for tensor in self.state_dict().values():
            hashed.update(tensor.cpu().numpy().tobytes())
        return hashed.hexdigest()[:16]

    def stored_config(self) -> dict[str, Any]:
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
        return {"_target_": "monai_apps.networks.NoEncoder", "width": self.num_features}


def pooled(tokens: torch.Tensor, pooling: str, prefix: int) -> torch.Tensor:
    """`tokens` is a map, or (tiles, tokens, width). The first `prefix` are the class token and registers."""
    if tokens.ndim == 4:
        return tokens.mean((2, 3))
    if pooling == "class and mean":
        return torch.cat([tokens[:, 0], tokens[:, prefix:].mean(1)], 1)
    return tokens[:, 0] if pooling == "class" else tokens[:, prefix:].mean(1)


def load_encoder(backbone: str, tile_px: int, pretrained: bool | str = True) -> FrozenEncoder:
    """`backbone` is a preset, a timm name, a Hugging Face id or a folder. `pretrained` may name a preset's folder."""
    if not pretrained:
        raise UserError("a frozen encoder needs weights; give --pretrained True, or a folder")
    # A preset's hub id or folder gets its settings too: with any others its features would be quietly wrong.
    preset = PRESETS.get(backbone.rstrip("/").rpartition("/")[2].casefold(), {})
    source = backbone if Path(backbone).is_dir() else preset.get("source", backbone)
    source = pretrained if isinstance(pretrained, str) else source
    try:
        if Path(source).is_dir() and "architecture" in json.loads((Path(source) / "config.json").read_bytes()):
            source = f"local-dir:{source}"
        from_timm = source.startswith(("hf-hub:", "local-dir:")) or ("/" not in source and not Path(source).is_dir())
        network, facts = load_timm(source, preset) if from_timm else load_transformer(source, preset)
    except UserError:
        raise
    except Exception as error:  # The hub's client, timm and transformers each raise errors of their own.
        raise UserError(
            f"cannot load the encoder {source} ({' '.join(str(error).split())[:150]}); check the name, log in to "
            "Hugging Face if the model is gated, or give --pretrained a folder with its files"
        ) from error
    return FrozenEncoder(json.dumps(facts), tile_px, network)


def create_timm(name: str, options: dict[str, Any], pretrained: bool = False) -> Any:
    """`options` are JSON, in which a layer can only be named."""
    layers: Any = {"mlp_layer": timm.layers.SwiGLUPacked} if options.get("mlp_layer") == SWIGLU["mlp_layer"] else {}
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **options | layers)


def load_timm(source: str, preset: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    options, (origin, name) = preset.get("options", {}), timm.models.parse_model_name(source)
    network: Any = create_timm(source, options, pretrained=True)
    if origin:
        hub = timm.models._hub
        *_, own = hub.load_model_config_from_hf(name) if origin == "hf-hub" else hub.load_model_config_from_path(name)
        options = {key: value for key, value in own.items() if key != "num_classes"} | options
    config = network.pretrained_cfg
    if config.get("fixed_input_size"):
        options = {"img_size": config["input_size"][-1]} | options
    scaling = {key: preset.get(key, config[key]) for key in ("mean", "std")}
    return network, {"architecture": config["architecture"] if origin else name, "options": options, **scaling}


def load_transformer(source: str, preset: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    transformers = require_extra("transformers", "foundation")
    transformers.utils.logging.disable_progress_bar()
    network = transformers.AutoModel.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
    if not preset:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        preset = {"mean": processor.image_mean, "std": processor.image_std}
    config = {key: value for key, value in json.loads(network.config.to_json_string(False)).items() if key[0] != "_"}
    has_class_token = any(re.search("cls_token|class_embedding", name) for name, _ in network.named_parameters())
    pooling = preset.get("pooling", "class" if has_class_token else "mean")
    return network, {"config": config, "mean": preset["mean"], "std": preset["std"], "pooling": pooling}
