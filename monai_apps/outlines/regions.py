"""Which of a file's outlines are tumour, or the area that an antibody stains, and what is left over."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import shapely

from monai_apps.base.errors import SlideError, remarks, some
from monai_apps.outlines.files import read_outlines
from monai_apps.outlines.formats import NO_LAYER, Drawing, Kind, Outline
from monai_apps.outlines.masks import MASK
from monai_apps.slides.slide import Slide

NUMBERED = r"([\s_#-]*(\d+|areas?|regions?|outlines?))*\*?"
TUMOR = re.compile(rf"tumou?rs?{NUMBERED}")
EXCLUSION = re.compile(
    rf"(exclu(de|ded|sions?)|ignored?|holes?|(non|not?)[\s_-]*tumou?r){NUMBERED}|(?!.*(not|n't)\b).*\bexcluded?\b.*"
)
OTHER_TISSUE = re.compile(rf"(necro(sis|tic)|stroma|normal|benign|art[ei]facts?|folds?|blood|ha?emorrhage){NUMBERED}")
# These say where to look, and not what is there.
POINTER = re.compile(rf"(region|roi|hot[\s_-]?spots?|(whole |all )?tissue|section|specimen|biopsy|slide){NUMBERED}")
# Such as "invasive tumour", but not "tumour necrosis".
PART_OF_TUMOR = re.compile(r"(?!.*(necro|stroma|\bno|free)).*\btumou?r\b.*")
# Such a label asks for one value or layer, and no other will do.
NUMBER_OF_LAYER = re.compile(r"\d+|#[0-9a-f]{6}|layer \d+", re.IGNORECASE)
# Another class is a hole if this much of it lies in the tumour, unless it covers this much of that piece.
INSIDE, ENCLOSING = 0.5, 0.9


@dataclass(frozen=True)
class Region:
    shape: shapely.Geometry
    passed_over: list[shapely.Geometry]
    remark: str


def parts_of(name: str) -> list[str]:
    """Of a derived class, such as "Tumor: Positive"."""
    return [part.strip() for part in name.casefold().split(":")]


def says(pattern: re.Pattern[str], names: Sequence[str]) -> bool:
    return any(pattern.fullmatch(part) for name in names for part in parts_of(name))


def is_named(outline: Outline, pattern: re.Pattern[str]) -> bool:
    """A derived class answers to its base too. The nearest name decides: "necrosis" in the layer "Tumor" is none."""
    for parts in map(parts_of, (*outline.labels, *outline.classes, outline.layer)):
        for length in range(len(parts), 0, -1):
            if pattern.fullmatch(": ".join(parts[:length])):
                return True
            if says(EXCLUSION, [last := parts[length - 1]]) or says(OTHER_TISSUE, [last]):
                return False
    return False


def label_pattern(label: str) -> re.Pattern[str]:
    names = [": ".join(parts_of(name)) for name in (label, *label.split(","))]
    return re.compile("|".join(TUMOR.pattern if name in ("tumor", "tumour") else re.escape(name) for name in names))


def title_of(outline: Outline) -> str:
    return (*outline.classes, *outline.labels, outline.layer)[0]


def drawn_in(drawing: Drawing, path: Path, wanted: str) -> list[Outline]:
    if drawn := [outline for outline in drawing.areas if not outline.negative]:
        return drawn
    if any(outline.kind is Kind.LINE for outline in drawing.outlines):
        raise SlideError(f"{path.name} holds no outline of an area, only lines that do not close; close them")
    raise SlideError(f"{path.name} holds no outline of an area; draw {wanted}")


def unnamed(drawn: list[Outline], label: str | None) -> list[Outline]:
    """A file's one layer, if nothing but exclusions has a name."""
    if label and NUMBER_OF_LAYER.fullmatch(label.split(",")[0].strip()):
        return []
    plain = [outline for outline in drawn if not says(EXCLUSION, outline.names)]
    return plain if len({outline.layer for outline in plain}) == 1 and not any(one.names for one in plain) else []


def read_tumor(path: Path, label: str | None = None, slide: Slide | None = None, nested: bool = False) -> Region:
    """`label` names the outlines to take, with commas between. With `nested`, other classes may lie in the tumour."""
    drawing = read_outlines(path, slide)
    drawn, pattern = (
        drawn_in(drawing, path, "the tumour, or leave the annotation empty"),
        label_pattern(label) if label else TUMOR,
    )
    chosen = [outline for outline in drawn if is_named(outline, pattern)] or unnamed(drawn, label)
    if not chosen and any(one.kind is Kind.LINE and is_named(one, pattern) for one in drawing.outlines):
        raise SlideError(f"in {path.name}, the line named {label or 'tumor'} does not close; close it")
    require_choice(path, drawn, chosen, label or "tumor", "--tumor-label (--tumor_label in a bundle)")
    return region_of(path, drawing, chosen, nested)


def read_stained(path: Path, label: str | None, slide: Slide | None = None) -> Region:
    """With no `label`, the file's one kind of outline, or its one kind besides the tumour."""
    drawing = read_outlines(path, slide)
    drawn = drawn_in(drawing, path, "the stained area")
    if label:
        chosen = [outline for outline in drawn if is_named(outline, label_pattern(label))] or unnamed(drawn, label)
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


def is_other_class(other: Outline, layer: str) -> bool:
    classless = not other.names and other.layer in (layer, *NO_LAYER)
    alike = says(POINTER, other.names[:1]) or says(PART_OF_TUMOR, other.names[:1])
    return says(OTHER_TISSUE, other.names) or not (classless or alike)


def without_holes(drawing: Drawing, chosen: list[Outline], nested: bool) -> tuple[list[shapely.Geometry], set[Outline]]:
    """What is left of each piece of the chosen outlines, and the other outlines that cut into any."""
    taken, whole = set(chosen), shapely.union_all([one.shape for one in chosen])
    others = [
        one for one in drawing.areas if one not in taken and drawing.program != MASK
    ]  # Its classes never overlap.
    drawn_layers = {outline.layer for outline in drawing.areas if not outline.negative}
    parts, owners = shapely.get_parts(np.array([other.shape for other in others], object), return_index=True)
    tree = shapely.STRtree(parts)

    @cache
    def inside(number: int) -> float:
        return float(shapely.intersection(parts[number], whole).area / parts[number].area)

    def cuts(number: int, outline: Outline, piece: shapely.Geometry) -> bool:
        other, overlap = others[owners[number]], shapely.intersection(parts[number], piece).area
        encloses = overlap >= ENCLOSING * piece.area
        if other.negative or says(EXCLUSION, other.names):
            # An island of tumour, in a hole in a larger piece.
            island = encloses and piece.area < ENCLOSING * parts[number].area * inside(number)
            return overlap > 0 and not island and (not other.negative or negative_cuts(other, outline, drawn_layers))
        if nested or encloses or not overlap or not is_other_class(other, outline.layer):
            return False
        return says(OTHER_TISSUE, other.names) or inside(number) >= INSIDE

    left, used = [], set[Outline]()
    for outline in chosen:
        for piece in shapely.get_parts(outline.shape):
            holes = [number for number in tree.query(piece, "intersects").tolist() if cuts(number, outline, piece)]
            left.append(piece.difference(shapely.union_all(parts[holes])) if holes else piece)
            used.update(others[owner] for owner in owners[holes])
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
