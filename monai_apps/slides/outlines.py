"""Which of a file's outlines are tumour."""

from collections import Counter
from pathlib import Path

import shapely

from monai_apps.errors import SlideError, some
from monai_apps.slides.outline_formats import Outline, read_outlines

TUMOR_NAMES = {"tumor", "tumour"}


def read_tumor(path: Path, label: str | None = None, qupath_origin: tuple[int, int] = (0, 0)) -> shapely.Geometry:
    """The tumour as one shape. `label` names the outlines to take; several names are separated by commas."""
    outlines = read_outlines(path, qupath_origin)
    drawn = [outline for outline in outlines if not outline.negative]
    if not drawn:
        raise SlideError(f"{path.name} holds no outline of an area; draw the tumour, or leave the annotation empty")
    chosen = choose(drawn, label)
    if not chosen:
        held = [f"'{name}' ({count})" for name, count in inventory(drawn).items()]
        raise SlideError(
            f"{path.name} has no outline named {label or 'tumor'}: it holds {some(held, 12)}; "
            "choose with --tumor-label (--tumor_label in a bundle)"
        )
    # A negative region cuts its own layer, or every layer if it has one to itself.
    drawn_layers = {outline.layer for outline in drawn}
    parts = []
    for layer in sorted({outline.layer for outline in chosen}):
        holes = [o.shape for o in outlines if o.negative and (o.layer == layer or o.layer not in drawn_layers)]
        whole = shapely.union_all([outline.shape for outline in chosen if outline.layer == layer])
        parts.append(whole.difference(shapely.union_all(holes)))
    tumor = shapely.union_all(parts)
    if tumor.area == 0:
        raise SlideError(f"in {path.name}, negative regions cover the whole tumour; check the outlines")
    return tumor


def choose(outlines: list[Outline], label: str | None) -> list[Outline]:
    if len({outline.layer for outline in outlines}) == 1 and not any(outline.names for outline in outlines):
        return outlines
    wanted = {name.strip().casefold() for name in (label, *label.split(","))} if label else TUMOR_NAMES
    return [o for o in outlines if wanted & {name.casefold() for name in (*o.names, o.layer)}]


def inventory(outlines: list[Outline]) -> Counter[str]:
    return Counter(name for outline in outlines for name in outline.names or [outline.layer])
