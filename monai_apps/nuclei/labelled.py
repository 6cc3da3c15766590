"""Pictures whose nuclei are labelled, at 0.5 µm per pixel, for training and testing a segmenter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tifffile
from PIL import Image
from skimage.measure import label

from monai_apps.base.errors import SlideError
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.nuclei.drawn import Drawn, rasterised, read_drawn
from monai_apps.nuclei.objects import MIN_AREA_UM2, Window
from monai_apps.nuclei.segment import MPP
from monai_apps.slides.reader import open_slide
from monai_apps.slides.slide import Slide
from monai_apps.tiling.grid import Grid, Tiling

UNLABELLED = -1
LONGEST_UM = 1100
READERS: dict[str, Any] = {".png": lambda path: np.array(Image.open(path)), ".npy": np.load}
READERS |= dict.fromkeys([".tif", ".tiff"], tifffile.imread)
# With more pieces than this for each number, the numbers do not tell nuclei apart.
MAX_PIECES = 1.5
MIN_NUCLEI_IN_AREA = 3
AREAS = f"outline each area, up to {LONGEST_UM} µm wide, in which every nucleus is drawn"


@dataclass(frozen=True)
class Picture:
    entry: SlideEntry
    pixels: np.ndarray
    labels: np.ndarray
    """A number for each nucleus, 0 between them, and `UNLABELLED` where nobody looked."""
    remark: str = ""


def read_labels(path: Path, slide: Slide) -> tuple[np.ndarray, str]:
    try:
        labels = np.asarray(READERS[path.suffix.lower()](path)).squeeze()
    except (OSError, ValueError, RuntimeError, EOFError) as error:
        raise SlideError(f"{path} cannot be read ({error}); check the path, and save it again") from error
    if labels.shape != slide.size[::-1] or labels.min() < 0 or (labels % 1).any():
        raise SlideError(
            f"{path.name} has the shape {labels.shape}, and its picture {slide.size[::-1]}; "
            "give one channel of that size, with 0 for background and a whole number for each nucleus"
        )
    values, numbers = np.unique(np.r_[0, labels.ravel()], return_inverse=True)
    labels = numbers[1:].reshape(labels.shape).astype(np.int32)
    if not labels.any():
        return labels, f"{path.name} labels no nucleus, so all its picture is learnt as background"
    if (pieces := label(labels)).max() <= MAX_PIECES * (len(values) - 1):
        return labels, ""
    if np.median(np.bincount(pieces.ravel())[1:]) * slide.mpp**2 < MIN_AREA_UM2 / 2:
        raise SlideError(
            f"{path.name} is mostly specks, as after JPEG or smoothing; export the labels again, as they are"
        )
    return pieces.astype(np.int32), f"{path.name} repeats its numbers, so each connected piece is taken for one nucleus"


def picture_in(slide: Slide, box: np.ndarray) -> np.ndarray:
    if (box[2:] - box[:2]).max() * slide.mpp > LONGEST_UM:
        raise SlideError(f"its labelled area is over {LONGEST_UM} µm wide; in QuPath, {AREAS}")
    return Window.around(slide, box, 0).pixels


def areas_of(entry: SlideEntry, slide: Slide, drawn: Drawn) -> list[Picture]:
    """With no outline round them, the nuclei are all those of the picture."""
    whole, pictures = shapely.box(0, 0, *slide.size), []
    centres = np.array([ring.mean(0) for ring in drawn.nuclei])
    least = min(MIN_NUCLEI_IN_AREA, len(centres))
    area = (
        shapely.union_all(
            [one for one in drawn.regions if shapely.contains_xy(one, *centres.T).sum() >= least] or [whole]
        )
        & whole
    )
    for part in shapely.get_parts(area):
        if not part.area or not shapely.contains_xy(part, *centres.T).any():
            continue
        pixels = picture_in(slide, box := np.array(part.bounds))
        scale = np.array(pixels.shape[1::-1]) / (box[2:] - box[:2])
        labels = rasterised([(ring - box[:2]) * scale for ring in drawn.nuclei], pixels.shape)
        x, y = (np.indices(labels.shape)[::-1].T + 0.5).T / scale[:, None, None] + box[:2, None, None]
        pictures.append(
            Picture(entry, pixels, np.where(shapely.contains_xy(part, x, y), labels, UNLABELLED), drawn.remark)
        )
    inside = shapely.contains_xy(area, *centres.T).mean()
    if inside < 0.5:
        raise SlideError(f"only {inside:.0%} of its nuclei lie in the picture's outlined areas; {AREAS}")
    return pictures


def pictures_of(entry: SlideEntry) -> list[Picture]:
    assert entry.nuclei
    slide = open_slide(entry.slide, entry.mpp, entry.fallback_mpp, entry.scene)
    Grid.over(slide, Tiling(299 * MPP, 299))  # Refuses a scan that is too coarse.
    if entry.nuclei.suffix.lower() not in READERS:
        return areas_of(entry, slide, read_drawn(entry.nuclei, slide))
    pixels = picture_in(slide, np.array([0, 0, *slide.size], float))
    labels, remark = read_labels(entry.nuclei, slide)
    rows, cols = ((np.arange(new) + 0.5) * old / new for new, old in zip(pixels.shape, labels.shape, strict=False))
    return [Picture(entry, pixels, labels[np.ix_(rows.astype(int), cols.astype(int))], remark)]
