"""Operations on label images, in which 0 is background and each object's pixels hold its number."""

import numpy as np
from scipy import ndimage


def labels_on_border(labels: np.ndarray) -> np.ndarray:
    """Return the values along the image's four sides, with repeats."""
    return np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])


def keep_objects(labels: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Return the objects for which `keep[number]` is true, numbered from 1 again. `keep[0]` is set to false."""
    keep[0] = False
    new_numbers = np.cumsum(keep, dtype=np.int32) * keep
    return new_numbers[labels]


def fill_holes(mask: np.ndarray, smaller_than: float) -> np.ndarray:
    """Return the mask with its holes of less than `smaller_than` pixels filled."""
    gaps, _ = ndimage.label(~mask)
    is_hole = np.bincount(gaps.ravel()) < smaller_than
    is_hole[labels_on_border(gaps)] = False
    return mask | is_hole[gaps]


def fill_objects(labels: np.ndarray) -> np.ndarray:
    """Give each object the background that it alone encloses. `labels` is changed in place, and returned."""
    gaps, count = ndimage.label(labels == 0)
    height, width = labels.shape
    for number, (rows, cols) in enumerate(ndimage.find_objects(gaps, count), 1):
        if rows.start == 0 or cols.start == 0 or rows.stop == height or cols.stop == width:
            continue
        around = np.s_[rows.start - 1 : rows.stop + 1, cols.start - 1 : cols.stop + 1]
        hole = gaps[around] == number
        neighbours = np.unique(labels[around][ndimage.binary_dilation(hole) & ~hole])
        if len(neighbours) == 1:
            labels[around][hole] = neighbours[0]
    return labels
