"""Real pairs of sections, spoilt in several ways, and pairs that do not belong together. See docs/measurements.md."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from common import Out, new_app, print_table, reference
from monai_apps.base.errors import SlideError
from monai_apps.explain.registration import register
from monai_apps.slides.reader import open_slide

app = new_app()
# The H&E picture, the IHC picture, and the scale from the landmarks' coordinates to the pictures' pixels.
PAIRS = {
    "kidney": ("rat_kidney/Rat-Kidney_HE", "rat_kidney/Rat-Kidney_PanCytokeratin", 1),
    "lung": ("lung/He", "lung/CD31-3", 0.1),
}
LANDMARKS = 69
MPP = 5
DAMAGE = {
    "as it is": set(),
    "faded": {"faded"},
    "patchy": {"patchy"},
    "torn": {"torn"},
    "bent": {"bent"},
    "patchy, torn and bent": {"patchy", "torn", "bent"},
}


class Section(NamedTuple):
    """A picture, and its landmarks as (x, y)."""

    pixels: np.ndarray
    landmarks: np.ndarray


class Trial(NamedTuple):
    """Two sections to register."""

    name: str
    he: Section
    ihc: Section
    belong_together: bool


def read_section(name: str, scale: float) -> Section:
    pixels = np.asarray(Image.open(reference(f"registration/{name}.jpg")).convert("RGB"), float)
    landmarks = pd.read_csv(reference(f"registration/{name}.csv"))[["X", "Y"]].to_numpy()
    return Section(pixels, landmarks[:LANDMARKS] * scale)


def glass_colour(pixels: np.ndarray) -> np.ndarray:
    return np.percentile(pixels, 95, axis=(0, 1))


def random_waves(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Return a smooth field with a spread of 1 and about four hills across."""
    coarse = random.normal(size=(6, 6))
    field = ndimage.zoom(coarse, np.divide(shape[:2], 6), order=3)
    return (field - field.mean()) / field.std()


def bend(section: Section, random: np.random.Generator) -> Section:
    height, width = section.pixels.shape[:2]
    shift_x = 0.012 * width * random_waves((height, width), random)
    shift_y = 0.012 * width * random_waves((height, width), random)
    rows, cols = np.indices((height, width))
    sources = [rows + shift_y, cols + shift_x]
    channels = np.moveaxis(section.pixels, -1, 0)
    pixels = np.dstack([ndimage.map_coordinates(channel, sources, order=1, mode="nearest") for channel in channels])
    # The field tells where each pixel came from, so a landmark's new place is found by iteration.
    landmarks = section.landmarks
    for _ in range(10):
        shifts = [ndimage.map_coordinates(field, landmarks.T[::-1], order=1) for field in (shift_x, shift_y)]
        landmarks = section.landmarks - np.column_stack(shifts)
    return Section(pixels, landmarks)


def left_after_tear(tissue: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return the side of a wavy line that holds 60% of the tissue."""
    rows, cols = np.indices(tissue.shape)
    angle = random.uniform(0, 2 * np.pi)
    across = np.cos(angle) * cols + np.sin(angle) * rows + 20 * random_waves(tissue.shape, random)
    return across < np.quantile(across[tissue], 0.6)


def spoil(section: Section, damage: set[str], random: np.random.Generator) -> Section:
    """Return the section with each kind of damage, and some noise."""
    glass = glass_colour(section.pixels)
    pixels, landmarks = bend(section, random) if "bent" in damage else section
    stain_strength = np.full(pixels.shape[:2], 0.25 if "faded" in damage else 1.0)
    if "patchy" in damage:
        stain_strength *= np.exp(0.9 * random_waves(pixels.shape, random) - 0.7).clip(0.03, 1.5)
    if "torn" in damage:
        stain_strength *= left_after_tear(pixels.mean(axis=-1) < glass.mean() - 20, random)
    pixels = glass * (pixels.clip(1) / glass) ** stain_strength[..., None]
    return Section(pixels + random.normal(0, 2, pixels.shape), landmarks)


def rotate(section: Section, degrees: float) -> Section:
    glass = tuple(glass_colour(section.pixels).astype(int).tolist())
    image = Image.fromarray(section.pixels.clip(0, 255).astype(np.uint8))
    rotated = image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=glass)
    from_centre = (section.landmarks - np.divide(image.size, 2)) @ [1, 1j] * np.exp(-1j * np.radians(degrees))
    landmarks = np.column_stack([from_centre.real, from_centre.imag]) + np.divide(rotated.size, 2)
    return Section(np.asarray(rotated), landmarks)


def shuffle_inside(section: Section, random: np.random.Generator, side: int = 48) -> Section:
    """Return the section with its outline kept, and its inside made of squares from anywhere in it."""
    pixels = section.pixels
    stained = ndimage.uniform_filter(pixels.mean(axis=-1), 25) < np.percentile(pixels, 95) - 12
    inside = ndimage.binary_erosion(ndimage.binary_fill_holes(stained), iterations=15)
    corners = np.argwhere(ndimage.minimum_filter(inside, side + 2, mode="constant")) - side // 2
    mosaic = pixels.copy()
    for row, col in np.ndindex(pixels.shape[0] // side, pixels.shape[1] // side):
        y, x = random.choice(corners)
        square = np.rot90(pixels[y : y + side, x : x + side], int(random.integers(4)))
        mosaic[row * side : (row + 1) * side, col * side : (col + 1) * side] = square
    return Section(np.where(inside[..., None], mosaic, pixels), section.landmarks)


def columns(section: Section, kept: slice) -> Section:
    """Return a part of the picture. Its landmarks are of no more use."""
    return Section(section.pixels[:, kept], section.landmarks)


def trials(seed: int) -> Iterator[Trial]:
    random = np.random.default_rng(seed)
    he_sections = {organ: read_section(he, scale) for organ, (he, _, scale) in PAIRS.items()}
    ihc_sections = {organ: read_section(ihc, scale) for organ, (_, ihc, scale) in PAIRS.items()}
    for organ, other_organ in zip(PAIRS, reversed(PAIRS), strict=True):
        he = he_sections[organ]
        ihc = ihc_sections[organ]
        for name, damage in DAMAGE.items():
            spoilt = spoil(ihc, damage, random)
            yield Trial(f"{organ}, {name}", he, rotate(spoilt, random.uniform(0, 360)), belong_together=True)

        middle = he.pixels.shape[1] // 2
        left = slice(None, middle - 30)
        right = slice(middle + 30, None)
        mismatches = {
            "the other organ": (he, ihc_sections[other_organ]),
            "its other half": (columns(he, left), columns(ihc, right)),
            "its other half, from the right": (columns(he, right), columns(ihc, left)),
            "its outline, with the inside shuffled": (he, shuffle_inside(ihc, random)),
        }
        for name, (fixed, moving) in mismatches.items():
            yield Trial(f"{organ}, {name}", fixed, rotate(moving, random.uniform(0, 360)), belong_together=False)


def run_trial(trial: Trial, he_file: Path, ihc_file: Path) -> dict[str, object]:
    """Save both pictures, register them, and return the trial's row of the table."""
    Image.fromarray(trial.he.pixels.astype(np.uint8)).save(he_file, compress_level=1)
    Image.fromarray(trial.ihc.pixels.astype(np.uint8)).save(ihc_file, compress_level=1)
    ihc_points = np.column_stack([trial.ihc.landmarks, np.ones(len(trial.ihc.landmarks))])

    def median_error(affine: np.ndarray) -> float:
        return np.median(np.linalg.norm(ihc_points @ affine - trial.he.landmarks, axis=1))

    row: dict[str, object] = {"trial": trial.name}
    if trial.belong_together:
        row["best"] = median_error(np.linalg.lstsq(ihc_points, trial.he.landmarks)[0])
    try:
        registration = register(open_slide(he_file, MPP), open_slide(ihc_file, MPP))
    except SlideError as error:
        return row | {"outcome": f"refused: {error.problem.located_cause}"}
    return row | {"outcome": registration.describe(), "error": median_error(registration.ihc_to_he[:2].T)}


@app.command()
def main(out: Out, seed: int = 1) -> None:
    """Errors are the landmarks' medians, in pixels of the H&E. `best` is that of an affine map fitted to them."""
    out.mkdir(parents=True, exist_ok=True)
    rows = [
        run_trial(trial, he_file=out / f"{seed}-{number}-he.png", ihc_file=out / f"{seed}-{number}-ihc.png")
        for number, trial in enumerate(trials(seed))
    ]
    print_table(rows)


if __name__ == "__main__":
    app()
