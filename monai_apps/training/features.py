"""The U-Net's training data: each slide's tile features, laid out on its grid."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from monai.data import Dataset
from torch import nn

from monai_apps.inference import ranks
from monai_apps.inference.model import fitting_batch
from monai_apps.networks.loss import OFF_TUMOR
from monai_apps.networks.region import lay_out
from monai_apps.progress import track
from monai_apps.transforms.batches import to_device
from monai_apps.transforms.wsi import WSITileDataset


class FeatureGrids(Dataset):
    """One item a slide: `image` (features, rows, cols), zero off the tumour, and `label` (rows, cols)."""

    def __init__(
        self,
        tiles: WSITileDataset,
        network: nn.Module,
        preprocessing: Callable[[torch.Tensor], torch.Tensor],
        device: torch.device,
    ) -> None:
        by_slide = defaultdict(list)
        for index, record in enumerate(tiles.data):
            by_slide[record["slide_id"]].append(index)
        batch_size = fitting_batch(torch.device(device), tiles.load.tiling.tile_px)
        network.eval()

        @torch.no_grad()
        def features(indices: list[int]) -> torch.Tensor:
            images = to_device(torch.stack([tile["image"] for tile in tiles.__getitems__(indices)]), device)
            with torch.autocast(images.device.type, enabled=images.is_cuda):
                return network(preprocessing(images), with_features=True)[:, 2:].cpu().float()

        mine, slides = ranks.my_share(list(by_slide.items())), []
        for slide_id, indices in track(mine, len(mine), "Features"):
            batches = [features(indices[start : start + batch_size]) for start in range(0, len(indices), batch_size)]
            places = torch.tensor([[tiles.data[index][key] for key in ("col", "row", "label")] for index in indices])
            slides.append({"slide_id": slide_id, "places": places, "features": torch.cat(batches)})
        super().__init__(ranks.rejoin(slides))

    def _transform(self, index: int) -> dict[str, Any]:
        slide = self.data[index]
        cells, labels = slide["places"].split([2, 1], dim=1)
        return {
            "slide_id": slide["slide_id"],
            "image": lay_out(cells, slide["features"]),
            "label": lay_out(cells, labels, OFF_TUMOR)[0],
        }
