"""Pictures whose nuclei are labelled, at 0.5 µm per pixel, for training and testing a segmenter."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
import tifffile
from PIL import Image
from skimage.measure import label

from monai_apps.base.errors import SlideError
from monai_apps.cohort.entry import SlideEntry
from monai_apps.nuclei.measurement import TILING
from monai_apps.nuclei.outline_files import NucleusOutlines, rasterise, read_nucleus_outlines
from monai_apps.nuclei.segmenter import MIN_AREA_UM2, Window
from monai_apps.slides.reader import open_slide
from monai_apps.slides.slide import Slide
from monai_apps.tiling.grid import Grid

UNLABELLED = -1
MAX_PICTURE_UM = 1100
LABEL_IMAGE_READERS: dict[str, Callable[[Path], np.ndarray]] = {
    ".png": lambda path: np.array(Image.open(path)),
    ".npy": np.load,
    ".tif": tifffile.imread,
    ".tiff": tifffile.imread,
}
MAX_PIECES_PER_NUMBER = 1.5
"""With more connected pieces than this for each number, a label image's numbers do not tell nuclei apart."""
MIN_NUCLEI_IN_AREA = 3
MIN_SHARE_IN_AREAS = 0.5
HOW_TO_OUTLINE = f"outline each area, up to {MAX_PICTURE_UM} µm wide, in which every nucleus is drawn"


@dataclass(frozen=True)
class LabelledPicture:
    """A picture, or an outlined area of a slide, with its label image."""

    entry: SlideEntry
    pixels: np.ndarray
    labels: np.ndarray
    """A number for each nucleus, 0 between them, and `UNLABELLED` where nobody looked."""
    remark: str = ""


def read_labelled_pictures(entry: SlideEntry) -> list[LabelledPicture]:
    """Return the pictures of a manifest's row: one for a label image, or one for each outlined area."""
    assert entry.nuclei
    slide = open_slide(entry.slide, entry.mpp, entry.fallback_mpp, entry.scene)
    Grid.over(slide, TILING)  # Refuses a scan that is too coarse.
    if entry.nuclei.suffix.lower() not in LABEL_IMAGE_READERS:
        return pictures_from_outlines(entry, slide, read_nucleus_outlines(entry.nuclei, slide))
    pixels = read_pixels(slide, np.array([0, 0, *slide.size], float))
    labels, remark = read_label_image(entry.nuclei, slide)
    return [LabelledPicture(entry, pixels, resize_labels(labels, pixels.shape), remark)]


def read_pixels(slide: Slide, box: np.ndarray) -> np.ndarray:
    if (box[2:] - box[:2]).max() * slide.mpp > MAX_PICTURE_UM:
        raise SlideError(f"its labelled area is over {MAX_PICTURE_UM} µm wide", f"in QuPath, {HOW_TO_OUTLINE}")
    return Window.read(slide, box, margin=0).pixels


def read_label_image(path: Path, slide: Slide) -> tuple[np.ndarray, str]:
    """Return a label image with its nuclei numbered from 1, and a remark on how it was understood."""
    try:
        values = np.asarray(LABEL_IMAGE_READERS[path.suffix.lower()](path)).squeeze()
    except (OSError, ValueError, RuntimeError, EOFError) as error:
        raise SlideError(f"{path} cannot be read ({error})", "check the path, and save it again") from error
    picture_shape = slide.size[::-1]
    if values.shape != picture_shape or values.min() < 0 or (values % 1).any():
        raise SlideError(
            f"{path.name} has the shape {values.shape}, and its picture {picture_shape}",
            "give one channel of that size, with 0 for background and a whole number for each nucleus",
        )

    # A 0 goes in front, so that no nucleus becomes 0 in an image without background.
    _, ranks = np.unique(np.r_[0, values.ravel()], return_inverse=True)
    labels = ranks[1:].reshape(values.shape).astype(np.int32)
    if not labels.any():
        return labels, f"{path.name} labels no nucleus, so all its picture is learnt as background"
    pieces = label(labels)
    if pieces.max() <= MAX_PIECES_PER_NUMBER * labels.max():
        return labels, ""
    median_piece_um2 = np.median(np.bincount(pieces.ravel())[1:]) * slide.mpp**2
    if median_piece_um2 < MIN_AREA_UM2 / 2:
        cause = f"{path.name} is mostly specks, as after JPEG or smoothing"
        raise SlideError(cause, "export the labels again, as they are")
    return pieces.astype(np.int32), f"{path.name} repeats its numbers, so each connected piece is taken for one nucleus"


def resize_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a label image of another size, in which each pixel has the label under its centre."""
    height, width = shape[:2]
    rows = (np.arange(height) + 0.5) * labels.shape[0] / height
    cols = (np.arange(width) + 0.5) * labels.shape[1] / width
    return labels[np.ix_(rows.astype(int), cols.astype(int))]


def pictures_from_outlines(entry: SlideEntry, slide: Slide, outlines: NucleusOutlines) -> list[LabelledPicture]:
    """Return a picture for each area that is drawn round nuclei. With no such area, the whole slide is labelled."""
    centres = np.array([ring.mean(axis=0) for ring in outlines.nuclei])

    def count_inside(area: shapely.Geometry) -> int:
        return int(shapely.contains_xy(area, *centres.T).sum())

    whole_slide = shapely.box(0, 0, *slide.size)
    enough = min(MIN_NUCLEI_IN_AREA, len(centres))
    areas = [region for region in outlines.regions if count_inside(region) >= enough]
    labelled = shapely.union_all(areas or [whole_slide]) & whole_slide
    parts = [part for part in shapely.get_parts(labelled) if part.area and count_inside(part)]
    pictures = [picture_of_area(entry, slide, outlines, part) for part in parts]
    share = count_inside(labelled) / len(centres)
    if share < MIN_SHARE_IN_AREAS:
        raise SlideError(f"only {share:.0%} of its nuclei lie in the picture's outlined areas", HOW_TO_OUTLINE)
    return pictures


def picture_of_area(
    entry: SlideEntry, slide: Slide, outlines: NucleusOutlines, area: shapely.Geometry
) -> LabelledPicture:
    """Return the picture of an area's bounding box, which is unlabelled outside the area."""
    box = np.array(area.bounds)
    corner = box[:2]
    pixels = read_pixels(slide, box)
    height, width = pixels.shape[:2]
    scale = np.array([width, height]) / (box[2:] - corner)
    labels = rasterise([(ring - corner) * scale for ring in outlines.nuclei], pixels.shape)

    rows, cols = np.indices(labels.shape)
    x = (cols + 0.5) / scale[0] + corner[0]
    y = (rows + 0.5) / scale[1] + corner[1]
    labels[~shapely.contains_xy(area, x, y)] = UNLABELLED
    return LabelledPicture(entry, pixels, labels, outlines.remark)
