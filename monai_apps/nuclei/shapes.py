"""CellProfiler 4's shape features, for all of a tile's objects at once: one by one they cost more than segmenting."""

import math
from functools import cached_property

import numpy as np
import shapely
from contourpy import contour_generator
from scipy import ndimage

# Each feature's name here, its name in CellProfiler, and the power of a length that it is.
FEATURES = {
    "area_um2": ("Area", 2),
    "compactness": ("Compactness", 0),
    "eccentricity": ("Eccentricity", 0),
    "euler_number": ("EulerNumber", 0),
    "extent": ("Extent", 0),
    "form_factor": ("FormFactor", 0),
    "major_axis_um": ("MajorAxisLength", 1),
    "minor_axis_um": ("MinorAxisLength", 1),
    "max_feret_um": ("MaxFeretDiameter", 1),
    "min_feret_um": ("MinFeretDiameter", 1),
    "max_radius_um": ("MaximumRadius", 1),
    "mean_radius_um": ("MeanRadius", 1),
    "median_radius_um": ("MedianRadius", 1),
    "orientation_degrees": ("Orientation", 0),
    "perimeter_um": ("Perimeter", 1),
    "solidity": ("Solidity", 0),
}
# Benkrid's perimeter: a border pixel's length, by how many border pixels adjoin it at a side and at a corner.
BORDER_LENGTH = np.zeros((5, 5))
BORDER_LENGTH[2:4, :3] = 1
BORDER_LENGTH[0, 2] = BORDER_LENGTH[1, 3] = math.sqrt(2)
BORDER_LENGTH[1, 1:3] = (1 + math.sqrt(2)) / 2
PIXEL_SIDES = np.array([(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)])


class Shapes:
    """The objects of a label image, laid side by side on a strip so that none touches another."""

    def __init__(self, labels: np.ndarray) -> None:
        self.count = int(labels.max())
        boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels)]).reshape(-1, 4)
        self.sizes = boxes[:, 2:] - boxes[:, :2]
        self.starts = np.cumsum(self.sizes[:, 0] + 1) - self.sizes[:, 0]
        self.shifts = boxes[:, :2] - np.column_stack([self.starts, np.ones(self.count, int)])
        y, x = np.nonzero(labels)
        order = np.argsort(labels[y, x], kind="stable")
        self.owners = labels[y, x][order].astype(int) - 1
        self.x, self.y = (np.column_stack([x, y])[order] - self.shifts[self.owners]).T.astype(int)
        self.strip = np.zeros((self.y.max(initial=0) + 2, self.x.max(initial=0) + 2), bool)
        self.strip[self.y, self.x] = True
        self.areas = np.bincount(self.owners, minlength=self.count)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, values, self.count) / self.areas

    def owner_at(self, x: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, x, "right") - 1

    @cached_property
    def centres(self) -> np.ndarray:
        """(x, y) in the tile, where its corner is (0, 0)."""
        return np.column_stack([self.mean(self.x), self.mean(self.y)]) + self.shifts + 0.5

    def features(self, mpp: float) -> dict[str, np.ndarray]:
        if not self.count:
            return {name: np.empty(0) for name in FEATURES}
        depth = ndimage.distance_transform_edt(self.strip)[self.y, self.x]
        perimeter = self.perimeter(depth == 1)
        found = {"Area": self.areas, "Extent": self.areas / self.sizes.prod(1), "Perimeter": perimeter}
        found |= self.axes() | self.radii(depth) | self.hulls(depth == 1) | {"EulerNumber": self.euler_number()}
        found["Compactness"] = perimeter**2 / (4 * math.pi * self.areas)
        found["FormFactor"] = 1 / found["Compactness"]
        return {name: found[theirs] * mpp**power for name, (theirs, power) in FEATURES.items()}

    def axes(self) -> dict[str, np.ndarray]:
        x, y = self.x - self.mean(self.x)[self.owners], self.y - self.mean(self.y)[self.owners]
        across, down, both = self.mean(x * x), self.mean(y * y), self.mean(x * y)
        middle, reach = (across + down) / 2, np.hypot((across - down) / 2, both)
        return {
            "MajorAxisLength": 4 * np.sqrt(middle + reach),
            "MinorAxisLength": 4 * np.sqrt((middle - reach).clip(min=0)),
            "Eccentricity": np.sqrt(2 * reach / (middle + reach)),
            "Orientation": np.degrees(np.arctan2(2 * both, down - across) / 2),
        }

    def radii(self, depth: np.ndarray) -> dict[str, np.ndarray]:
        ranked, first = depth[np.lexsort([depth, self.owners])], np.cumsum(self.areas) - self.areas
        median = (ranked[first + (self.areas - 1) // 2] + ranked[first + self.areas // 2]) / 2
        return {"MaximumRadius": ranked[first + self.areas - 1], "MeanRadius": self.mean(depth), "MedianRadius": median}

    def perimeter(self, on_border: np.ndarray) -> np.ndarray:
        x, y, border = self.x[on_border], self.y[on_border], np.zeros(self.strip.shape, int)
        border[y, x] = 1
        sides = border[y - 1, x] + border[y + 1, x] + border[y, x - 1] + border[y, x + 1]
        corners = border[y - 1, x - 1] + border[y - 1, x + 1] + border[y + 1, x - 1] + border[y + 1, x + 1]
        return np.bincount(self.owners[on_border], BORDER_LENGTH[sides, corners], self.count)

    def euler_number(self) -> np.ndarray:
        holes = ndimage.find_objects(ndimage.label(~self.strip)[0])[1:]
        return 1 - np.bincount(self.owner_at(np.array([x.start for _, x in holes], int)), minlength=self.count)

    def hulls(self, on_border: np.ndarray) -> dict[str, np.ndarray]:
        points = np.column_stack([self.x, self.y])[on_border].astype(float)
        hulls = shapely.convex_hull(shapely.linestrings(points, indices=self.owners[on_border]))
        corners, owners = shapely.get_coordinates(hulls, return_index=True)
        counts = np.bincount(owners)
        padded = (corners @ [1, 1j])[(np.cumsum(counts) - counts)[:, None] + np.arange(counts.max()) % counts[:, None]]
        whole_pixels = shapely.linestrings((corners[:, None] + PIXEL_SIDES).reshape(-1, 2), indices=owners.repeat(4))
        y, x = np.nonzero(~self.strip[:, 1:])
        owners = self.owner_at(x + 1)
        near = y <= self.sizes[owners, 1]
        wrapped = shapely.convex_hull(whole_pixels)
        shapely.prepare(wrapped)
        inside = shapely.intersects_xy(wrapped[owners[near]], x[near] + 1, y[near])
        return {
            "MaxFeretDiameter": np.abs(padded[:, None] - padded[..., None]).max((1, 2)),
            "MinFeretDiameter": shapely.length(shapely.minimum_width(hulls)),
            "Solidity": self.areas / (self.areas + np.bincount(owners[near], inside, self.count)),
        }

    def outlines(self) -> list[np.ndarray]:
        """Each object's outer ring, in the coordinates of `centres`."""
        rings = [np.empty((0, 2))] * self.count
        # Just under a half, so that pixels that meet at a corner stay one shape.
        for line in contour_generator(z=self.strip.astype(float)).lines(0.49) if self.count else []:
            ring = np.asarray(line)
            owner = int(self.owner_at(ring[:, 0].mean()))
            rings[owner] = max(rings[owner], ring + self.shifts[owner] + 0.5, key=len)
        return [corners_of(ring) for ring in rings]


def corners_of(ring: np.ndarray) -> np.ndarray:
    """A closed ring without the points that lie on a straight stretch."""
    steps = np.diff(ring, axis=0)
    turns = np.abs(steps[:-1, 0] * steps[1:, 1] - steps[:-1, 1] * steps[1:, 0]) > 0.05
    return ring[np.concatenate([[True], turns, [True]])]
