"""Frozen encoders from timm, Hugging Face or a folder."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from monai_apps.errors import UserError, require_extra
from monai_apps.networks.export import Traced

# From the models' published usage. Both want 224 px at 0.5 µm per pixel.
PRESETS: dict[str, dict[str, Any]] = {
    "h-optimus-0": {
        "source": "hf-hub:bioptimus/H-optimus-0",
        "options": {"init_values": 1e-5, "dynamic_img_size": False},
        "mean": [0.707223, 0.578729, 0.703617],
        "std": [0.211883, 0.230117, 0.177517],
    },
    "midnight": {"source": "kaiko-ai/midnight", "mean": [0.5] * 3, "std": [0.5] * 3, "pooling": "class and mean"},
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
            return timm.create_model(self.facts["architecture"], num_classes=0, **self.facts["options"])
        transformers = require_extra("transformers", "foundation")
        config = transformers.AutoConfig.for_model(**self.facts["config"])
        return transformers.AutoModel.from_config(config, dtype=torch.float32)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        output = self.backbone((tiles - self.mean) / self.std)
        if isinstance(output, torch.Tensor):
            return output
        tokens = output.last_hidden_state
        if tokens.ndim == 4:
            return tokens.mean((2, 3))
        if self.facts["pooling"] == "class and mean":
            return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
        return tokens[:, 0]

    def stored_config(self) -> dict[str, Any]:
        return {
            "_target_": "monai_apps.networks.FrozenEncoder",
            "description": self.description,
            "tile_px": self.tile_px,
        }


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


def load_timm(source: str, preset: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    options, (origin, name) = preset.get("options", {}), timm.models.parse_model_name(source)
    network: Any = timm.create_model(source, pretrained=True, num_classes=0, **options)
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
    return network, {"config": config, "mean": preset["mean"], "std": preset["std"], "pooling": preset.get("pooling")}
