from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from builders import GLASS, feature, glass, rectangle, write_qupath, write_slide
from monai_apps.base.errors import NoCall
from monai_apps.bundle.config import read_recipe
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.pipeline.region import TumorRegion
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.normalization import NormalizeStain
from monai_apps.tiling.selection import select_tiles
from monai_apps.tiling.stain import STANDARD_GLASS, STANDARD_STAINS, glass_colour, stain_map
from monai_apps.transforms.stain import RandStain, restain


def normalised(pixels, stain):
    return (
        restain(torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None], stain)[0].permute(1, 2, 0).numpy().astype(int)
    )


def mosaic(reference, label, rows, cols=6):
    index = pd.read_csv(reference / "kather2016/index.csv")
    paths = index.path[index.label == label].sort_values()[: rows * cols]
    tiles = np.stack([Image.open(reference / "kather2016" / path) for path in paths])
    return tiles.reshape(rows, cols, 150, 150, 3).swapaxes(1, 2).reshape(rows * 150, -1, 3)


def stain_of(path, pixels, outline=None, mpp=0.5):
    steps = [*([TumorRegion(0.9)] if outline else []), NormalizeStain()]
    survey = SlideEntry(
        slide=write_slide(path, pixels, mpp, compression="zlib", compressionargs=None), slide_id="a", annotation=outline
    ).survey()
    return select_tiles(survey, Tiling(150 * mpp, 64, min_focus=0), steps).stain


@pytest.mark.parametrize("bundle", ["tumornet", "bap1", "braf"])
def test_the_papers_recipes_do_not_normalise(bundle):
    assert read_recipe(bundle)["stain_normalization"] is False


@pytest.mark.parametrize("scanner", ["3dhistech", "aperio", "leica", "nz2", "nz210"])
def test_every_scanners_glass_comes_out_neutral(reference, tmp_path, scanner):
    pixels = np.asarray(Image.open(reference / f"scanners/{scanner}.png").convert("RGB"))
    gaps = pixels.min(-1) >= np.percentile(pixels.min(-1), 97)
    assert np.median(
        normalised(pixels, stain_of(tmp_path / "a.svs", np.tile(pixels, (2, 2, 1)), mpp=4))[gaps], 0
    ) == pytest.approx([STANDARD_GLASS] * 3, abs=5)


def test_tumour_comes_out_the_same_whatever_lies_beside_it(reference, tmp_path):
    tumor, outline = (
        mosaic(reference, "01_TUMOR", 4),
        write_qupath(tmp_path / "a.json", feature(rectangle(0, 0, 900, 600))),
    )
    slides = [np.vstack([tumor, mosaic(reference, "02_STROMA", rows), glass(900, 150)]) for rows in (1, 16)]
    little, much = (normalised(tumor, stain_of(tmp_path / f"{n}.svs", own, outline)) for n, own in enumerate(slides))
    assert np.abs(little - much).mean() < 1
    little, much = (normalised(tumor, stain_of(tmp_path / f"{n}.svs", own)) for n, own in enumerate(slides))
    assert np.abs(little - much).mean() > 3


def test_a_planted_shift_of_the_stain_and_the_glass_is_undone(reference):
    pixels, tinted = mosaic(reference, "01_TUMOR", 5).clip(max=GLASS), np.array([230, 226, 205])
    shift = np.linalg.inv(STANDARD_STAINS) @ np.diag([0.6, 0.8, 1]) @ STANDARD_STAINS
    shifted = (tinted * np.exp(np.log((pixels + 1) / 245) @ shift)).clip(0, 255).astype(np.uint8)
    first, second = (
        normalised(own.astype(np.uint8), stain_map(own, under)) for own, under in ((pixels, GLASS), (shifted, tinted))
    )
    assert np.abs(first - second).mean() < 0.15 * np.abs(pixels - shifted).mean()


def test_unscanned_white_is_not_the_glass(pixels):
    assert glass_colour(
        np.vstack([pixels * 0.93, np.full((4000, *pixels.shape[1:]), 255)]).astype(np.uint8)
    ) == pytest.approx([227] * 3, abs=3)


def test_too_little_stain_gives_no_call(braf, case, pixels, tmp_path):
    brown = pixels.copy()
    brown[:700] = pixels[:700].min(-1, keepdims=True) * np.array([0.6, 0.45, 0.4])
    outline = write_qupath(tmp_path / "a.json", feature(rectangle(256, 128, 1024, 640)))
    slide = replace(case, slide=write_slide(tmp_path / "a.svs", brown), annotation=outline)
    answer = load_model(braf, stain_normalization=True).predict(slide).answer
    assert (answer.status, answer.reason[:35]) == (NoCall.status, "too little haematoxylin and eosin t")


def test_a_model_that_normalises_is_trained_on_the_tiles_that_it_predicts_on(fit, tiny):
    bundle = fit("braf", **tiny, stain_normalization=True, max_steps=4, learning_rate=0.01, val_tiles_per_slide=None)
    labels = pd.read_csv(tiny["manifest"]).set_index("patient").braf == "mutant"
    losses = [
        -np.log(
            (
                pd.read_csv(bundle / "eval" / row.slide_id / "braf_tiles.csv").probability - (not labels[row.patient])
            ).abs()
        )
        for row in pd.read_csv(bundle / "eval/predictions.csv").query("split == 'val'").itertuples()
    ]
    assert pd.read_csv(bundle / "eval/curves.csv").val_loss.item() == pytest.approx(pd.concat(losses).mean(), abs=1e-4)
    assert load_model(bundle).tile_steps[-1] == NormalizeStain()


def test_augmentation_leaves_white_as_it_is():
    assert RandStain(0.5)(torch.ones(4, 3, 8, 8)).min() > 0.999
