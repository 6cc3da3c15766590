"""The interface of a segmenter: it takes a `Window` of a slide, and gives the `Objects` in it.

Pixels here are 0.5 µm wide, unless they are called level-0 pixels. A box is (left, top, right, bottom).
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from monai_apps.nuclei.cellprofiler import KINDS, MPP, OTSU_FACTOR, Segmentation
from monai_apps.nuclei.label_images import fill_objects, keep_objects
from monai_apps.slides.slide import Slide

PAPER = "paper"
"""The name of the BRAF paper's segmenter."""
STRIDE = 8
"""Windows start at multiples of this, so that a network outlines a nucleus alike from both sides of a tile's edge."""
MIN_AREA_UM2 = 4
MIN_SEED_UM2 = 1
MAX_BACKGROUND_PROBABILITY = 0.3
"""The limit for the mean over the pixels of a network's nucleus."""
LYMPHOCYTE_MIN_UM2 = 8
LYMPHOCYTE_MAX_UM2 = 40
LYMPHOCYTE_MAX_ECCENTRICITY = 0.85


@dataclass(frozen=True)
class Window:
    """The pixels of a tile, with a margin round it in which the nuclei on its edge are whole."""

    pixels: np.ndarray
    corner: np.ndarray
    """The (x, y) of the top left corner of `pixels`, from the slide's origin."""
    box: np.ndarray
    """Where the tile lies within `pixels`."""
    whole_only: bool = True
    """Whether to keep only nuclei that are whole, and have their centre in the box."""

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, corner: tuple[float, float] = (0, 0), whole_only: bool = True) -> "Window":
        """Return a window with no margin, whose box is all of `pixels`."""
        height, width = pixels.shape[:2]
        return cls(pixels, corner=np.array(corner), box=np.array([0, 0, width, height]), whole_only=whole_only)

    @classmethod
    def read(cls, slide: Slide, box: np.ndarray, margin: int) -> "Window":
        """Read `box`, which is in level-0 pixels, with as much of the margin as lies on the slide."""
        scale = MPP / slide.mpp
        if not margin:
            size = ((box[2:] - box[:2]) / scale).round().astype(int)
            pixels = slide.read(box[None], tuple(size.tolist()))[0]
            return cls.from_pixels(pixels, corner=tuple(box[:2] / scale))

        box = (box / scale).round().astype(int)
        slide_size = np.divide(slide.size, scale) + 1e-6
        start = np.floor((box[:2] - margin) / STRIDE) * STRIDE
        stop = np.ceil((box[2:] + margin) / STRIDE) * STRIDE
        start = start.clip(min=0).astype(int)
        stop = np.minimum(stop, slide_size).astype(int)
        level0_box = np.concatenate([start, stop]) * scale
        pixels = slide.read(level0_box[None], tuple((stop - start).tolist()))[0]
        return cls(pixels, corner=start, box=box - np.tile(start, 2))

    def inside(self, image: np.ndarray) -> np.ndarray:
        """Return the tile's part of an image that has the window's size."""
        left, top, right, bottom = self.box
        return image[top:bottom, left:right]


@dataclass(frozen=True)
class Objects:
    """What a segmenter found in a window."""

    labels: dict[str, np.ndarray]
    """A label image for each kind of object."""
    pigment: np.ndarray
    """An image that is not 0 where there is pigment."""
    is_dark: np.ndarray | None = None
    """For each nucleus, whether it is as dark as a lymphocyte. The paper's segmenter does not tell."""
    brown_count: int = 0
    """How many objects were dropped as pigment."""

    def lymphocyte_like(self, features: dict[str, np.ndarray]) -> np.ndarray | None:
        """Return for each nucleus whether it is dark, small and round, or None if the segmenter does not tell."""
        if self.is_dark is None:
            return None
        area = features["area_um2"]
        is_small = (area >= LYMPHOCYTE_MIN_UM2) & (area <= LYMPHOCYTE_MAX_UM2)
        is_round = features["eccentricity"] <= LYMPHOCYTE_MAX_ECCENTRICITY
        return self.is_dark & is_small & is_round


Finder = Callable[[], Objects]
"""The rest of a window's segmentation. It can be pickled, and so be run in a helper process."""


class Segmenter:
    """A way to find nuclei. `segmenter.finder(window)()` gives the objects in a window."""

    name: str
    """What results call this segmenter."""
    identity: str
    """An earlier result is kept only while this stays the same."""
    kinds: tuple[str, ...] = ("nuclei",)
    margin = 39
    """The pixels to read round a tile: half the width of a very large nucleus, and some context for a network."""
    marks_lymphocytes = True
    otsu_factor: float | None = None

    def finder(self, window: Window) -> Finder:
        """Do the part of the work that needs this process, such as running a network, and return the rest."""
        raise NotImplementedError

    def on_threads(self) -> AbstractContextManager[object]:
        """Return a context within which `finder` may be called from one thread for each core."""
        return nullcontext()


class PaperSegmenter(Segmenter):
    """The BRAF paper's CellProfiler pipeline, which sees each tile by itself."""

    name = PAPER
    kinds = KINDS
    margin = 0
    marks_lymphocytes = False
    otsu_factor: float

    def __init__(self, otsu_factor: float = OTSU_FACTOR) -> None:
        self.otsu_factor = otsu_factor
        self.identity = f"{PAPER} {otsu_factor}"

    def finder(self, window: Window) -> Finder:
        return partial(segment_as_paper, window.pixels, self.otsu_factor)


def segment_as_paper(pixels: np.ndarray, otsu_factor: float) -> Objects:
    segmentation = Segmentation(pixels, otsu_factor)
    return Objects(labels={kind: segmentation.objects(kind) for kind in KINDS}, pigment=segmentation.pigment)


def split_nuclei(maps: np.ndarray) -> np.ndarray:
    """Return a label image from a network's probabilities of background, inside and edge.

    Each nucleus' inside is a seed, which grows over the edge round it.
    """
    background = maps[0]
    inside = maps[1]
    seeds, _ = ndimage.label(inside > 0.5)
    seeds = keep_objects(seeds, np.bincount(seeds.ravel()) >= MIN_SEED_UM2 / MPP**2)
    labels = watershed(-inside.astype(np.float32), seeds, mask=background < 0.5)

    areas = np.bincount(labels.ravel())
    background_sums = np.bincount(labels.ravel(), weights=background.ravel())
    is_large = areas >= MIN_AREA_UM2 / MPP**2
    is_confident = background_sums <= MAX_BACKGROUND_PROBABILITY * areas
    return fill_objects(keep_objects(labels, is_large & is_confident))
