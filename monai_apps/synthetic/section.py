"""Draws an H&E section: stroma beside a tumour, coloured by the Beer-Lambert law.

Lengths are in microns. A point is a complex number, x + iy, so that multiplying turns and scales it.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageFilter

from monai_apps.tiling.stain import EOSIN, HAEMATOXYLIN, PIGMENT

# The grey level of the glass.
GLASS = 244
# The side of a patch that may mislead.
PATCH_UM = 256
# Ellipses are drawn as this polygon, stretched.
UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(12) / 12)
# How far apart a tumour's nuclei lie.
SPARSE_SPACING_UM = 21
CROWDED_SPACING_UM = 15
# The blur of the scanner's lens.
BLUR_UM = 0.4


@dataclass(frozen=True, kw_only=True)
class Appearance:
    """What differs from one slide to the next. The first two show in the tumour only."""

    large_round_nuclei: bool
    crowded_nuclei: bool
    misleading_share: float
    """The share of the tumour's patches that show the opposite of both."""
    haematoxylin: float
    """The strength of this stain, where 1 is usual."""
    eosin: float
    melanin: float
    """How pigmented the tumour is, from 0 to 1."""
    tint: tuple[float, float, float]
    """The scanner's factors on the optical densities of red, green and blue."""

    def colours(self, haematoxylin: np.ndarray | float, eosin: np.ndarray | float, melanin: float = 0) -> np.ndarray:
        """Return the RGB that these amounts of stain have on this slide."""
        haematoxylin_density = np.multiply.outer(haematoxylin, HAEMATOXYLIN * self.haematoxylin)
        eosin_density = np.multiply.outer(eosin, EOSIN * self.eosin)
        density = haematoxylin_density + eosin_density + melanin * PIGMENT
        return (GLASS * np.exp(-density * self.tint)).astype(np.uint8)


class Section:
    """One section. Its `tissue` and its `tumor` are shapes, which may be replaced before it is rendered."""

    def __init__(self, size_um: tuple[float, float], mpp: float, look: Appearance, random: np.random.Generator) -> None:
        self.size_um = size_um
        self.mpp = mpp
        self.appearance = look
        self.random = random
        width, height = size_um
        self.tissue = blob(random, 0.02 * width, 0.02 * height, 0.98 * width, 0.98 * height)
        tumor_left = random.choice([0.02, 0.33]) * width
        self.tumor = blob(random, tumor_left, 0.04 * height, tumor_left + 0.65 * width, 0.96 * height) & self.tissue
        self.image = Image.new("RGB", (round(width / mpp), round(height / mpp)), (GLASS, GLASS, GLASS))
        self.draw = ImageDraw.Draw(self.image)

    def render(self) -> Image.Image:
        """Draw the section, and return its picture."""
        self.fill_with_texture(self.tissue, haematoxylin=0.05, eosin=0.5, grain_um=(24, 4))
        self.fill_with_texture(self.tumor, haematoxylin=0.18, eosin=0.4, grain_um=(7, 7))
        self.draw_stromal_nuclei()
        self.draw_tumor_nuclei()
        self.draw_melanin()
        return self.image.filter(ImageFilter.BoxBlur(BLUR_UM / self.mpp))

    def draw_stromal_nuclei(self) -> None:
        stroma = self.tissue - self.tumor
        fibroblasts = self.scatter_points(stroma, spacing=30)
        self.draw_ellipses(fibroblasts, self.appearance.colours(haematoxylin=1.1, eosin=0.3), length=11, width=3.2)
        lymphocytes = self.scatter_points(stroma, spacing=45)
        self.draw_ellipses(lymphocytes, self.appearance.colours(haematoxylin=1.6, eosin=0.3), length=5, width=5)

    def draw_tumor_nuclei(self) -> None:
        """Draw nuclei with the slide's size and spacing, and with the opposite ones in its misleading patches."""
        appearance = self.appearance
        colour = appearance.colours(haematoxylin=1.15, eosin=0.35)
        patch_counts = [int(side / PATCH_UM) + 2 for side in self.size_um]
        misleading_patches = self.random.random(patch_counts) < appearance.misleading_share
        # Points are scattered over the whole tumour at both spacings, and each patch keeps those of one.
        for is_crowded, spacing in ((False, SPARSE_SPACING_UM), (True, CROWDED_SPACING_UM)):
            points = self.scatter_points(self.tumor, spacing)
            patch_cols = (points.real // PATCH_UM).astype(int)
            patch_rows = (points.imag // PATCH_UM).astype(int)
            misleading = misleading_patches[patch_cols, patch_rows]
            in_crowded_patch = misleading ^ appearance.crowded_nuclei
            large = misleading ^ appearance.large_round_nuclei
            kept = in_crowded_patch == is_crowded
            self.draw_ellipses(points[kept & ~large], colour, length=10, width=5.2)
            self.draw_ellipses(points[kept & large], colour, length=11, width=9.8)

    def draw_melanin(self) -> None:
        points = self.scatter_points(self.tumor, spacing=42)
        pigmented = self.random.random(len(points)) < self.appearance.melanin
        colour = self.appearance.colours(haematoxylin=0, eosin=0.1, melanin=2.6)
        self.draw_ellipses(points[pigmented], colour, length=13, width=10)

    def fill_with_texture(
        self, shape: shapely.Geometry, haematoxylin: float, eosin: float, grain_um: tuple[float, float]
    ) -> None:
        """Fill a shape with stain whose strength varies smoothly, in grains of the given width and height."""
        cols = max(2, round(self.size_um[0] / grain_um[0]))
        rows = max(2, round(self.size_um[1] / grain_um[1]))
        noise = Image.fromarray(self.random.integers(256, size=(rows, cols), dtype=np.uint8))
        texture = noise.resize(self.image.size, Image.Resampling.BILINEAR)
        strength = np.linspace(0.55, 1.45, 256)
        texture.putpalette(self.appearance.colours(haematoxylin * strength, eosin * strength).tobytes())
        mask = Image.new("1", self.image.size)
        outline = shapely.get_coordinates(shape) / self.mpp
        ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), fill=1)
        self.image.paste(texture, mask=mask)

    def scatter_points(self, shape: shapely.Geometry, spacing: float) -> np.ndarray:
        """Return points inside a shape. They lie on a shaken lattice, so that few nuclei touch."""
        width, height = self.size_um
        lattice_x, lattice_y = np.meshgrid(np.arange(0, width, spacing), np.arange(0, height, spacing))
        x = lattice_x.ravel() + self.random.uniform(-0.3, 0.3, lattice_x.size) * spacing
        y = lattice_y.ravel() + self.random.uniform(-0.3, 0.3, lattice_y.size) * spacing
        return (x + 1j * y)[shapely.contains_xy(shape, x, y)]

    def draw_ellipses(self, centres: np.ndarray, colour: np.ndarray, length: float, width: float) -> None:
        """Draw an ellipse at each centre, turned at random, and a little varied in size and shade."""
        count = len(centres)
        rotations = np.exp(1j * self.random.uniform(0, np.pi, count))
        scales = self.random.lognormal(0, 0.1, count)
        ellipse = UNIT_CIRCLE.real * length + 1j * UNIT_CIRCLE.imag * width
        corners = centres[:, None] + (rotations * scales)[:, None] * ellipse / 2
        outlines = (corners / self.mpp).view(float)  # Each row is x, y, x, y, and so on.
        shades = (colour * self.random.uniform(0.85, 1.15, (count, 1))).astype(int)
        for outline, shade in zip(outlines.tolist(), shades.tolist(), strict=True):
            self.draw.polygon(outline, fill=tuple(shade))


def blob(random: np.random.Generator, left: float, top: float, right: float, bottom: float) -> shapely.Polygon:
    """Return a box with round corners and a wavy edge."""
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    radius = (np.cos(angles) ** 4 + np.sin(angles) ** 4) ** -0.25  # A superellipse.
    waves = [0.01 * np.sin(wave_count * angles + random.uniform(0, 7)) for wave_count in (3, 5, 8)]
    radius *= 0.97 + sum(waves)
    x = (1 + radius * np.cos(angles)) / 2
    y = (1 + radius * np.sin(angles)) / 2
    return shapely.Polygon(np.column_stack([left + x * (right - left), top + y * (bottom - top)]))
