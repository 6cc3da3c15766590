"""What every segmenter has in common. Pixels are 0.5 µm wide, and count from the slide's origin."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from monai_apps.nuclei.segment import KINDS, MPP, OTSU_FACTOR, Segmentation, edge_values, fill_objects, keeping
from monai_apps.slides.slide import Slide

PAPER = "paper"
# Windows start at multiples of this, so that a network gives a nucleus the same outline from both sides of an edge.
STRIDE = 8
MIN_AREA_UM2, MIN_SEED_UM2 = 4, 1
MAX_DOUBT = 0.3
"""A nucleus' mean probability of being background."""
DENSITY = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
# Melanin takes at least as much blue as red, and nearly as much as green. Neither stain comes close.
BROWN, PIGMENT_DENSITY = 0.9, 0.8
# Blood takes less red than this share of its green.
BLOOD = 0.4
LYMPHOCYTE_UM2, LYMPHOCYTE_ECCENTRICITY, LYMPHOCYTE_DENSITY = (8, 40), 0.85, 0.8
"""The last is in red light, above that of the palest quarter of the window, since stains differ."""


@dataclass(frozen=True)
class Window:
    """A box with the pixels round it. `corner` is that of `pixels`, and `box` counts from there."""

    pixels: np.ndarray
    corner: np.ndarray
    box: np.ndarray
    whole_only: bool = True
    """Whether to keep only nuclei that are whole, and have their centre in the box."""

    @classmethod
    def of(cls, pixels: np.ndarray, corner: tuple[float, float] = (0, 0), whole_only: bool = True) -> "Window":
        return cls(pixels, np.array(corner), np.array([0, 0, *pixels.shape[1::-1]]), whole_only)

    @classmethod
    def around(cls, slide: Slide, box: np.ndarray, margin: int) -> "Window":
        """`box` is in level-0 pixels."""
        scale = MPP / slide.mpp
        if not margin:
            size = ((box[2:] - box[:2]) / scale).round().astype(int).tolist()
            return cls.of(slide.read(box[None], tuple(size))[0], tuple(box[:2] / scale))
        box = (box / scale).round().astype(int)
        low = ((box[:2] - margin) // STRIDE * STRIDE).clip(0)
        high = np.minimum(-(-(box[2:] + margin) // STRIDE) * STRIDE, np.divide(slide.size, scale) + 1e-6).astype(int)
        return cls(slide.read(np.r_[low, high][None] * scale, tuple((high - low).tolist()))[0], low, box - [*low, *low])

    def inside(self, image: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.box
        return image[top:bottom, left:right]


@dataclass(frozen=True)
class Objects:
    """Label images over a window, by kind of object."""

    labels: dict[str, np.ndarray]
    pigment: np.ndarray
    dark: np.ndarray | None = None
    """For each nucleus, whether it is as dark as a lymphocyte. The paper does not ask."""
    brown: int = 0
    """How many were dropped as pigment."""

    def lymphocyte_like(self, features: dict[str, np.ndarray]) -> np.ndarray | None:
        if self.dark is None:
            return None
        small = (LYMPHOCYTE_UM2[0] <= features["area_um2"]) & (features["area_um2"] <= LYMPHOCYTE_UM2[1])
        return self.dark & small & (features["eccentricity"] <= LYMPHOCYTE_ECCENTRICITY)


Finder = Callable[[], Objects]
"""What is left of the work. It can be sent to a helper process."""


class Segmenter:
    """`name` stands in results, and `identity` tells whether they can be kept."""

    name: str
    identity: str
    kinds: tuple[str, ...] = ("nuclei",)
    margin = 39
    """Half the width of a very large nucleus, and some surroundings for a network."""

    def finder(self, window: Window) -> Finder:
        raise NotImplementedError

    def on_threads(self) -> AbstractContextManager[object]:
        """Within it, `finder` is called from one thread for each core."""
        return nullcontext()


class Paper(Segmenter):
    name, kinds, margin = PAPER, KINDS, 0

    def __init__(self, otsu_factor: float = OTSU_FACTOR) -> None:
        self.otsu_factor, self.identity = otsu_factor, f"{PAPER} {otsu_factor}"

    def finder(self, window: Window) -> Finder:
        return partial(by_the_paper, window.pixels, self.otsu_factor)


def by_the_paper(pixels: np.ndarray, otsu_factor: float) -> Objects:
    segmentation = Segmentation(pixels, otsu_factor)
    return Objects({kind: segmentation.objects(kind) for kind in KINDS}, segmentation.pigment)


def split_nuclei(maps: np.ndarray) -> np.ndarray:
    """From the probabilities of background, inside and edge. Each inside grows over the edge round it."""
    seeds = ndimage.label(maps[1] > 0.5)[0]
    seeds = keeping(seeds, np.bincount(seeds.ravel()) >= MIN_SEED_UM2 / MPP**2)
    labels = watershed(-maps[1].astype(np.float32), seeds, mask=maps[0] < 0.5)
    areas, doubt = np.bincount(labels.ravel()), np.bincount(labels.ravel(), maps[0].ravel())
    return fill_objects(keeping(labels, (areas >= MIN_AREA_UM2 / MPP**2) & (doubt <= MAX_DOUBT * areas)))


def is_brown(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """In optical density. Blood passes too, and is no nucleus either."""
    return (blue >= BROWN * green) & (blue >= red)


def pigment_in(density: np.ndarray) -> np.ndarray:
    """The paper's threshold also takes any dark H&E for pigment."""
    red, green, blue = density
    return ndimage.binary_opening(is_brown(red, green, blue) & (blue > PIGMENT_DENSITY) & (red > BLOOD * green))


def screened(window: Window, label: Callable[[], np.ndarray]) -> Objects:
    labels, density = label(), DENSITY[np.moveaxis(window.pixels, -1, 0)]
    y, x = np.nonzero(labels)
    areas = np.bincount(owners := labels[y, x], minlength=1)
    red, green, blue, across, down = (
        np.bincount(owners, values, len(areas)) / areas.clip(1) for values in (*density[:, y, x], x + 0.5, y + 0.5)
    )
    kept, (left, top, right, bottom) = areas >= MIN_AREA_UM2 / MPP**2, window.box
    if window.whole_only:
        kept &= (left <= across) & (across < right) & (top <= down) & (down < bottom)
        kept[edge_values(labels)] = False
    brown = kept & is_brown(red, green, blue)
    kept &= ~brown
    dark = red - np.quantile(density[0, ::2, ::2], 0.25) >= LYMPHOCYTE_DENSITY
    return Objects({"nuclei": keeping(labels, kept)}, pigment_in(density), dark[kept], int(brown.sum()))
