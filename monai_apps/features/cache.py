"""A frozen encoder whose features are kept on disk, so that each tile is encoded once for all folds and runs."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from monai_apps.base.digests import digest
from monai_apps.features.files import READING
from monai_apps.output.ownership import replacing
from monai_apps.runtime.bag import Bag
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.tiling.selection import Tiles

TENSORS = {"logits": "logits", "features": "features", "appearance": "looks"}
"""For each field of a bag, the name of its tensor in a cached file."""


class CachedEncoder(TileEncoder):
    def __init__(self, folder: str, **encoder: Any) -> None:
        super().__init__(**encoder)
        self.folder, self.frozen = Path(folder), encoder["network"]

    @cached_property
    def digest(self) -> str:
        """Of the weights, and of what the steps before them make of fixed tiles."""
        hashed, side = hashlib.sha256(self.frozen.description.encode()), self.tiling.tile_px
        ramps = torch.arange(3 * side**2).remainder(251).view(3, side, side) // torch.tensor([1, 4]).view(2, 1, 1, 1)
        hashed.update(self.prepare(torch.cat([ramps, 255 - ramps]).byte()).cpu().numpy().tobytes())
        return digest(self.frozen.checksum, hashed.hexdigest(), type(self.inferer).__name__, vars(self.inferer))

    def file_of(self, tiles: Tiles) -> Path:
        """The file that `read_bag` opens for these tiles. Outlines and TumorNet choose many of the same ones."""
        tiling, stain = np.array([*vars(self.tiling).values()], float), tiles.stain
        settings = (
            READING,
            self.digest,
            str(self.path.precision),
            tiling.tolist(),
            None if stain is None else stain.tolist(),
        )
        folder, cells = self.folder / digest(settings, tiles.survey.slide.fingerprint()), tiles.cells
        if (path := folder / f"{digest(cells.tolist())}.safetensors").is_file():
            return path
        parts, place = [], [1, tiles.grid.cols]
        for earlier in map(read_bag, sorted(folder.glob("[!.]*.safetensors"))):
            if (wanted := np.isin(earlier.cells @ place, cells @ place)).any():
                parts.append(earlier.rows(wanted))
                cells = cells[~np.isin(cells @ place, earlier.cells @ place)]
        new = super().encode(replace(tiles, cells=cells))
        bag = Bag.joined([*parts, new] if len(new.cells) else parts)
        tensors = {stored: getattr(bag, name) for name, stored in TENSORS.items()}
        tensors["cells"] = torch.tensor(bag.cells).contiguous()
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {"remark": new.remark}))
        return path

    def encode(self, tiles: Tiles) -> Bag:
        return read_bag(self.file_of(tiles))


@dataclass(frozen=True)
class CachedBag:
    path: Path
    count: int

    def __len__(self) -> int:
        return self.count

    def bag(self, some: np.ndarray | None = None) -> Bag:
        """The file is mapped, so that only the rows `some` are read."""
        return read_bag(self.path) if some is None else read_bag(self.path).rows(some)


def read_bag(path: Path) -> Bag:
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(stored) for name, stored in TENSORS.items()}
        return Bag(file.get_tensor("cells").numpy(), remark=file.metadata()["remark"], **tensors)
