"""`melapath register`: carry outlines from an IHC section to the H&E slide."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from PIL import Image
from scipy import ndimage

from monai_apps.base.errors import SlideError, remarks
from monai_apps.explain.alignment import align, shift, warp
from monai_apps.outlines.files import read_outlines
from monai_apps.outlines.formats import Kind
from monai_apps.outlines.regions import drawn_in, less_negatives, passed_over_in
from monai_apps.output.files import write_text
from monai_apps.output.ownership import claim, discard_matching
from monai_apps.reports.picture import save_png
from monai_apps.slides.reader import open_slide
from monai_apps.slides.slide import Slide
from monai_apps.tiling.tissue import Overview, read_overview

WORKING_PX = 640
CHECKER_PX = 80
FILES = ("annotation.geojson", "checkerboard.png", "transform.json")


@dataclass(frozen=True)
class Registration:
    ihc_to_he: np.ndarray
    """For (x, y, 1) in level-0 pixels."""
    agreement: float
    bend_um: float
    checkerboard: Image.Image

    def carry(self, shape: shapely.Geometry) -> shapely.Geometry:
        return shapely.transform(shape, lambda points: points @ self.ihc_to_he[:2, :2].T + self.ihc_to_he[:2, 2])

    def describe(self) -> str:
        (a, b), (c, d) = self.ihc_to_he[:2, :2]
        mirrored = a * d < b * c
        angle = math.degrees(math.atan2(-c - b, d - a) if mirrored else math.atan2(c - b, a + d))
        turn = f"{'mirrored and ' * int(mirrored)}turned {round(angle)}° clockwise"
        return f"{turn}; {self.agreement:.0%} of the tissue matches, typically to within {self.bend_um:.0f} µm"

    def save_checkerboard(self, path: Path) -> None:
        save_png(path, self.checkerboard)


def open_named(path: Path, mpp: float | None, fallback_mpp: float | None) -> Slide:
    """With two slides in play, an error must say which."""
    try:
        return open_slide(path, mpp, fallback_mpp)
    except SlideError as error:
        raise SlideError(f"{path.name}: {error}") from error


def tissue_box(slide: Slide, overview: Overview) -> np.ndarray:
    """In overview pixels, with a margin. Dust is left outside."""
    rows, cols = np.nonzero(ndimage.binary_opening(overview.tissue, iterations=2))
    if not len(rows):
        raise SlideError(f"{slide.path.name}: no tissue found, so nothing to align; check the file")
    (left, right), (top, bottom) = np.percentile([cols, rows], [0.1, 99.9], axis=1).T
    margin = 0.05 * max(right - left, bottom - top) + 1
    return (np.array([left, top, right, bottom]) + margin * np.array([-1, -1, 1, 1])).clip(
        0, overview.tissue.shape[::-1] * 2
    )


def working_picture(slide: Slide, overview: Overview, box: np.ndarray, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    """RGB at `mpp`, and the map from its pixel indices to level-0 positions."""
    steps = np.array([overview.step_x, overview.step_y])
    size = ((box[2:] - box[:2]) * steps * slide.mpp / mpp).round().clip(min=1).astype(int)
    picture = Image.fromarray(overview.pixels).resize(tuple(size), Image.Resampling.BICUBIC, tuple(box))
    return np.asarray(picture), shift(*box[:2] * steps) @ np.diag([*(box[2:] - box[:2]) * steps / size, 1]) @ shift(
        0.5, 0.5
    )


def density(picture: np.ndarray) -> np.ndarray:
    """0 on glass, and about 1 in tissue, however pale the stain, and whatever stains strongly in places."""
    grey = picture.mean(-1)
    dark = np.log(np.percentile(grey, 95) / grey.clip(1)).clip(min=0)
    smooth = ndimage.uniform_filter(dark, 5)
    stained = dark[smooth > np.percentile(smooth, 90) / 5]
    return (dark / (np.median(stained) if len(stained) else 1)).clip(max=1.3)


def register(he: Slide, ihc: Slide) -> Registration:
    views = [
        (slide, overview, tissue_box(slide, overview)) for slide in (he, ihc) for overview in [read_overview(slide)]
    ]
    mpp = max((box[2:] - box[:2]).max() * overview.step_x * slide.mpp for slide, overview, box in views) / WORKING_PX
    (fixed, he_places), (moving, ihc_places) = (working_picture(*view, mpp) for view in views)
    if min(*fixed.shape[:2], *moving.shape[:2]) < WORKING_PX / 16:
        raise SlideError("one section is far smaller than the other; check the scale of both")
    alignment = align(density(fixed), density(moving))
    warped = 255 - np.dstack(
        [warp(255 - colour, alignment.matrix, fixed.shape) for colour in np.moveaxis(moving, -1, 0)]
    )
    black_squares = (np.indices(fixed.shape[:2]) // CHECKER_PX).sum(0) % 2 == 0
    checkerboard = Image.fromarray(np.where(black_squares[..., None], fixed, warped))
    return Registration(
        he_places @ np.linalg.inv(ihc_places @ alignment.matrix),
        alignment.agreement,
        alignment.bend * mpp,
        checkerboard,
    )


def require_on_slide(shape: shapely.Geometry, slide: Slide, annotation: Path) -> None:
    if shape.intersection(shapely.box(0, 0, slide.width, slide.height)).area < shape.area / 2:
        raise SlideError(f"the outlines in {annotation.name} miss {slide.path.name}: they are probably another slide's")


def register_outlines(he: Slide, ihc: Slide, annotation: Path, out: Path) -> str:
    with claim(out, FILES, [he.path, ihc.path, annotation]):
        discard_matching(out, FILES)  # A failed alignment must not leave an earlier one in its place.
        done = write_registered(he, ihc, annotation, [out / name for name in FILES])
    scales = [f"{slide.path.name}: {slide.remark}." for slide in (he, ihc) if slide.remark]
    return " ".join([done, *scales])


def write_registered(he: Slide, ihc: Slide, annotation: Path, files: list[Path]) -> str:
    drawing = read_outlines(annotation, ihc)
    drawn = drawn_in(drawing, annotation, "the stained area")
    require_on_slide(shapely.union_all([outline.shape for outline in drawn]), ihc, annotation)
    registration, features = register(he, ihc), []
    for outline in drawn:
        shape = registration.carry(less_negatives(outline, drawing))
        shape = shapely.transform(shape, lambda points: (points - he.bounds_origin).round(2))
        names = {"classification": {"name": outline.names[0]}, "name": outline.names[-1]} if outline.names else {}
        properties = {"objectType": "annotation", **names}
        features.append({"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties})
    registration.save_checkerboard(files[1])
    write_text(
        files[2], json.dumps({"ihc_to_he": registration.ihc_to_he.tolist(), "agreement": registration.agreement})
    )
    write_text(files[0], json.dumps({"type": "FeatureCollection", "features": features}))
    left = passed_over_in(annotation, drawing, [one for one in drawing.outlines if one.kind is not Kind.AREA])
    about = remarks(registration.describe(), drawing.remark, left)
    return f"{len(features)} outlines, {about}: {files[0]}. Look at {files[1]}."
