"""A frozen encoder's features on disk, so that each tile is encoded once for all folds and runs."""

import hashlib
from dataclasses import fields
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from monai_apps.digests import digest
from monai_apps.inference.encoder import Encoded, TileEncoder
from monai_apps.ownership import replacing
from monai_apps.slides.survey import Survey
from monai_apps.version import code_version


class FeatureCache:
    def __init__(self, encoder: TileEncoder, folder: str) -> None:
        self.encoder = encoder
        self.folder = Path(folder)

    @cached_property
    def weights_digest(self) -> str:
        """Of the networks, and of what the preprocessing makes of a fixed tile."""
        hashed, side = hashlib.sha256(), self.encoder.tiling.tile_px
        for network in self.encoder.networks:
            hashed.update(getattr(network, "description", "").encode())
            for tensor in network.state_dict().values():
                hashed.update(tensor.cpu().numpy().tobytes())
        ramp = torch.arange(3 * side**2).remainder(251).byte().view(1, 3, side, side)
        hashed.update(self.encoder.preprocessing(ramp).numpy().tobytes())
        return hashed.hexdigest()

    def file_of(self, survey: Survey, cells: np.ndarray) -> Path:
        """The file that `read_encoded` opens for these cells. Outlines and TumorNet choose many of the same ones."""
        encoder = self.encoder
        settings = (
            self.weights_digest,
            vars(encoder.tiling),
            encoder.stain_normalization,
            encoder.half,
            code_version(),
        )
        folder = self.folder / digest(settings, survey.slide.fingerprint())
        path = folder / f"{digest(cells.tolist())}.safetensors"
        if path.is_file():
            return path
        parts, reader, stain = [], encoder.reader(survey), encoder.stain_map(survey)
        place = [1, reader.grid.cols]
        for file in sorted(folder.glob("[!.]*.safetensors")):
            earlier = read_encoded(file)[0]
            if (wanted := np.isin(earlier.cells @ place, cells @ place)).any():
                parts.append(earlier.rows(wanted))
                cells = cells[~np.isin(cells @ place, earlier.cells @ place)]
        parts += encoder.over_tiles(lambda own, tiles: encoder.encode(own, tiles, stain), reader, cells)
        encoded = Encoded.joined(parts)
        encoded = encoded.rows(np.argsort(encoded.cells @ place))
        tensors = vars(encoded) | {"cells": torch.tensor(np.ascontiguousarray(encoded.cells))}
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {"remark": reader.remark}))
        return path


def read_encoded(path: Path) -> tuple[Encoded, str]:
    """With the reader's remark."""
    with safetensors.safe_open(path, "pt") as file:
        cells, *tensors = (file.get_tensor(field.name) for field in fields(Encoded))
        return Encoded(cells.numpy(), *tensors), file.metadata()["remark"]
