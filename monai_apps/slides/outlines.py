"""Which of a file's outlines are tumour, or the area that an antibody stains."""

from collections import Counter
from pathlib import Path

import shapely

from monai_apps.errors import SlideError, some
from monai_apps.slides.outline_formats import Outline, read_outlines

TUMOR_NAMES = {"tumor", "tumour"}


def read_tumor(path: Path, label: str | None = None, qupath_origin: tuple[int, int] = (0, 0)) -> shapely.Geometry:
    """The tumour as one shape. `label` names the outlines to take; several names are separated by commas."""
    outlines = read_outlines(path, qupath_origin)
    chosen = choose(drawn_in(outlines, path), label)
    return merged(path, outlines, chosen, label or "tumor", "--tumor-label (--tumor_label in a bundle)")


def read_stained(path: Path, label: str | None, qupath_origin: tuple[int, int]) -> shapely.Geometry:
    """With no `label`, the file's one kind of outline, or its one kind besides the tumour."""
    outlines = read_outlines(path, qupath_origin)
    chosen = drawn = drawn_in(outlines, path)
    if label:
        chosen = choose(drawn, label)
    elif len({outline.layer for outline in drawn}) > 1 or any(map(is_named_tumor, drawn)):
        others = [outline for outline in drawn if not is_named_tumor(outline)] or drawn
        chosen = others if len({outline.layer for outline in others}) == 1 else []
    return merged(path, outlines, chosen, label or "as the stained area", "--stain-label")


def is_named_tumor(outline: Outline) -> bool:
    return bool(TUMOR_NAMES & {name.casefold() for name in outline.names})


def drawn_in(outlines: list[Outline], path: Path) -> list[Outline]:
    if not (drawn := [outline for outline in outlines if not outline.negative]):
        raise SlideError(f"{path.name} holds no outline of an area; draw the tumour, or leave the annotation empty")
    return drawn


def less_holes(shape: shapely.Geometry, layer: str, outlines: list[Outline]) -> shapely.Geometry:
    """A negative region cuts its own layer, or every layer if it has one to itself."""
    drawn_layers = {outline.layer for outline in outlines if not outline.negative}
    holes = [o.shape for o in outlines if o.negative and (o.layer == layer or o.layer not in drawn_layers)]
    return shape.difference(shapely.union_all(holes)) if holes else shape


def merged(path: Path, outlines: list[Outline], chosen: list[Outline], wanted: str, option: str) -> shapely.Geometry:
    if not chosen:
        held = [f"'{name}' ({count})" for name, count in inventory(drawn_in(outlines, path)).items()]
        raise SlideError(f"{path.name} has no outline named {wanted}: it holds {some(held, 12)}; choose with {option}")
    parts = [
        less_holes(shapely.union_all([outline.shape for outline in chosen if outline.layer == layer]), layer, outlines)
        for layer in sorted({outline.layer for outline in chosen})
    ]
    if (whole := shapely.union_all(parts)).area == 0:
        raise SlideError(f"in {path.name}, negative regions cover the whole area; check the outlines")
    return whole


def choose(outlines: list[Outline], label: str | None) -> list[Outline]:
    if len({outline.layer for outline in outlines}) == 1 and not any(outline.names for outline in outlines):
        return outlines
    wanted = {name.strip().casefold() for name in (label, *label.split(","))} if label else TUMOR_NAMES
    return [o for o in outlines if wanted & {name.casefold() for name in (*o.names, o.layer)}]


def inventory(outlines: list[Outline]) -> Counter[str]:
    return Counter(name for outline in outlines for name in outline.names or [outline.layer])
