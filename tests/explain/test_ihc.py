import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import mannwhitneyu

from builders import feature, rectangle, region, write_imagescope, write_qupath, write_slide
from monai_apps.base.errors import SlideError
from monai_apps.cohort.manifest import read_manifest
from monai_apps.explain.registration import register
from monai_apps.outlines.files import read_outlines
from monai_apps.outlines.regions import read_stained
from monai_apps.output.files import write_text
from monai_apps.output.ownership import claim
from monai_apps.slides.reader import open_slide

# The H&E picture, the IHC picture, the landmarks' scale, and the median error of the best affine fit.
PAIRS = {
    "kidney": ("rat_kidney/Rat-Kidney_HE", "rat_kidney/Rat-Kidney_PanCytokeratin", 1, 3.5),
    "lung": ("lung/He", "lung/CD31-3", 0.1, 6.9),
}


def turned(image, points, angle, mirrored):
    if mirrored:
        image, points = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), points * [-1, 1] + [image.width, 0]
    result = image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    moved = (points - np.divide(image.size, 2)) @ [1, 1j] * np.exp(-1j * np.radians(angle))
    return result, np.column_stack([moved.real, moved.imag]) + np.divide(result.size, 2)


@pytest.mark.parametrize(("pair", "angle", "mirrored"), [("kidney", 203, True), ("lung", 117, False)])
def test_real_sections_are_aligned_at_any_rotation(melapath, reference, tmp_path, pair, angle, mirrored):
    he, ihc, scale, best = PAIRS[pair]
    folder = reference / "registration"
    targets, marks = (pd.read_csv(folder / f"{name}.csv")[["X", "Y"]].to_numpy()[:69] * scale for name in (he, ihc))
    image, marks = turned(Image.open(folder / f"{ihc}.jpg"), marks, angle, mirrored)
    image.save(tmp_path / "ihc.png", compress_level=1)
    drawn = write_qupath(
        tmp_path / "a.geojson", *(feature(rectangle(x - 3, y - 3, x + 3, y + 3)) for x, y in marks.tolist())
    )
    result = melapath(
        "register", folder / f"{he}.jpg", tmp_path / "ihc.png", "--annotation", drawn, "--mpp", 5, "--out", tmp_path
    )
    assert (result.status, "mirrored" in result.out) == (0, mirrored)
    carried = [outline.shape.centroid.coords[0] for outline in read_outlines(tmp_path / "annotation.geojson").areas]
    assert np.median(np.linalg.norm(carried - targets, axis=1)) <= 1.5 * best
    assert (tmp_path / "checkerboard.png").is_file()


def test_sections_of_two_organs_fail_and_leave_no_outlines(melapath, reference, tmp_path):
    with claim(tmp_path):
        write_text(tmp_path / "annotation.geojson", "an earlier result")
    drawn = write_qupath(tmp_path / "a.geojson", feature(rectangle(200, 200, 400, 400)))
    slides = [reference / f"registration/{name}.jpg" for name in (PAIRS["lung"][0], PAIRS["kidney"][1])]
    result = melapath("register", *slides, "--annotation", drawn, "--mpp", 5, "--ihc-mpp", 4, "--out", tmp_path)
    assert (result.status, "no alignment found" in result.err) == (1, True)
    assert not (tmp_path / "annotation.geojson").exists()


@pytest.mark.parametrize("pair", PAIRS)
def test_a_pale_patchy_torn_section_is_aligned_and_its_other_half_is_not(reference, tmp_path, pair):
    he, ihc, scale, best = PAIRS[pair]
    folder = reference / "registration"
    targets, marks = (pd.read_csv(folder / f"{name}.csv")[["X", "Y"]].to_numpy()[:69] * scale for name in (he, ihc))
    fixed, moving = (Image.open(folder / f"{name}.jpg") for name in (he, ihc))
    rows, cols = np.indices(moving.size[::-1]) / moving.width
    strength = (0.4 + 0.25 * np.sin(9 * rows) * np.sin(7 * cols)) * (cols + rows < 1)
    spoilt = 245 * (np.asarray(moving).clip(1) / 245) ** strength[..., None]
    image, marks = turned(Image.fromarray(spoilt.astype(np.uint8)), marks, 90, False)
    halves = (
        fixed.crop((0, 0, fixed.width // 2 - 30, fixed.height)),
        moving.crop((moving.width // 2 + 30, 0, *moving.size)),
    )
    slides = [
        open_slide(write_slide(tmp_path / f"{n}.svs", np.asarray(one), 5))
        for n, one in enumerate([fixed, image, *halves])
    ]
    carried = np.column_stack([marks, np.ones(69)]) @ register(*slides[:2]).ihc_to_he[:2].T
    assert np.median(np.linalg.norm(carried - targets, axis=1)) <= 1.5 * best
    with pytest.raises(SlideError, match="no alignment found"):
        register(*slides[2:])


def test_the_stained_area_is_never_guessed(tmp_path):
    layers = [
        (name, [region(rectangle(0, 0, side, side))]) for name, side in (("Tumor", 9), ("VE1", 2), ("necrosis", 3))
    ]
    assert read_stained(write_imagescope(tmp_path / "a.xml", *layers[:2]), None).shape.area == 4
    with pytest.raises(SlideError, match="--stain-label"):
        read_stained(write_imagescope(tmp_path / "a.xml", *layers), None)


def test_a_planted_mutant_clone_scores_higher_with_and_without_registration(
    melapath, braf, cohort, pixels, case, tmp_path
):
    """The slide's top half is a mutant patient's tumour, and its bottom half a wild-type one's."""
    other = next(
        one for one in read_manifest(cohort)[16:] if one.labels["braf"] == "wildtype" and one.site == case.site
    )
    mixed = np.vstack([pixels[:512], np.asarray(Image.open(other.slide))[512:]])
    for name in ("drawn", "registered", "unstained"):
        write_slide(tmp_path / f"{name}.svs", mixed)
    top = np.array(rectangle(0, 0, 1280, 512))
    image, corners = turned(Image.fromarray(mixed[..., [0, 2, 1]]), top, 90, True)
    write_slide(tmp_path / "ihc.svs", np.asarray(image.reduce(2)), mpp=1)
    write_qupath(tmp_path / "he.json", feature(top.tolist(), name="VE1"))
    write_qupath(tmp_path / "ihc.json", feature((corners / 2).tolist(), name="VE1"))
    (tmp_path / "m.csv").write_text(
        "slide,ihc_slide,ihc_annotation\ndrawn.svs,,he.json\nregistered.svs,ihc.svs,ihc.json\nunstained.svs\n"
    )
    assert melapath("overlap", tmp_path / "m.csv", "--model", braf, "--out", tmp_path / "out").status == 0
    table, tiles = pd.read_csv(tmp_path / "out/overlap.csv"), pd.read_csv(tmp_path / "out/drawn/overlap_tiles.csv")
    assert table.status.tolist() == ["ok", "ok", "no_call"]
    test = mannwhitneyu(tiles.probability[tiles.row < 4], tiles.probability[tiles.row >= 4])
    assert table.effect[:2].tolist() == pytest.approx(
        [2 * test.statistic / table.tiles_inside[0] / table.tiles_outside[0] - 1] * 2
    )
    assert (table.effect[0] > 0.5, table.p[0] < 0.01) == (True, True)
    assert (tmp_path / "out/boxplots.png").is_file()
