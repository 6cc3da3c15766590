"""A trained bundle, loaded: tiles in, probabilities out."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.inferers import Inferer
from torch import nn

from monai_apps.errors import UserError
from monai_apps.files import digest
from monai_apps.inference.stored import INFERENCE_CONFIG, TUMORNET_FOLDER, read_trained, weights_name
from monai_apps.networks.folding import fold_batch_norm
from monai_apps.networks.pretrained import read_weights
from monai_apps.networks.region import lay_out, pick_up
from monai_apps.stats.scores import VARIANT_PREFIX
from monai_apps.transforms.batches import to_device

# Measured: a CPU is fastest while a batch's activations stay in its caches.
CPU_BATCH_PIXELS = 8 * 299**2
GPU_BYTES_PER_PIXEL = 2000
MAX_BATCH = 512


@dataclass(frozen=True)
class Member:
    """The one network of a bundle, or one fold of an ensemble."""

    fold: int | None
    network: nn.Module
    region_network: nn.Module | None


class SlideModel:
    """`network` and `region_network` are patterns: each member gets a copy, with its weights from `bundle_root`.

    `plain` turns off batch-norm folding and half precision.
    """

    def __init__(
        self,
        bundle_root: str | Path,
        network: nn.Module,
        preprocessing: Callable[[torch.Tensor], torch.Tensor],
        inferer: Inferer,
        device: torch.device | str,
        region_network: nn.Module | None = None,
        plain: bool = False,
    ) -> None:
        self.root = Path(bundle_root)
        self.trained = read_trained(self.root)
        self.trained.verify(self.root)
        self.name = self.trained.model
        self.preprocessing = preprocessing
        self.inferer = inferer
        self.device = torch.device(device)
        self.plain = plain
        self.batch_size = fitting_batch(self.device, self.trained.tile_px)
        folds: list[int | None] = [*self.trained.folds] or [None]
        self.members = [
            Member(
                fold,
                self.made_fast(self.loaded(network, "model", fold)),
                None if region_network is None else self.loaded(region_network, "region", fold),
            )
            for fold in folds
        ]
        self.tumornet = load_model(self.root / TUMORNET_FOLDER, device, plain) if self.trained.has_tumornet else None

    def loaded(self, pattern: nn.Module, name: str, fold: int | None) -> nn.Module:
        network, path = copy.deepcopy(pattern), self.root / weights_name(name, fold)
        try:
            network.load_state_dict(read_weights(path))
        except RuntimeError as error:
            raise UserError(f"{path}: not weights of this network; run the bundle's config unchanged") from error
        return network.to(self.device).eval()

    def made_fast(self, network: nn.Module) -> nn.Module:
        if self.plain:
            return network
        shape, generator = (1, 3, self.trained.tile_px, self.trained.tile_px), torch.Generator().manual_seed(0)
        example = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(self.device)
        return fold_batch_norm(network, self.preprocessing(example))

    @property
    def identity(self) -> str:
        config = (self.root / INFERENCE_CONFIG).read_text(encoding="utf-8")
        return digest(self.trained.identity, config, [member.fold for member in self.members], self.plain)

    def only(self, fold: int) -> "SlideModel":
        alone = copy.copy(self)
        alone.members = [member for member in self.members if member.fold == fold]
        return alone

    @torch.inference_mode()
    def encode(self, pixels: np.ndarray) -> torch.Tensor:
        """uint8 (n, px, px, 3) to (n, members, 2 logits and then any features), on the CPU."""
        try:
            tiles = self.preprocessing(to_device(torch.from_numpy(pixels), self.device).permute(0, 3, 1, 2))
            options = {"with_features": True} if self.members[0].region_network else {}
            with torch.autocast(self.device.type, enabled=self.device.type == "cuda" and not self.plain):
                outputs = [self.inferer(tiles, member.network, **options) for member in self.members]
            return torch.stack(outputs, dim=1).cpu().float()
        except torch.OutOfMemoryError:
            if len(pixels) == 1:
                raise
        # Outside the handler, whose traceback would keep the failed batch in memory.
        self.batch_size = max(1, len(pixels) // 2)
        return torch.cat([self.encode(half) for half in np.array_split(pixels, 2)])

    @torch.inference_mode()
    def probabilities(self, cells: np.ndarray, encoded: torch.Tensor) -> dict[str, np.ndarray]:
        """Columns for the tile table: `probability`, and one for each stage and fold of an ensemble."""
        alone = encoded[..., :2].softmax(-1)[..., 1]
        if self.members[0].region_network is None:
            return {"probability": alone.mean(1).numpy()}
        places = torch.tensor(cells.copy(), device=self.device)
        by_fold, in_context = {}, []
        for number, member in enumerate(self.members):
            assert member.region_network is not None
            grid = lay_out(places, encoded[:, number, 2:].to(self.device))
            in_context.append(pick_up(places, member.region_network(grid[None])[0]).softmax(-1)[:, 1].cpu())
            by_fold[f"{VARIANT_PREFIX}fold{member.fold}"] = in_context[-1].numpy()
            by_fold[f"{VARIANT_PREFIX}fold{member.fold}_independent"] = alone[:, number].numpy()
        return {
            "probability": torch.stack(in_context).mean(0).numpy(),
            f"{VARIANT_PREFIX}independent": alone.mean(1).numpy(),
            **by_fold,
        }


def fitting_batch(device: torch.device, tile_px: int) -> int:
    pixels = torch.cuda.mem_get_info(device)[0] / GPU_BYTES_PER_PIXEL if device.type == "cuda" else CPU_BATCH_PIXELS
    return max(1, min(MAX_BATCH, int(pixels / tile_px**2)))


def load_model(root: Path, device: torch.device | str | None = None, plain: bool = False) -> SlideModel:
    """Build `slide_model` from the trained bundle's own inference.yaml."""
    read_trained(root).verify(root)
    if not (root / INFERENCE_CONFIG).is_file():
        raise UserError(f"{root / INFERENCE_CONFIG}: missing; copy the trained bundle again")
    parser = ConfigParser(ConfigParser.load_config_file(root / INFERENCE_CONFIG))
    parser.update({"bundle_root": root, "slide_model#plain": plain} | ({"device": device} if device else {}))
    return parser.get_parsed_content("slide_model")
