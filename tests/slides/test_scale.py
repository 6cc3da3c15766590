import pytest
from PIL import Image

from builders import aperio, tissue, write_slide
from monai_apps.errors import SlideError
from monai_apps.slides.grid import Grid, Tiling
from monai_apps.slides.reader import open_slide

PLAIN = {"description": "a plain TIFF"}


@pytest.mark.parametrize(
    "options",
    [
        PLAIN,
        {"description": aperio()},
        PLAIN | {"resolution": (72, 72), "resolutionunit": "INCH"},
        PLAIN | {"resolution": (96, 96), "resolutionunit": "INCH"},
        PLAIN | {"resolution": (20_000, 40_000), "resolutionunit": "CENTIMETER"},
        {"description": aperio(0.05, 20)},
        {"description": aperio(2.5, 40)},
        {"description": aperio(5.0)},
    ],
)
def test_a_missing_or_implausible_scale_fails_until_it_is_given(tmp_path, options):
    path = write_slide(tmp_path / "a.tif", tissue(600, 300), **options)
    with pytest.raises(SlideError, match="mpp column"):
        Grid.over(open_slide(path), Tiling())
    assert Grid.over(open_slide(path, 0.5), Tiling()) == Grid(step=299, cols=2, rows=1)


@pytest.mark.parametrize(
    "options",
    [
        PLAIN | {"resolution": ((10_000_000, 252),) * 2, "resolutionunit": "CENTIMETER"},
        PLAIN | {"resolution": ((25_400_000, 252),) * 2, "resolutionunit": "INCH"},
        {"description": aperio(0.252), "resolution": (72, 72), "resolutionunit": "INCH"},
        {"description": aperio(), "resolution": ((10_000_000, 252),) * 2, "resolutionunit": "CENTIMETER"},
    ],
)
def test_the_scale_is_read_wherever_it_stands(tmp_path, options):
    assert open_slide(write_slide(tmp_path / "a.tif", tissue(300, 300), **options)).mpp == pytest.approx(0.252)


def test_a_20x_label_does_not_size_the_tiles(tmp_path):
    slide = open_slide(write_slide(tmp_path / "a.svs", tissue(1400, 700), description=aperio(0.23, 20)))
    assert Grid.over(slide, Tiling()).step == pytest.approx(650)


def test_a_picture_s_dpi_is_never_its_scale(tmp_path):
    Image.fromarray(tissue(300, 300)).save(tmp_path / "a.png", dpi=(50_800, 50_800))
    with pytest.raises(SlideError, match="mpp"):
        open_slide(tmp_path / "a.png")
