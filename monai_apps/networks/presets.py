"""The published settings of the foundation models that melapath knows by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
SWIGLU_OPTIONS = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}


@dataclass(frozen=True, kw_only=True)
class Preset:
    """How a model's authors say to load and feed it. Every one wants tiles of 224 px at 0.5 µm per pixel."""

    source: str
    """Its id on the hub. One that starts with "hf-hub:" is loaded by timm, and any other by transformers."""
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments for timm, as JSON. Their order is part of the encoder's description, and so of its digest."""
    pooling: str | None = None
    """For transformers: "class", "mean" or "class and mean". None chooses by whether there is a class token."""


UNI2 = Preset(
    source="hf-hub:MahmoodLab/UNI2-h",
    options={
        **SWIGLU_OPTIONS,
        "img_size": 224,
        "patch_size": 14,
        "embed_dim": 1536,
        "depth": 24,
        "num_heads": 24,
        "mlp_ratio": 2.66667 * 2,
        "init_values": 1e-5,
        "no_embed_class": True,
        "reg_tokens": 8,
        "dynamic_img_size": True,
    },
)
PRESETS = {
    "h-optimus-0": Preset(
        source="hf-hub:bioptimus/H-optimus-0",
        options={"init_values": 1e-5, "dynamic_img_size": False},
        mean=(0.707223, 0.578729, 0.703617),
        std=(0.211883, 0.230117, 0.177517),
    ),
    "midnight": Preset(source="kaiko-ai/midnight", mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), pooling="class and mean"),
    "uni2": UNI2,
    "uni2-h": UNI2,
    "virchow2": Preset(source="hf-hub:paige-ai/Virchow2", options=SWIGLU_OPTIONS),
}


def find_preset(backbone: str) -> Preset | None:
    """Return the preset that a name, a hub id or a folder ends with.

    A preset's hub id or folder must get its settings too: with any others its features would be quietly wrong.
    """
    last_part = backbone.rstrip("/").rpartition("/")[2]
    return PRESETS.get(last_part.casefold())
