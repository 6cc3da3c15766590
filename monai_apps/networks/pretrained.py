"""Weights: from timm's hub, from a file, or from a trained bundle. None of these runs pickled code."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import nn

from monai_apps.base.errors import UserError
from monai_apps.networks.classifier import TileClassifier
from monai_apps.output.ownership import replacing
from monai_apps.tracking.registry import model_folder

Weights = dict[str, torch.Tensor]


def read_weights(path: Path) -> Weights:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True)
        return dict(weights.get("state_dict", weights))
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such weights; check the path") from error
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, AttributeError) as error:
        raise UserError(f"{path}: damaged, or more than plain weights; give a state dict or safetensors") from error


def save_tensors(state: Mapping[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # Through memory, since torch would hide a full disk behind an error of its own.
    torch.save(state, buffer)
    with replacing(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_pretrained(network: nn.Module, pretrained: bool | str, head_only: bool = False) -> nn.Module:
    """Fill all but the final layers. `pretrained` is True (ImageNet), False, a weights file or a trained bundle."""
    if not pretrained:
        return network
    if not isinstance(network, TileClassifier):
        raise UserError("pretrained works only with a TileClassifier; for another network, give --pretrained False")
    weights = donor_weights(network, pretrained)
    own = {key: value for key, value in network.state_dict().items() if not network.is_head(key)}
    fitting = {key: weights[key] for key in own if key in weights and weights[key].shape == own[key].shape}
    optional = ("AuxLogits", "num_batches_tracked")
    if any(key.startswith("backbone.") and not any(word in key for word in optional) for key in own.keys() - fitting):
        raise UserError(f"{pretrained}: these are not weights of {network.name}; give the --backbone that they are for")
    network.load_state_dict(fitting, strict=False)
    if head_only:
        for key, parameter in network.named_parameters():
            parameter.requires_grad = network.is_head(key)
    return network


def donor_weights(network: TileClassifier, pretrained: bool | str) -> Weights:
    if pretrained is True:
        # The published Inception v3 has no auxiliary head, so that starts afresh.
        options = {key: value for key, value in network.options.items() if key != "aux_logits"}
        try:
            weights = timm.create_model(network.name, pretrained=True, **options).state_dict()
        except Exception as error:  # The hub's client raises errors of its own and of its HTTP library.
            raise UserError(
                f"cannot download the weights of {network.name} ({' '.join(str(error).split())[:150]}); "
                "give --pretrained a weights file, or False"
            ) from error
    else:
        path = model_folder(str(pretrained))
        weights = read_weights(path / "models" / "model.pt" if path.is_dir() else path)
    ours = any(key.startswith("backbone.") for key in weights)
    return weights if ours else {f"backbone.{key}": value for key, value in weights.items()}
