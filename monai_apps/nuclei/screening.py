"""Screening a label image by size, place and colour, for every segmenter but the paper's.

Colours are optical densities: how much of the red, green and blue light a pixel absorbs.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from monai_apps.nuclei.cellprofiler import MPP
from monai_apps.nuclei.label_images import keep_objects, labels_on_border
from monai_apps.nuclei.segmenter import MIN_AREA_UM2, Objects, Window

DENSITY_OF_LEVEL = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
BROWN_MIN_BLUE_TO_GREEN = 0.9
"""Melanin absorbs at least as much blue as red, and nearly as much as green. Neither stain comes close."""
PIGMENT_MIN_BLUE = 0.8
BLOOD_MAX_RED_TO_GREEN = 0.4
LYMPHOCYTE_MIN_RED = 0.8
"""Counted above the density of the window's palest quarter, since stains differ."""


def screen_nuclei(window: Window, make_labels: Callable[[], np.ndarray]) -> Objects:
    """Return the window's nuclei, without specks, brown objects, and those that belong to a neighbouring tile.

    The label image comes as a function, so that it too is made in the helper process that runs this.
    """
    labels = make_labels()
    density = DENSITY_OF_LEVEL[np.moveaxis(window.pixels, -1, 0)]
    y, x = np.nonzero(labels)
    numbers = labels[y, x]
    areas = np.bincount(numbers, minlength=1)

    def mean_by_object(values: np.ndarray) -> np.ndarray:
        return np.bincount(numbers, weights=values, minlength=len(areas)) / areas.clip(min=1)

    keep = areas >= MIN_AREA_UM2 / MPP**2
    if window.whole_only:
        left, top, right, bottom = window.box
        centre_x = mean_by_object(x + 0.5)
        centre_y = mean_by_object(y + 0.5)
        keep &= (left <= centre_x) & (centre_x < right) & (top <= centre_y) & (centre_y < bottom)
        keep[labels_on_border(labels)] = False

    red, green, blue = map(mean_by_object, density[:, y, x])
    dropped_as_brown = keep & is_brown(red, green, blue)
    keep &= ~dropped_as_brown
    pale_red = np.quantile(density[0, ::2, ::2], 0.25)
    is_dark = red - pale_red >= LYMPHOCYTE_MIN_RED
    nuclei = keep_objects(labels, keep)
    return Objects(
        labels={"nuclei": nuclei},
        pigment=pigment_mask(density),
        is_dark=is_dark[keep],
        brown_count=int(dropped_as_brown.sum()),
    )


def is_brown(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Return where the colour is melanin's. Blood passes too, and is no nucleus either."""
    return (blue >= BROWN_MIN_BLUE_TO_GREEN * green) & (blue >= red)


def pigment_mask(density: np.ndarray) -> np.ndarray:
    """Return where there is melanin. The paper's threshold would also take any dark H&E for pigment."""
    red, green, blue = density
    is_not_blood = red > BLOOD_MAX_RED_TO_GREEN * green
    return ndimage.binary_opening(is_brown(red, green, blue) & (blue > PIGMENT_MIN_BLUE) & is_not_blood)
