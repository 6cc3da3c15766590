"""One picture, saved as labs and converters save it, must come back as that picture."""

import os
import shutil

import imagecodecs
import numpy as np
import pandas as pd
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from builders import aperio, corrupt, glass, tissue, write_slide
from dicom_builder import item, write_dicom_slide
from monai_apps.base.errors import SlideError
from monai_apps.cohort.inputs import gather_entries
from monai_apps.slides.reader import open_slide
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.reader import TileReader, list_tiles
from monai_apps.tiling.survey import Survey

TAGS = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
TILED = {"tile": (256, 256), "compression": "zlib"}
SIX = [(col, row) for row in (2, 3) for col in (5, 6, 7)]


def section(width=2700, height=1400, seed=0):
    """Six tiles of tissue far from the origin, with coarse structure as well as grain."""
    pixels = glass(width, height)
    shade = Image.fromarray(np.random.default_rng(seed).integers(150, 256, (12, 18), np.uint8)).resize((897, 598))
    grain = np.random.default_rng(seed).normal(0, 6, (299, 449, 1)).repeat(2, 0).repeat(2, 1)[:, :897]
    pixels[598:1196, 1495:2392] = (tissue(897, 598, seed) * (np.asarray(shade)[..., None] / 255) + grain).clip(0, 255)
    return pixels


PICTURE = section()


def shrunk(pixels, times):
    return np.asarray(Image.fromarray(pixels).reduce(times))


def blurred(pixels, radius=4):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def write_images(path, *images):
    """Each image is (pixels, options)."""
    with tifffile.TiffWriter(path) as tiff:
        for pixels, options in images:
            tiff.write(pixels, **options)
    return path


def pyramid(pixels, **metadata):
    return (
        (pixels, TILED | {"subifds": 1, "metadata": OME | metadata}),
        (shrunk(pixels, 2), TILED | {"subfiletype": 1}),
    )


def cells_of(slide):
    survey = Survey(slide)
    tiles = list_tiles(survey, TileReader.for_survey(survey, Tiling()))
    return list(zip(tiles.col, tiles.row, strict=True))


def assert_is_picture(slide, within=0.0):
    read = slide.read(np.array([[1400, 500, 2700, 1400]]), (1300, 900))[0].astype(int)
    assert slide.mpp == pytest.approx(0.5)
    assert np.abs(read - PICTURE[500:, 1400:]).mean() <= within
    assert cells_of(slide) == SIX


PLANES = np.moveaxis(PICTURE, -1, 0)
LAYOUTS = {
    "strips": (PICTURE, TAGS | {"rowsperstrip": 37, "compression": "lzw"}, 0),
    "one raw strip": (PICTURE, TAGS, 0),
    "one packed strip": (PICTURE, TAGS | {"rowsperstrip": 1400, "compression": "zstd"}, 0),
    "jpeg strips": (PICTURE, TAGS | {"rowsperstrip": 32, "compression": "jpeg"}, 2),
    "planar tiles": (PLANES, TAGS | TILED | {"photometric": "rgb", "planarconfig": "separate"}, 0),
    "planar and raw": (PLANES, TAGS | {"photometric": "rgb", "planarconfig": "separate"}, 0),
    "alpha": (np.dstack([PICTURE, np.full(PICTURE.shape[:2], 255, np.uint8)]), TAGS | TILED, 0),
    "16 bits, big-endian": (PICTURE * np.uint16(256), TAGS | {"byteorder": ">", "bigtiff": True}, 0),
    "12 bits in 16": (PICTURE * np.uint16(16), TAGS | TILED, 0),
    "8 bits in 16": (PICTURE.astype(np.uint16), TAGS | TILED, 0),
    "ycbcr": (
        np.asarray(Image.fromarray(PICTURE).convert("YCbCr")),
        TAGS | {"photometric": "ycbcr", "subsampling": (1, 1)},
        2,
    ),
    "cmyk": (np.asarray(Image.fromarray(PICTURE).convert("CMYK")), TAGS | {"photometric": "separated"}, 0),
    "imagej": (PICTURE, {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "micron"}}, 0),
    "mm": (PICTURE, TILED | {"resolution": (2000, 2000), "resolutionunit": "MILLIMETER"}, 0),
    "ome over 72 dpi": (PICTURE, TILED | {"ome": True, "metadata": OME, "resolution": (72, 72)}, 0),
    "ome with tags alone": (PICTURE, TAGS | TILED | {"ome": True}, 0),
    "ome in nm": (
        PICTURE,
        {"ome": True, "metadata": {f"PhysicalSize{a}{k}": v for a in "XY" for k, v in (("", 500), ("Unit", "nm"))}},
        0,
    ),
    "ome, blue first": (
        PLANES[::-1],
        TILED
        | {"ome": True, "photometric": "minisblack"}
        | {"metadata": OME | {"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}}},
        0,
    ),
    "svs in a codec that OpenSlide lacks": (
        PICTURE,
        {"tile": (256, 256), "compression": "jpegxl", "description": aperio(0.5, 20), "metadata": None},
        2,
    ),
    **{name: (PICTURE, TAGS | TILED | {"compression": name}, 2) for name in ("jpeg", "jpeg2000", "webp", "jpegxr")},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_of_tiff_gives_the_picture(tmp_path, name):
    pixels, options, within = LAYOUTS[name]
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    assert_is_picture(open_slide(tmp_path / "a.tif"), within)


def test_twelve_bits_in_a_png_are_read_and_named(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(PICTURE * np.uint16(16), level=1))
    assert_is_picture(slide := open_slide(tmp_path / "a.png", 0.5))
    assert "12 bits" in slide.remark


def test_a_palette_gives_its_colours(tmp_path):
    (indexed := Image.fromarray(PICTURE).quantize()).save(tmp_path / "a.tif")
    read = open_slide(tmp_path / "a.tif", 0.5).read(np.array([[0, 0, 2700, 1400]]), (2700, 1400))[0]
    assert np.array_equal(read, indexed.convert("RGB"))


def test_samples_that_are_not_read_are_named(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PICTURE[:64, :64] / np.float32(255), photometric="rgb", **TAGS)
    with pytest.raises(SlideError, match="float32"):
        open_slide(tmp_path / "a.tif")


@pytest.fixture(scope="module")
def odd_tiles(tmp_path_factory):
    pixels = np.random.default_rng(0).integers(256, size=(150, 210, 3), dtype=np.uint8)
    folder = tmp_path_factory.mktemp("odd")
    for number, options in enumerate([{"tile": (32, 48)}, {"rowsperstrip": 7, "compression": "zlib"}, {}]):
        tifffile.imwrite(folder / f"{number}.tif", pixels, **TAGS, **options)
    return [open_slide(file) for file in folder.iterdir()], pixels


@given(*[st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted) for side in (210, 150)])
def test_any_region_is_the_stored_pixels(odd_tiles, across, down):
    (left, right), (top, bottom), (slides, pixels) = across, down, odd_tiles
    for slide in slides:
        read = slide.read(np.array([[left, top, right, bottom]]), (right - left, bottom - top))[0]
        assert np.array_equal(read, pixels[top:bottom, left:right])


PYRAMIDS = {
    "in subifds.ome": pyramid(PICTURE),
    "in subifds": [(pixels, options | TAGS | {"metadata": None}) for pixels, options in pyramid(PICTURE)],
    "unmarked, smallest first": [(shrunk(PICTURE, n), TAGS | TILED | {"metadata": None}) for n in (2, 1)],
    "as images.ome": [(PICTURE, TILED | {"metadata": OME}), (PICTURE[::2, ::2], TILED)],
    "padded, with its spacing": [
        (PICTURE, TAGS | TILED | {"metadata": None}),
        (
            np.pad(shrunk(PICTURE, 2), ((0, 68), (0, 186), (0, 0)), constant_values=255),
            TAGS | TILED | {"metadata": None, "resolution": (10_000, 10_000)},
        ),
    ],
    "as images of one scale.ome": [(shrunk(PICTURE, n), TILED | {"metadata": OME}) for n in (1, 2)],
    "under ImageJ's stale description": [
        (
            shrunk(PICTURE, n),
            TAGS | TILED | {"metadata": None, "description": "ImageJ=1.5\nunit=micron\n", "subfiletype": n - 1},
        )
        for n in (1, 2)
    ],
    "after a label.ome": [(tissue(300, 200), {"metadata": {"Name": "label image"}}), *pyramid(PICTURE)],
}


@pytest.mark.parametrize("name", PYRAMIDS)
def test_the_pyramid_is_found_and_used(tmp_path, name):
    assert_is_picture(slide := open_slide(write_images(tmp_path / f"{name}.tif", *PYRAMIDS[name])))
    assert (slide.downsample(1).tolist(), Survey(slide).overview.level, slide.remark) == ([2, 2], 1, "")


def test_an_overview_that_comes_first_is_passed_over_and_named(tmp_path):
    overview = pyramid(tissue(3000, 1000), Name="2x", PhysicalSizeX=3.4, PhysicalSizeY=3.4)
    assert_is_picture(slide := open_slide(write_images(tmp_path / "a.ome.tif", *overview, *pyramid(PICTURE))))
    assert "passed over as an overview: ('2x', 3,000 x 1,000 px at 3.4 µm)" in slide.remark


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
@pytest.mark.parametrize(
    "first", [np.roll(PICTURE, -598, 0), tissue(598, 299), tissue(1350, 700)], ids=["same size", "smaller", "half"]
)
def test_no_scene_is_dropped_in_silence(melapath, tmp_path, name, first):
    images = [*pyramid(first), *pyramid(PICTURE)]
    plain = [(pixels, options | TAGS | {"metadata": None}) for pixels, options in images]
    write_images(tmp_path / name, *(images if "ome" in name else plain))
    rows = "".join(f"{name},s{scene},P{scene if scene else 1},{scene}\n" for scene in ("", 1, 2, 3))
    (tmp_path / "m.csv").write_text(f"slide,slide_id,patient,scene\n{rows}")
    melapath("tiles", tmp_path / "m.csv", "--out", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/slides.csv").set_index("slide_id").loc[["s", "s1", "s2", "s3"]]
    assert table.status.tolist() == ["failed", "ok", "ok", "failed"]
    assert "2 scenes" in table.reason.s and "scene column" in table.reason.s and table.reason.s2 == "scene 2 of 2"
    corners = [pd.read_csv(tmp_path / f"out/s{n}/tiles.csv").row.min() for n in (1, 2)]
    assert (table.tiles.s2, corners) == (6, [0, 2])
    assert len({case.scan for case in gather_entries([tmp_path / "m.csv"])[1:3]}) == 2


def z_stack(folder, kind, planes):
    if kind == "svs":
        options = {"tile": (256, 256), "compression": "zlib", "description": aperio(0.5), "metadata": None}
        return write_images(folder / "a.svs", *[(shrunk(one, n), options) for n in (1, 2) for one in planes])
    if kind == "dicom":
        sharp, *others = [
            write_dicom_slide(folder / str(n), one, 0.5, (1,)) / "level-9.dcm" for n, one in enumerate(planes)
        ]
        dataset = pydicom.dcmread(sharp)
        dataset.PixelData += b"".join(pydicom.dcmread(file).PixelData for file in others)
        dataset.NumberOfFrames, dataset.TotalPixelMatrixFocalPlanes = 3 * dataset.NumberOfFrames, 3
        dataset.save_as(sharp)
        return sharp
    stack = np.array(planes) if kind == "ZYXS" else np.array(planes).transpose(3, 0, 1, 2)
    photometric = "rgb" if kind == "ZYXS" else "minisblack"
    tifffile.imwrite(folder / "a.ome.tif", stack, photometric=photometric, metadata=OME | {"axes": kind}, **TILED)
    return folder / "a.ome.tif"


@pytest.mark.parametrize(("kind", "sharp"), [("svs", 2), ("ZYXS", 0), ("CZYX", 2), ("dicom", 1)])
def test_the_sharpest_focal_plane_is_taken(tmp_path, kind, sharp):
    planes = [blurred(PICTURE, 2 * abs(plane - sharp)) if plane != sharp else PICTURE for plane in range(3)]
    assert_is_picture(slide := open_slide(z_stack(tmp_path, kind, planes)))
    assert slide.remark == f"focal plane {sharp + 1} of 3 is the sharpest"


@pytest.mark.parametrize("kept", [0.0001, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif", "a.svs"])
def test_a_half_copied_tiff_is_called_cut_short(tmp_path, name, kept):
    path = tmp_path / name
    write_images(path, *pyramid(PICTURE)) if "ome" in name else write_slide(path, PICTURE, shrinks=(1, 2))
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(SlideError, match="cut short"):
        open_slide(path)


@pytest.mark.parametrize("offset", [0, 1500])
def test_a_corrupt_tile_of_an_ome_tiff_is_counted(tmp_path, offset):
    images = [(pixels, options | {"compression": "jpeg"}) for pixels, options in pyramid(tissue(1536, 1280))]
    slide = open_slide(corrupt(write_images(tmp_path / "a.ome.tif", *images), [7], offset))
    reader = TileReader(slide, Tiling(128, 256, min_focus=0))
    assert (slide.decoder, len(list_tiles(Survey(slide), reader))) == ("tifffile", 29)
    assert reader.flawed["unreadable"] == [(1, 1)]


HALF = shrunk(PICTURE, 2)
WRONG_LEVELS = {
    "padded": np.pad(HALF, ((0, 68), (0, 186), (0, 0)), constant_values=244),
    "shifted": np.roll(HALF, 25, 1),
    "another slide's": shrunk(section(seed=1), 2),
    "in YCbCr": np.asarray(Image.fromarray(HALF).convert("YCbCr")),
    "blank": glass(1350, 700),
}


@pytest.mark.parametrize("name", WRONG_LEVELS)
def test_levels_that_disagree_fail_the_slide(tmp_path, name):
    level = (WRONG_LEVELS[name], TILED | {"subfiletype": 1})
    with pytest.raises(SlideError, match=r"same picture|colour space"):
        cells_of(open_slide(write_images(tmp_path / "a.ome.tif", pyramid(PICTURE)[0], level)))


def test_real_tissue_passes_the_check_however_its_levels_were_made(reference, tmp_path):
    pixels = tifffile.imread(reference / "slides/CMU-1-Small-Region.svs")
    coarse = {"tile": (256, 256), "compression": "jpeg", "compressionargs": {"level": 30}, "subfiletype": 1}
    full = (pixels, pyramid(pixels)[0][1] | {"compression": None})  # Deflating it six times is slow.
    for times in (2, 4, 16):
        for level in (pixels[::times, ::times], shrunk(pixels, times)):
            path = write_images(tmp_path / "a.ome.tif", full, (level, coarse))
            assert len(cells_of(open_slide(path))) > 20


def changed(folder, change):
    for file in folder.iterdir():
        dataset = pydicom.dcmread(file)
        change(dataset)
        dataset.save_as(file)
    return folder


def pad(dataset):
    dataset.TotalPixelMatrixColumns += -dataset.TotalPixelMatrixColumns % 256
    dataset.TotalPixelMatrixRows += -dataset.TotalPixelMatrixRows % 256


def sparse(dataset):
    pad(dataset)
    corners = np.mgrid[1 : dataset.TotalPixelMatrixRows : 256, 1 : dataset.TotalPixelMatrixColumns : 256]
    places = [
        item(RowPositionInTotalImagePixelMatrix=row, ColumnPositionInTotalImagePixelMatrix=col)
        for row, col in corners.reshape(2, -1).T.tolist()
    ]
    dataset.PerFrameFunctionalGroupsSequence = [item(PlanePositionSlideSequence=[place]) for place in places]
    dataset.DimensionOrganizationType = "TILED_SPARSE"


@pytest.mark.parametrize(("change", "shrinks"), [(pad, (1, 2, 8)), (pad, (1, 2, 16, 32)), (sparse, (1, 2, 16, 32))])
def test_a_padded_dicom_level_has_its_stated_spacing(tmp_path, change, shrinks):
    slide = open_slide(changed(write_dicom_slide(tmp_path / "a", PICTURE, 0.5, shrinks), change))
    assert_is_picture(slide)
    assert [level.downsample for level in slide.levels] == [(shrink, shrink) for shrink in shrinks]


def test_a_spacing_with_few_digits_does_not_move_a_level(tmp_path):
    def rounded(dataset):
        if dataset.InstanceNumber == 2:
            dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = ["0.00203"] * 2

    assert open_slide(changed(write_dicom_slide(tmp_path / "a", PICTURE, 0.5), rounded)).levels[1].downsample == (4, 4)


@pytest.mark.parametrize("transformed", [True, False])
def test_ybr_ict_has_true_colours_with_or_without_the_transform(tmp_path, transformed):
    def compress(dataset):
        frames = [frame if transformed else Image.fromarray(frame).convert("YCbCr") for frame in dataset.pixel_array]
        streams = [
            imagecodecs.jpeg2k_encode(np.asarray(one), 50, codecformat="j2k", mct=transformed, reversible=False)
            for one in frames
        ]
        dataset.PixelData, dataset.PhotometricInterpretation = pydicom.encaps.encapsulate(streams), "YBR_ICT"
        dataset["PixelData"].is_undefined_length, dataset["PixelData"].VR = True, "OB"
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEG2000

    assert_is_picture(open_slide(changed(write_dicom_slide(tmp_path / "a", PICTURE, 0.5, (1,)), compress)), 2)


def test_ycbcr_that_is_marked_as_rgb_fails_with_that_cause(tmp_path):
    folder = write_dicom_slide(tmp_path / "a", np.asarray(Image.fromarray(PICTURE).convert("YCbCr")), 0.5)
    with pytest.raises(SlideError, match="colour space"):
        cells_of(open_slide(folder))


def test_a_pacs_export_with_no_suffixes_gives_one_row_a_slide(melapath, tmp_path):
    for patient, names in (("PA1", ["IM1", "IM2"]), ("PA2", ["1.2.840.1", "1.2.840.2"])):
        folder = write_dicom_slide(tmp_path / "in" / patient / "SE1", PICTURE, 0.5)
        for file, name in zip(sorted(folder.iterdir()), names, strict=True):
            file.rename(folder / name)
    shutil.copy(folder / name, tmp_path / "in/DICOMDIR")
    (tmp_path / "in/README").write_text("exported")
    assert melapath("tiles", tmp_path / "in", "--out", tmp_path / "out").status == 0
    table = pd.read_csv(tmp_path / "out/slides.csv")
    assert (table.slide_id.tolist(), table.tiles.tolist()) == (["PA1_SE1", "PA2_SE1"], [6, 6])
    assert_is_picture(open_slide(folder))
    before = open_slide(folder).fingerprint()
    os.utime(folder / name, (0, 0))
    assert open_slide(folder).fingerprint() != before


@pytest.mark.parametrize(
    ("name", "tool"), [("a.vsi", "bioformats2raw"), ("a.czi", "bioformats2raw"), ("a.isyntax", "isyntax2raw")]
)
def test_a_format_that_is_not_read_names_its_converter(tmp_path, name, tool):
    tifffile.imwrite(tmp_path / name, tissue(300, 300), **TAGS)  # A VSI file is a TIFF with a thumbnail.
    with pytest.raises(SlideError, match=f"is not read.*{tool}"):
        open_slide(tmp_path / name)


def test_the_skin_slide_gets_the_same_scores_as_ome_tiff(reference, melapath, tumornet, tmp_path):
    svs = reference / "slides/CMU-1-Small-Region.svs"
    scale = {"PhysicalSizeX": 0.499, "PhysicalSizeY": 0.499}
    ome = write_images(tmp_path / "a.ome.tif", (tifffile.imread(svs), TILED | {"metadata": scale}))
    melapath("predict", svs, ome, "--model", tumornet, "--out", tmp_path / "out")
    first, second = (pd.read_csv(tmp_path / "out" / one.stem / "tumornet_tiles.csv") for one in (svs, ome))
    assert len(first) > 20
    pd.testing.assert_frame_equal(first, second)
