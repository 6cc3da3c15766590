"""Real pairs of sections, spoilt in several ways, and pairs that do not belong together. See docs/measurements.md."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from common import Out, new_app, print_table, reference
from monai_apps.base.errors import SlideError
from monai_apps.explain.registration import register
from monai_apps.slides.reader import open_slide

app = new_app()
PAIRS = {
    "kidney": ("rat_kidney/Rat-Kidney_HE", "rat_kidney/Rat-Kidney_PanCytokeratin", 1),
    "lung": ("lung/He", "lung/CD31-3", 0.1),
}
Marked = tuple[np.ndarray, np.ndarray]
"""Pixels, and landmarks as (x, y)."""


def read(name: str, scale: float) -> Marked:
    marks = pd.read_csv(reference(f"registration/{name}.csv"))[["X", "Y"]].to_numpy()[:69] * scale
    return np.asarray(Image.open(reference(f"registration/{name}.jpg")).convert("RGB"), float), marks


def waves(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Smooth, with a spread of 1 and about four hills across."""
    coarse = random.normal(size=(6, 6))
    field = ndimage.zoom(coarse, np.divide(shape[:2], 6), order=3)
    return (field - field.mean()) / field.std()


def spoilt(ihc: Marked, how: str, random: np.random.Generator) -> Marked:
    (pixels, marks), glass = ihc, np.percentile(ihc[0], 95, axis=(0, 1))
    rows, cols = np.indices(pixels.shape[:2])
    if "bent" in how:
        shifts = [0.012 * pixels.shape[1] * waves(pixels.shape, random) for _ in range(2)]
        places = [rows + shifts[1], cols + shifts[0]]
        pixels = np.dstack(
            [ndimage.map_coordinates(own, places, order=1, mode="nearest") for own in pixels.transpose(2, 0, 1)]
        )
        start = marks
        for _ in range(10):
            marks = start - np.column_stack([ndimage.map_coordinates(own, marks.T[::-1], order=1) for own in shifts])
    strength = np.full(pixels.shape[:2], 0.25 if "faded" in how else 1.0)
    if "patchy" in how:
        strength *= np.exp(0.9 * waves(pixels.shape, random) - 0.7).clip(0.03, 1.5)
    if "torn" in how:
        across = (
            np.cos(angle := random.uniform(0, 2 * np.pi)) * cols
            + np.sin(angle) * rows
            + 20 * waves(pixels.shape, random)
        )
        strength *= across < np.quantile(across[pixels.mean(-1) < glass.mean() - 20], 0.6)
    pixels = glass * (pixels.clip(1) / glass) ** strength[..., None]
    return pixels + random.normal(0, 2, pixels.shape), marks


def turned(ihc: Marked, angle: float) -> Marked:
    glass = tuple(np.percentile(ihc[0], 95, axis=(0, 1)).astype(int).tolist())
    image = Image.fromarray(ihc[0].clip(0, 255).astype(np.uint8))
    result = image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=glass)
    moved = (ihc[1] - np.divide(image.size, 2)) @ [1, 1j] * np.exp(-1j * np.radians(angle))
    return np.asarray(result), np.column_stack([moved.real, moved.imag]) + np.divide(result.size, 2)


def shuffled(pixels: np.ndarray, inside: np.ndarray, random: np.random.Generator, side: int = 48) -> np.ndarray:
    """The same texture, in pieces from anywhere `inside`."""
    places, result = np.argwhere(ndimage.minimum_filter(inside, side + 2, mode="constant")) - side // 2, pixels.copy()
    for row, col in np.ndindex(len(pixels) // side, pixels.shape[1] // side):
        y, x = random.choice(places)
        result[row * side :][:side, col * side :][:, :side] = np.rot90(
            pixels[y : y + side, x : x + side], random.integers(4)
        )
    return result


def trials(seed: int) -> Iterator[tuple[str, Marked, Marked, bool]]:
    """A name, the H&E, the IHC, and whether they belong together."""
    random = np.random.default_rng(seed)
    pairs = {name: (read(he, scale), read(ihc, scale)) for name, (he, ihc, scale) in PAIRS.items()}
    for (name, (he, ihc)), (_, stranger) in zip(pairs.items(), reversed(pairs.values()), strict=True):
        for how in ("as it is", "faded", "patchy", "torn", "bent", "patchy, torn and bent"):
            yield f"{name}, {how}", he, turned(spoilt(ihc, how, random), random.uniform(0, 360)), True
        half = he[0].shape[1] // 2
        stained = ndimage.uniform_filter(ihc[0].mean(-1), 25) < np.percentile(ihc[0], 95) - 12
        inside = ndimage.binary_erosion(ndimage.binary_fill_holes(stained), iterations=15)
        others = {
            "the other organ": (he, stranger),
            "its other half": ((he[0][:, : half - 30], he[1]), (ihc[0][:, half + 30 :], ihc[1])),
            "its other half, from the right": ((he[0][:, half + 30 :], he[1]), (ihc[0][:, : half - 30], ihc[1])),
            "its outline, with the inside shuffled": (
                he,
                (np.where(inside[..., None], shuffled(ihc[0], inside, random), ihc[0]), ihc[1]),
            ),
        }
        for how, (fixed, moving) in others.items():
            yield f"{name}, {how}", fixed, turned(moving, random.uniform(0, 360)), False


@app.command()
def main(out: Out, seed: int = 1) -> None:
    """Errors are the landmarks' medians, in pixels of the H&E. `best` is that of an affine map fitted to them."""
    rows = []
    out.mkdir(parents=True, exist_ok=True)
    for number, (name, he, ihc, belong) in enumerate(trials(seed)):
        files = [Path(out, f"{seed}-{number}-{stain}.png") for stain in ("he", "ihc")]
        for file, (pixels, _) in zip(files, (he, ihc), strict=True):
            Image.fromarray(pixels.astype(np.uint8)).save(file, compress_level=1)
        marks, row = np.column_stack([ihc[1], np.ones(len(ihc[1]))]), {"trial": name}
        if belong:
            row["best"] = np.median(np.linalg.norm(marks @ np.linalg.lstsq(marks, he[1])[0] - he[1], axis=1))
        try:
            found = register(*(open_slide(file, 5) for file in files))
            row["outcome"] = found.describe()
            row["error"] = np.median(np.linalg.norm(marks @ found.ihc_to_he[:2].T - he[1], axis=1))
        except SlideError as error:
            row["outcome"] = f"refused: {str(error).partition(';')[0]}"
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    app()
