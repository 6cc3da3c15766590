"""Areas from hand-drawn lines: those that meet or nearly close. No other is ever closed by a chord."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import shapely

from monai_apps.outlines.formats import Kind, Outline, enclosed, named

# The widest gap that is bridged: in one line, as shares of its length and of its extent; between two, of both lengths.
OWN_GAP, OWN_GAP_OF_EXTENT, JOINT_GAP = 0.1, 0.3, 0.04
# A polygon's last side is about as long as its longest other one. Its corners meet others' only by design.
LAST_SIDE, MEAN_SIDES, CORNER_GAP = 1.5, 5, 0.005
# A line that has more than this outside every area is still reported.
LOOSE_SHARE = 0.3
MAX_OPEN_LINES = 2000
# In pixels. Lines are rounded to it, so that those that all but touch do.
GRID = 1e-3


def gap_of(line: shapely.Geometry) -> float:
    return float(np.hypot(*np.subtract(line.coords[0], line.coords[-1])))


def nearly_closes(line: shapely.Geometry) -> bool:
    extent = float(np.hypot(*np.subtract(line.bounds[2:], line.bounds[:2])))
    return gap_of(line) <= min(OWN_GAP * line.length, OWN_GAP_OF_EXTENT * extent)


def is_polygon(outline: Outline) -> bool:
    sides = np.hypot(*np.diff(shapely.get_coordinates(outline.shape), axis=0).T)
    longest = min(LAST_SIDE * sides.max(), MEAN_SIDES * sides.mean())
    return outline.kind is Kind.CORNERS and len(sides) > 1 and gap_of(outline.shape) <= longest


def closed(outline: Outline) -> Outline:
    """A line that goes there and back stays a line."""
    area = enclosed(shapely.get_coordinates(outline.shape))
    return replace(outline, shape=area, kind=Kind.AREA) if area.area else replace(outline, kind=Kind.LINE)


def name_of(outline: Outline) -> tuple[str, ...]:
    return tuple(label.casefold() for label in outline.labels if not label.isdigit())[:1]


def joined(outlines: list[Outline]) -> list[Outline]:
    """What is left open has the kind `LINE`."""
    lines = (Kind.LINE, Kind.CORNERS)
    outlines = [closed(one) if one.kind in lines and nearly_closes(one.shape) else one for one in outlines]
    if sum(one.kind in lines and not is_polygon(one) for one in outlines) > MAX_OPEN_LINES:
        raise ValueError(f"over {MAX_OPEN_LINES:,} open lines: close the outlines")
    layers = defaultdict(list)
    for outline in outlines:
        layers[outline.layer, outline.negative].append(outline)
    loops, used = [], set()
    for layer in layers.values():
        # Strokes of one name join one another, and those that have none.
        for name in dict.fromkeys(name_of(one) for one in layer if one.kind in lines):
            own = [one for one in layer if name_of(one) in (name, ())]
            areas = [one.shape for one in own if one.kind is Kind.AREA]
            found, spent = loops_of([one for one in own if one.kind in lines], areas)
            loops += [loop for loop in found if name_of(loop) == name]
            used |= spent
    rest = [one for one in outlines if one not in used]
    return [
        closed(one)
        if one.kind in lines and is_polygon(one)
        else replace(one, kind=Kind.LINE)
        if one.kind in lines
        else one
        for one in rest
    ] + loops


def bridges(strokes: list[Outline], areas: list[shapely.Geometry]) -> tuple[list[Outline], list[shapely.Geometry]]:
    """The strokes that may be parts of an outline, and short lines from their ends to what they nearly touch."""
    shapes = np.array([one.shape for one in strokes])
    polygon = np.repeat([is_polygon(one) for one in strokes], 2)
    ends = np.column_stack([shapely.get_point(shapes, 0), shapely.get_point(shapes, -1)]).ravel()
    reach = np.repeat(shapely.length(shapes), 2) * np.where(polygon, CORNER_GAP, JOINT_GAP)
    one, other = shapely.STRtree(ends).query(ends, "dwithin", 2 * reach)
    gaps = shapely.distance(ends[one], ends[other])
    partner: dict[int, int] = {}
    for pair in np.argsort(gaps, kind="stable"):
        a, b = int(one[pair]), int(other[pair])
        if a // 2 != b // 2 and gaps[pair] <= reach[a] + reach[b] and a not in partner and b not in partner:
            partner |= {a: b, b: a}
    links = [shapely.shortest_line(ends[a], ends[b]) for a, b in partner.items() if a < b]
    taken = [n for n in range(len(strokes)) if not polygon[2 * n] or {2 * n, 2 * n + 1} <= partner.keys()]
    targets = shapely.STRtree([*shapes[taken], *shapely.boundary(areas)])
    for place, number in enumerate(taken):
        for end in {2 * number, 2 * number + 1} - partner.keys():
            near = [targets.geometries[n] for n in targets.query(ends[end], "dwithin", reach[end]) if n != place]
            if near:  # Drawn a little past the line, so that rounding leaves no gap.
                start, stop = shapely.get_coordinates(min(shapely.shortest_line(ends[end], near), key=shapely.length))
                past = 2 * GRID * (stop - start) / max(GRID, np.hypot(*(stop - start)))
                links.append(shapely.LineString([start, stop + past]))
    return [strokes[number] for number in taken], links


def loops_of(strokes: list[Outline], areas: list[shapely.Geometry]) -> tuple[list[Outline], set[Outline]]:
    """The areas that one layer's strokes enclose, with one another or with its areas, and the strokes spent on them."""
    strokes, links = bridges(strokes, areas)
    shapes = np.array([one.shape for one in strokes], object)
    touched = [
        areas[n] for n in set(shapely.STRtree(areas).query(np.array([*shapes, *links], object), "dwithin", GRID)[1])
    ]
    faces = shapely.get_parts(
        shapely.polygonize([shapely.union_all([*shapes, *links, *shapely.boundary(touched)], grid_size=GRID)])
    )
    tree, loops, spent = shapely.STRtree(shapes), [], set()
    # A face that no stroke runs along is an area's own, or its hole.
    drawn = [face for face in faces if along(face.boundary, shapes[tree.query(face)]).sum() > 1e-3 * face.length]
    for loop in shapely.get_parts(shapely.union_all(drawn)) if drawn else []:
        shares = along(loop, shapes[near := tree.query(loop)]) / shapely.length(shapes[near])
        # The small loop in a long scribble is no outline.
        if own := [strokes[n] for n in near[shares > LOOSE_SHARE]]:
            labels = named(*(label for one in own for label in one.labels))
            loops.append(replace(own[0], shape=loop, kind=Kind.AREA, labels=labels))
            spent |= {strokes[n] for n in near[shares >= 1 - LOOSE_SHARE]}
    return loops, spent


def along(shape: shapely.Geometry, lines: np.ndarray) -> np.ndarray:
    """The length of each line that lies on or in `shape`."""
    return shapely.length(shapely.intersection(lines, shape.buffer(2 * GRID, quad_segs=1)))
