"""CellProfiler 4's shape features, for all of a tile's objects at once. One by one they cost more than segmenting."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from contourpy import contour_generator
from scipy import ndimage


class Feature(NamedTuple):
    """What CellProfiler calls a feature, and how it scales with the size of a pixel."""

    cellprofiler_name: str
    length_power: int
    """2 for an area, 1 for a length, and 0 for a number without a unit."""


FEATURES = {
    "area_um2": Feature("Area", 2),
    "compactness": Feature("Compactness", 0),
    "eccentricity": Feature("Eccentricity", 0),
    "euler_number": Feature("EulerNumber", 0),
    "extent": Feature("Extent", 0),
    "form_factor": Feature("FormFactor", 0),
    "major_axis_um": Feature("MajorAxisLength", 1),
    "minor_axis_um": Feature("MinorAxisLength", 1),
    "max_feret_um": Feature("MaxFeretDiameter", 1),
    "min_feret_um": Feature("MinFeretDiameter", 1),
    "max_radius_um": Feature("MaximumRadius", 1),
    "mean_radius_um": Feature("MeanRadius", 1),
    "median_radius_um": Feature("MedianRadius", 1),
    "orientation_degrees": Feature("Orientation", 0),
    "perimeter_um": Feature("Perimeter", 1),
    "solidity": Feature("Solidity", 0),
}
# Benkrid's perimeter: a border pixel's length, by how many border pixels adjoin it at a side and at a corner.
BORDER_LENGTH = np.zeros((5, 5))
BORDER_LENGTH[2:4, :3] = 1
BORDER_LENGTH[0, 2] = BORDER_LENGTH[1, 3] = math.sqrt(2)
BORDER_LENGTH[1, 1:3] = (1 + math.sqrt(2)) / 2
PIXEL_SIDES = np.array([(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)])
"""The steps from a pixel's centre to the middles of its sides."""
CONTOUR_LEVEL = 0.49
"""Just under a half, so that pixels that meet at a corner stay one shape."""


class Shapes:
    """The objects of a label image, ready to be measured together.

    They are copied side by side onto one binary image, the strip, with a pixel of background round each. There none
    touches another, so one distance transform or one tracing of contours serves them all. An object's index is its
    label less 1.

    Attributes:
        count: The number of objects.
        sizes: For each object, the width and height of its box.
        starts: For each object, the column of the strip at which it starts.
        shifts: For each object, the (x, y) to add to go from the strip back to the tile.
        areas: For each object, its number of pixels.
        x, y: For each object pixel, its place on the strip. The pixels are in the order of their objects.
        owners: For each object pixel, the index of its object.
    """

    def __init__(self, labels: np.ndarray) -> None:
        self.count = int(labels.max())
        slices = ndimage.find_objects(labels)
        boxes = np.array([(cols.start, rows.start, cols.stop, rows.stop) for rows, cols in slices]).reshape(-1, 4)
        self.sizes = boxes[:, 2:] - boxes[:, :2]
        widths = self.sizes[:, 0]
        self.starts = np.cumsum(widths + 1) - widths
        corners_on_strip = np.column_stack([self.starts, np.ones(self.count, int)])
        self.shifts = boxes[:, :2] - corners_on_strip

        y, x = np.nonzero(labels)
        by_object = np.argsort(labels[y, x], kind="stable")
        self.owners = labels[y, x][by_object].astype(int) - 1
        on_strip = np.column_stack([x, y])[by_object] - self.shifts[self.owners]
        self.x, self.y = on_strip.T.astype(int)
        self.strip = np.zeros((self.y.max(initial=0) + 2, self.x.max(initial=0) + 2), bool)
        self.strip[self.y, self.x] = True
        self.areas = np.bincount(self.owners, minlength=self.count)

    def features(self, mpp: float) -> dict[str, np.ndarray]:
        """Return each of `FEATURES`, with a value for each object."""
        if not self.count:
            return {name: np.empty(0) for name in FEATURES}
        depth = ndimage.distance_transform_edt(self.strip)[self.y, self.x]
        on_border = depth == 1
        perimeter = self.perimeter(on_border)
        compactness = perimeter**2 / (4 * math.pi * self.areas)
        in_pixels = {
            "Area": self.areas,
            "Extent": self.areas / self.sizes.prod(axis=1),
            "Perimeter": perimeter,
            "Compactness": compactness,
            "FormFactor": 1 / compactness,
            "EulerNumber": self.euler_number(),
            **self.ellipse_features(),
            **self.radius_features(depth),
            **self.hull_features(on_border),
        }
        return {
            name: in_pixels[feature.cellprofiler_name] * mpp**feature.length_power for name, feature in FEATURES.items()
        }

    @cached_property
    def centres(self) -> np.ndarray:
        """Each object's (x, y) in the tile, whose top left corner is (0, 0)."""
        return np.column_stack([self.mean_by_object(self.x), self.mean_by_object(self.y)]) + self.shifts + 0.5

    def outlines(self) -> list[np.ndarray]:
        """Return each object's outer ring, in the coordinates of `centres`."""
        if not self.count:
            return []
        rings = [np.empty((0, 2))] * self.count
        for line in contour_generator(z=self.strip.astype(float)).lines(CONTOUR_LEVEL):
            ring = np.asarray(line)
            owner = int(self.owner_at(ring[:, 0].mean()))
            if len(ring) > len(rings[owner]):  # The shorter contours of an object are its holes.
                rings[owner] = ring + self.shifts[owner] + 0.5
        return [drop_straight_points(ring) for ring in rings]

    def mean_by_object(self, pixel_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, weights=pixel_values, minlength=self.count) / self.areas

    def owner_at(self, x: np.ndarray) -> np.ndarray:
        """Return the index of the object to which each column of the strip belongs."""
        return np.searchsorted(self.starts, x, "right") - 1

    def ellipse_features(self) -> dict[str, np.ndarray]:
        """Return the features of the ellipse that has each object's second moments."""
        x = self.x - self.mean_by_object(self.x)[self.owners]
        y = self.y - self.mean_by_object(self.y)[self.owners]
        variance_x = self.mean_by_object(x * x)
        variance_y = self.mean_by_object(y * y)
        covariance = self.mean_by_object(x * y)
        # The variances along the ellipse's axes are `middle` plus and minus `half_gap`.
        middle = (variance_x + variance_y) / 2
        half_gap = np.hypot((variance_x - variance_y) / 2, covariance)
        return {
            "MajorAxisLength": 4 * np.sqrt(middle + half_gap),
            "MinorAxisLength": 4 * np.sqrt((middle - half_gap).clip(min=0)),
            "Eccentricity": np.sqrt(2 * half_gap / (middle + half_gap)),
            "Orientation": np.degrees(np.arctan2(2 * covariance, variance_y - variance_x) / 2),
        }

    def radius_features(self, depth: np.ndarray) -> dict[str, np.ndarray]:
        """Return each object's statistics of `depth`, which is its pixels' distance from the background."""
        ascending = depth[np.lexsort([depth, self.owners])]
        first = np.cumsum(self.areas) - self.areas
        return {
            "MaximumRadius": ascending[first + self.areas - 1],
            "MeanRadius": self.mean_by_object(depth),
            "MedianRadius": (ascending[first + (self.areas - 1) // 2] + ascending[first + self.areas // 2]) / 2,
        }

    def perimeter(self, on_border: np.ndarray) -> np.ndarray:
        x = self.x[on_border]
        y = self.y[on_border]
        border = np.zeros(self.strip.shape, int)
        border[y, x] = 1
        sides = border[y - 1, x] + border[y + 1, x] + border[y, x - 1] + border[y, x + 1]
        corners = border[y - 1, x - 1] + border[y - 1, x + 1] + border[y + 1, x - 1] + border[y + 1, x + 1]
        return np.bincount(self.owners[on_border], weights=BORDER_LENGTH[sides, corners], minlength=self.count)

    def euler_number(self) -> np.ndarray:
        """Return 1 less each object's number of holes."""
        gaps, _ = ndimage.label(~self.strip)
        holes = ndimage.find_objects(gaps)[1:]  # The first gap is the background round all objects.
        hole_columns = np.array([cols.start for _, cols in holes], int)
        return 1 - np.bincount(self.owner_at(hole_columns), minlength=self.count)

    def hull_features(self, on_border: np.ndarray) -> dict[str, np.ndarray]:
        """Return the features of each object's convex hull."""
        points = np.column_stack([self.x, self.y])[on_border].astype(float)
        hulls = shapely.convex_hull(shapely.linestrings(points, indices=self.owners[on_border]))
        corners, corner_owners = shapely.get_coordinates(hulls, return_index=True)
        return {
            "MaxFeretDiameter": longest_distances(corners, corner_owners),
            "MinFeretDiameter": shapely.length(shapely.minimum_width(hulls)),
            "Solidity": self.areas / (self.areas + self.background_in_hulls(corners, corner_owners)),
        }

    def background_in_hulls(self, corners: np.ndarray, corner_owners: np.ndarray) -> np.ndarray:
        """Return how many background pixels lie in each hull, once it is grown from pixels' centres to their sides."""
        sides = (corners[:, None] + PIXEL_SIDES).reshape(-1, 2)
        hulls = shapely.convex_hull(shapely.linestrings(sides, indices=corner_owners.repeat(len(PIXEL_SIDES))))
        shapely.prepare(hulls)
        y, x = np.nonzero(~self.strip[:, 1:])  # The first column belongs to no object.
        x = x + 1
        owners = self.owner_at(x)
        in_box = y <= self.sizes[owners, 1]
        in_hull = shapely.intersects_xy(hulls[owners[in_box]], x[in_box], y[in_box])
        return np.bincount(owners[in_box], weights=in_hull, minlength=self.count)


def longest_distances(points: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return the greatest distance between two points of each owner. The points are in the order of their owners."""
    counts = np.bincount(owners)
    first = np.cumsum(counts) - counts
    # Each owner gets a row of the same length, in which its points repeat.
    indices = first[:, None] + np.arange(counts.max()) % counts[:, None]
    as_complex = (points @ [1, 1j])[indices]
    return np.abs(as_complex[:, None] - as_complex[..., None]).max(axis=(1, 2))


def drop_straight_points(ring: np.ndarray) -> np.ndarray:
    """Return a closed ring without the points that lie on a straight stretch."""
    steps = np.diff(ring, axis=0)
    cross_products = steps[:-1, 0] * steps[1:, 1] - steps[:-1, 1] * steps[1:, 0]
    is_turn = np.abs(cross_products) > 0.05
    return ring[np.concatenate([[True], is_turn, [True]])]
