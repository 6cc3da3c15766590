import numpy as np
import pytest
import tifffile
from PIL import Image

from builders import glass, tissue, write_slide
from monai_apps.base.errors import NoCall
from monai_apps.slides.glass import Glass, find_glass
from monai_apps.slides.reader import open_slide
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.quality import INK, judge
from monai_apps.tiling.reader import TileReader, list_tiles
from monai_apps.tiling.stain import PIGMENT
from monai_apps.tiling.survey import Survey

TINTS = {
    "yellow": (223, 215, 213),
    "amber": (235, 222, 180),
    "grey": (205, 205, 205),
    "dim": (170, 172, 175),
    "blue": (210, 218, 232),
    "pink": (230, 216, 226),
}
TILING = Tiling(min_focus=0)
RED_PEN = np.array([215, 30, 60]) / 245


def tinted(pixels, colour):
    noise = np.random.default_rng(0).normal(0, 1.5, (*pixels.shape[:2], 1))
    return (pixels * np.divide(colour, 243) + noise).clip(0, 255).round().astype(np.uint8)


def cells_in(folder, pixels):
    survey = Survey(open_slide(write_slide(folder / "a.svs", pixels, shrinks=(1, 2))))
    tiles = list_tiles(survey, TileReader.for_survey(survey, TILING))
    return set(zip(tiles.col, tiles.row, strict=True))


def with_a_gap():
    """Three tiles of tissue in a row; the middle one is 70% glass, in narrow clefts."""
    pixels = glass(2400, 1500)
    pixels[598:897, 598:1495] = tissue(897, 299)
    pixels[598:897, 897:1196][:, np.arange(299) % 30 < 21] = 244
    return pixels


@pytest.mark.parametrize("name", TINTS)
def test_tinted_glass_is_no_tissue_between_pieces_or_inside_them(tmp_path, name):
    assert cells_in(tmp_path, tinted(with_a_gap(), TINTS[name])) == {(2, 2), (4, 2)}


def test_glass_of_two_colours_and_an_unscanned_margin(tmp_path):
    scanned, yellowed_edge = np.full((1500, 2400, 3), 255, np.uint8), with_a_gap()
    scanned[256:1280, 256:1792] = tinted(with_a_gap(), TINTS["yellow"])[256:1280, 256:1792]
    yellowed_edge[:, 1794:] = TINTS["amber"]
    pink = np.where(scanned == 255, 255, tinted(with_a_gap(), TINTS["pink"]))
    assert (
        cells_in(tmp_path, pink) == cells_in(tmp_path, scanned) == cells_in(tmp_path, yellowed_edge) == {(2, 2), (4, 2)}
    )


@pytest.mark.parametrize("name", ["yellow", "grey"])
def test_the_skin_slide_keeps_its_tiles_on_tinted_glass(reference, tmp_path, name):
    pixels = tifffile.imread(reference / "slides/CMU-1-Small-Region.svs")
    assert find_glass(pixels[::2, ::2].copy()) == Glass()
    assert cells_in(tmp_path, tinted(pixels, TINTS[name])) == cells_in(tmp_path, pixels)


def test_a_wide_stroke_of_pale_pen_is_no_glass():
    pixels = with_a_gap()
    pixels[300:598] = (165, 191, 228)
    assert find_glass(pixels) == Glass()


def test_a_blank_tinted_slide_has_no_tissue(tmp_path):
    with pytest.raises(NoCall, match=r"^no tissue found(;|$)"):
        cells_in(tmp_path, tinted(glass(900, 900), TINTS["yellow"]))


@pytest.mark.parametrize("colour", [(20, 140, 110), (25, 25, 30), (120, 120, 120)], ids=["pen", "black", "shadow"])
def test_a_biopsy_beside_much_pen_or_shadow_is_he(tmp_path, colour):
    pixels = glass(3600, 2400)
    pixels[:, 2392:], pixels[299:598, 299:598] = colour, tissue(299, 299)
    assert (1, 1) in cells_in(tmp_path, pixels)


@pytest.fixture(scope="module")
def kather(reference):
    return {
        folder.name: np.array([Image.open(file) for file in sorted(folder.iterdir())])
        for folder in sorted(reference.glob("kather2016/0*"))
    }


def inked(tiles, mpp=0.495):
    return np.array(judge((tile.astype(np.uint8) for tile in tiles), mpp, TILING)) == INK


def test_red_pen_over_tumour_is_left_out_and_blood_and_melanin_are_not(kather):
    assert inked(np.vstack(list(kather.values()))).mean() <= 0.005
    tumor = kather["01_TUMOR"][::5]
    assert inked(tumor * RED_PEN).all()
    debris = kather["05_DEBRIS"]
    blood = debris[np.argsort(np.log(debris[..., 0].mean((1, 2)) / debris[..., 2].mean((1, 2))))[-40:]]
    assert inked(blood).mean() <= 0.1
    for density in (0.8, 1.5, 3):
        assert not inked(tumor * np.exp(-density * PIGMENT)).any()


def test_real_red_pen_is_found(reference):
    over_tissue, beside = (
        np.asarray(Image.open(reference / "artefacts" / name).convert("RGB"))
        for name in ("red_pen_over_tissue.jpg", "tcga-red-pen.png")
    )
    assert inked([over_tissue]).all()
    assert inked([beside[150:300, :150], beside[150:300, 300:450]], 1).tolist() == [True, False]


def test_a_stroke_of_red_pen_is_left_out_and_counted(tmp_path):
    pixels = tissue(1196, 598)
    pixels[:, 350:550] = pixels[:, 350:550] * RED_PEN
    survey = Survey(open_slide(write_slide(tmp_path / "a.svs", pixels)))
    reader = TileReader.for_survey(survey, TILING)
    assert (set(list_tiles(survey, reader).col), reader.remark) == ({0, 2, 3}, "tiles left out: 2 inked")
