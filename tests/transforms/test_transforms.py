import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as reference
from monai.bundle import ConfigParser

from builders import rectangle, region, tissue, write_imagescope, write_slide
from monai_apps import transforms
from monai_apps.slides.reader import open_slide
from monai_apps.tiling.grid import Tiling
from monai_apps.transforms.augment import turn_hue


@pytest.mark.parametrize("turns", [-0.4, 0.05, 0.2])
def test_hue_is_torchvisions(turns):
    tiles = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(turn_hue(tiles, torch.tensor(turns)), reference.adjust_hue(tiles, turns), atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandFlip(),
        transforms.RandQuarterTurn(),
        transforms.RandCrop(0.75),
        transforms.RandResizedCrop(),
        transforms.RandColorJitter(0.4, 0.4, 0.1, 0.4),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_every_tile_gets_its_own_draw_and_a_seed_repeats_them(transform):
    batch = torch.rand(3, 16, 16).expand(32, -1, -1, -1)
    first, second = (transform.set_random_state(1)(batch) for _ in range(2))
    assert torch.equal(first, second)
    assert len(first.unique(dim=0)) >= 4
    assert 0 <= first.min() <= first.max() <= 1


def test_in_someone_elses_bundle(tmp_path):
    pixels = tissue(640, 384)
    slide = write_slide(tmp_path / "a.svs", pixels, compression="zlib", compressionargs=None)
    outline = write_imagescope(tmp_path / "a.xml", ("tumor", [region(rectangle(0, 0, 256, 384))]))
    size = {"tile_um": 64, "tile_px": 128}
    config = {
        "lister": {"_target_": "monai_apps.transforms.ListTilesd", **size},
        "slide": {"slide": str(slide), "annotation": str(outline)},
        "dataset": {"_target_": "monai_apps.transforms.WSITileDataset", "data": "$@lister(@slide)", **size},
        "loader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 15, "num_workers": 1},
    }
    (batch,) = ConfigParser(config).get_parsed_content("loader")
    assert batch["tumor_fraction"].tolist() == [1, 1, 0, 0, 0] * 3
    assert np.array_equal(batch["image"][8].permute(1, 2, 0), pixels[128:256, 384:512])


def test_the_cache_is_bounded_keyed_by_tiling_and_leaves_no_file(tmp_path):
    slide, tiling = open_slide(write_slide(tmp_path / "a.svs", tissue(512, 512))), Tiling(64, 32)
    cache = transforms.TileCache(tmp_path / "cache", gigabytes=2.5 * 32 * 32 * 3 / 1e9)
    pixels = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    cache.put(slide, tiling, np.array([[0, 0], [1, 0], [2, 0], [3, 0]]), pixels)
    assert np.array_equal(cache.get(slide, tiling, 1, 0), pixels[1])
    assert cache.get(slide, tiling, 2, 0) is None
    assert cache.get(slide, Tiling(128, 32), 1, 0) is None
    assert not list((tmp_path / "cache").iterdir())
