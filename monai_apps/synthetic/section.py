"""A drawing of an H&E section: stroma beside a tumour, coloured by the Beer-Lambert law. Lengths are microns."""

from dataclasses import dataclass

import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageFilter

from monai_apps.tiling.stain import EOSIN, HAEMATOXYLIN, PIGMENT

GLASS = 244
PATCH_UM = 256
CORNERS = np.exp(2j * np.pi * np.arange(12) / 12)


@dataclass(frozen=True, kw_only=True)
class Look:
    """What differs from one slide to the next. The first two show in the tumour only."""

    large_round_nuclei: bool
    crowded_nuclei: bool
    misleading_share: float
    """The share of 256 µm patches that show the opposite of both."""
    haematoxylin: float
    eosin: float
    melanin: float
    tint: tuple[float, float, float]

    def colours(self, haematoxylin: np.ndarray | float, eosin: np.ndarray | float, melanin: float = 0) -> np.ndarray:
        density = np.multiply.outer(haematoxylin, HAEMATOXYLIN * self.haematoxylin)
        density = density + np.multiply.outer(eosin, EOSIN * self.eosin) + melanin * PIGMENT
        return (GLASS * np.exp(-density * self.tint)).astype(np.uint8)


def blob(random: np.random.Generator, left: float, top: float, right: float, bottom: float) -> shapely.Polygon:
    """A box with round corners and a wavy edge."""
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    radius = (np.cos(angles) ** 4 + np.sin(angles) ** 4) ** -0.25
    radius *= 0.97 + sum(0.01 * np.sin(waves * angles + random.uniform(0, 7)) for waves in (3, 5, 8))
    x, y = (1 + radius * np.cos(angles)) / 2, (1 + radius * np.sin(angles)) / 2
    return shapely.Polygon(np.column_stack([left + x * (right - left), top + y * (bottom - top)]))


class Section:
    def __init__(self, size_um: tuple[float, float], mpp: float, look: Look, random: np.random.Generator) -> None:
        self.size_um, self.mpp, self.look, self.random = size_um, mpp, look, random
        width, height = size_um
        self.tissue = blob(random, 0.02 * width, 0.02 * height, 0.98 * width, 0.98 * height)
        left = random.choice([0.02, 0.33]) * width
        self.tumor = blob(random, left, 0.04 * height, left + 0.65 * width, 0.96 * height) & self.tissue
        self.image = Image.new("RGB", (round(width / mpp), round(height / mpp)), (GLASS,) * 3)
        self.draw = ImageDraw.Draw(self.image)

    def render(self) -> Image.Image:
        stroma = self.tissue - self.tumor
        self.wash(self.tissue, haematoxylin=0.05, eosin=0.5, grain_um=(24, 4))
        self.wash(self.tumor, haematoxylin=0.18, eosin=0.4, grain_um=(7, 7))
        self.ellipses(self.scatter(stroma, 30), 11, 3.2, self.look.colours(1.1, 0.3))
        self.ellipses(self.scatter(stroma, 45), 5, 5, self.look.colours(1.6, 0.3))
        self.tumor_nuclei()
        pigmented = self.scatter(self.tumor, 42)
        pigmented = pigmented[self.random.random(len(pigmented)) < self.look.melanin]
        self.ellipses(pigmented, 13, 10, self.look.colours(0, 0.1, melanin=2.6))
        return self.image.filter(ImageFilter.BoxBlur(0.4 / self.mpp))

    def wash(self, shape: shapely.Geometry, haematoxylin: float, eosin: float, grain_um: tuple[float, float]) -> None:
        grains = [max(2, round(side / grain)) for side, grain in zip(self.size_um, grain_um, strict=True)]
        texture = Image.fromarray(self.random.integers(256, size=grains[::-1], dtype=np.uint8))
        texture = texture.resize(self.image.size, Image.Resampling.BILINEAR)
        strength = np.linspace(0.55, 1.45, 256)
        texture.putpalette(self.look.colours(haematoxylin * strength, eosin * strength).tobytes())
        mask = Image.new("1", self.image.size)
        ImageDraw.Draw(mask).polygon((shapely.get_coordinates(shape) / self.mpp).ravel().tolist(), 1)
        self.image.paste(texture, mask=mask)

    def scatter(self, shape: shapely.Geometry, spacing: float) -> np.ndarray:
        """Points as complex numbers, on a shaken lattice so that few touch."""
        x, y = np.meshgrid(*(np.arange(0, side, spacing) for side in self.size_um))
        x, y = (axis.ravel() + self.random.uniform(-0.3, 0.3, axis.size) * spacing for axis in (x, y))
        return (x + 1j * y)[shapely.contains_xy(shape, x, y)]

    def tumor_nuclei(self) -> None:
        patches = self.random.random([int(side / PATCH_UM) + 2 for side in self.size_um]) < self.look.misleading_share
        for crowded, spacing in ((False, 21), (True, 15)):
            points = self.scatter(self.tumor, spacing)
            opposite = patches[(points.real // PATCH_UM).astype(int), (points.imag // PATCH_UM).astype(int)]
            here = (opposite ^ self.look.crowded_nuclei) == crowded
            for large, (length, width) in ((False, (10, 5.2)), (True, (11, 9.8))):
                chosen = here & ((opposite ^ self.look.large_round_nuclei) == large)
                self.ellipses(points[chosen], length, width, self.look.colours(1.15, 0.35))

    def ellipses(self, centres: np.ndarray, length: float, width: float, colour: np.ndarray) -> None:
        count = len(centres)
        turned = np.exp(1j * self.random.uniform(0, np.pi, count)) * self.random.lognormal(0, 0.1, count)
        corners = centres[:, None] + turned[:, None] * (CORNERS.real * length + 1j * CORNERS.imag * width) / 2
        shades = (colour * self.random.uniform(0.85, 1.15, (count, 1))).astype(int)
        for outline, shade in zip((corners / self.mpp).view(float).tolist(), shades.tolist(), strict=True):
            self.draw.polygon(outline, tuple(shade))
