"""Which of a file's outlines are tumour, or the area that an antibody stains, and what is left over."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import shapely

from monai_apps.errors import SlideError, remarks, some
from monai_apps.slides.outline_files import read_outlines
from monai_apps.slides.outline_formats import NO_LAYER, Drawing, Kind, Outline
from monai_apps.slides.slide import Slide

NUMBERED = r"([\s_#-]*(\d+|areas?|regions?|outlines?))*\*?"
TUMOR = re.compile(rf"tumou?rs?{NUMBERED}")
EXCLUSION = re.compile(rf"(exclu(de|ded|sions?)|ignored?|holes?|(non|not?)[\s_-]*tumou?r){NUMBERED}")
OTHER_TISSUE = re.compile(rf"(necro(sis|tic)|stroma|normal|benign|art[ei]facts?|folds?|blood|ha?emorrhage){NUMBERED}")
# These say where to look, and not what is there.
POINTER = re.compile(rf"(region|roi|hot[\s_-]?spots?){NUMBERED}")
# Another class is a hole if this much of it lies in the tumour, unless it covers this much of that piece.
INSIDE, ENCLOSING = 0.5, 0.9


@dataclass(frozen=True)
class Region:
    shape: shapely.Geometry
    passed_over: list[shapely.Geometry]
    remark: str


def keys_of(names: Sequence[str]) -> list[str]:
    """A derived class, such as "Tumor: Positive", also answers to its base."""
    parts = [[part.strip() for part in name.casefold().split(":")] for name in names]
    return [": ".join(own[:length]) for own in parts for length in range(1, len(own) + 1)]


def says(pattern: re.Pattern[str], names: Sequence[str]) -> bool:
    return any(map(pattern.fullmatch, keys_of(names)))


def is_named(outline: Outline, pattern: re.Pattern[str]) -> bool:
    """The nearest name decides: an outline called "necrosis" in the layer "Tumor" is no tumour."""
    for name in (*outline.labels, *outline.classes, outline.layer):
        if says(pattern, [name]):
            return True
        if says(EXCLUSION, [name]) or says(OTHER_TISSUE, [name]):
            return False
    return False


def label_pattern(label: str) -> re.Pattern[str]:
    names = [keys_of([name])[-1] for name in (label, *label.split(","))]
    return re.compile("|".join(TUMOR.pattern if name in ("tumor", "tumour") else re.escape(name) for name in names))


def title_of(outline: Outline) -> str:
    return (*outline.classes, *outline.labels, outline.layer)[0]


def drawn_in(drawing: Drawing, path: Path, wanted: str) -> list[Outline]:
    if drawn := [outline for outline in drawing.areas if not outline.negative]:
        return drawn
    if any(outline.kind is Kind.LINE for outline in drawing.outlines):
        raise SlideError(f"{path.name} holds no outline of an area, only lines that do not close; close them")
    raise SlideError(f"{path.name} holds no outline of an area; draw {wanted}")


def unnamed(drawn: list[Outline]) -> list[Outline]:
    """A file's one layer, if nothing but exclusions has a name."""
    plain = [outline for outline in drawn if not says(EXCLUSION, outline.names)]
    return plain if len({outline.layer for outline in plain}) == 1 and not any(one.names for one in plain) else []


def read_tumor(path: Path, label: str | None = None, slide: Slide | None = None, nested: bool = False) -> Region:
    """`label` names the outlines to take, with commas between. With `nested`, other classes may lie in the tumour."""
    drawing = read_outlines(path, slide)
    drawn, pattern = (
        drawn_in(drawing, path, "the tumour, or leave the annotation empty"),
        label_pattern(label) if label else TUMOR,
    )
    chosen = [outline for outline in drawn if is_named(outline, pattern)] or unnamed(drawn)
    if not chosen and any(one.kind is Kind.LINE and is_named(one, pattern) for one in drawing.outlines):
        raise SlideError(f"in {path.name}, the line named {label or 'tumor'} does not close; close it")
    require_choice(path, drawn, chosen, label or "tumor", "--tumor-label (--tumor_label in a bundle)")
    return region_of(path, drawing, chosen, nested)


def read_stained(path: Path, label: str | None, slide: Slide) -> Region:
    """With no `label`, the file's one kind of outline, or its one kind besides the tumour."""
    drawing = read_outlines(path, slide)
    drawn = drawn_in(drawing, path, "the stained area")
    if label:
        chosen = [outline for outline in drawn if is_named(outline, label_pattern(label))] or unnamed(drawn)
    else:
        plain = [outline for outline in drawn if not says(EXCLUSION, outline.names)]
        others = [outline for outline in plain if not is_named(outline, TUMOR)] or plain
        chosen = others if len({outline.layer for outline in others}) == 1 else []
    require_choice(path, drawn, chosen, label or "as the stained area", "--stain-label")
    return region_of(path, drawing, chosen, nested=True)


def require_choice(path: Path, drawn: list[Outline], chosen: list[Outline], wanted: str, option: str) -> None:
    if not chosen:
        layers = Counter(map(title_of, drawn))
        layers += Counter(name for outline in drawn for name in outline.names if name not in layers)
        held = [f"'{name}' ({count})" for name, count in layers.items()]
        raise SlideError(f"{path.name} has no outline named {wanted}: it holds {some(held, 12)}; choose with {option}")


def negative_cuts(hole: Outline, outline: Outline, drawn_layers: set[str]) -> bool:
    """A negative region cuts its own layer, or every layer if it has one to itself."""
    return hole.negative and (hole.layer == outline.layer or hole.layer not in drawn_layers)


def less_negatives(outline: Outline, drawing: Drawing) -> shapely.Geometry:
    layers = {one.layer for one in drawing.areas if not one.negative}
    holes = [one.shape for one in drawing.areas if negative_cuts(one, outline, layers)]
    return outline.shape.difference(shapely.union_all(holes)) if holes else outline.shape


def class_cuts(other: Outline, layer: str, piece: shapely.Geometry, whole: shapely.Geometry) -> bool:
    """A piece of tumour inside another class, such as "Tissue", stays."""
    classless = not other.names and other.layer in (layer, *NO_LAYER)
    if other.negative or classless or says(POINTER, other.names[:1]):
        return False
    if shapely.intersection(other.shape, piece).area >= ENCLOSING * piece.area:
        return False
    return says(OTHER_TISSUE, other.names) or shapely.intersection(other.shape, whole).area >= INSIDE * other.shape.area


def without_holes(drawing: Drawing, chosen: list[Outline], nested: bool) -> tuple[list[shapely.Geometry], set[Outline]]:
    """What is left of each chosen outline, and the others that cut into any."""
    taken = set(chosen)
    others = [outline for outline in drawing.areas if outline not in taken]
    drawn_layers = {outline.layer for outline in drawing.areas if not outline.negative}
    tree, whole = shapely.STRtree([other.shape for other in others]), shapely.union_all([one.shape for one in chosen])
    left, used = [], set()
    for outline in chosen:
        pieces = []
        for piece in shapely.get_parts(outline.shape):
            holes = [
                other
                for other in (others[number] for number in tree.query(piece, "intersects"))
                if not piece.touches(other.shape)
                and (
                    negative_cuts(other, outline, drawn_layers)
                    or (says(EXCLUSION, other.names) and not other.negative)
                    or (not nested and class_cuts(other, outline.layer, piece, whole))
                )
            ]
            pieces.append(piece.difference(shapely.union_all([hole.shape for hole in holes])) if holes else piece)
            used.update(holes)
        left.append(shapely.union_all(pieces))
    return left, used


def counted(outlines: list[Outline]) -> str:
    return some([f"{words} ({count})" for words, count in Counter(map(words_for, outlines)).items()], 6)


def words_for(outline: Outline) -> str:
    if outline.kind is Kind.MARK:
        return "rulers or points"
    own = next((name for name in outline.names if says(EXCLUSION, [name]) or says(OTHER_TISSUE, [name])), None)
    return (
        f"'{own or title_of(outline)}'"
        + " negative" * outline.negative
        + " lines that do not close" * (outline.kind is Kind.LINE)
    )


def passed_over_in(path: Path, drawing: Drawing, outlines: list[Outline]) -> str:
    kinds = filter(None, [counted(outlines), f"detections ({drawing.detections:,})" * bool(drawing.detections)])
    return (words := ", ".join(kinds)) and f"passed over in {path.name}: {words}"


def region_of(path: Path, drawing: Drawing, chosen: list[Outline], nested: bool) -> Region:
    left, holes = without_holes(drawing, chosen, nested)
    if (whole := shapely.union_all(left)).area == 0:
        raise SlideError(f"in {path.name}, exclusions or negative regions cover the whole area; check the outlines")
    taken = {*chosen, *holes}
    passed = [outline for outline in drawing.outlines if outline not in taken]
    cut = counted([outline for outline in drawing.outlines if outline in holes and not outline.negative])
    remark = remarks(drawing.remark, cut and f"cut out of the outline: {cut}", passed_over_in(path, drawing, passed))
    return Region(whole, [outline.shape for outline in passed], remark)
