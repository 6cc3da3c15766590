"""Makes areas of hand-drawn lines that meet or nearly close. No other line is ever closed by a chord."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import shapely

from monai_apps.outlines.formats import Kind, Outline, distinct_names, enclosed_area

# A line closes by itself if the gap between its ends is within these shares of its length and of its extent.
CLOSING_GAP_OF_LENGTH = 0.1
CLOSING_GAP_OF_EXTENT = 0.3
# An end reaches this share of its line's length towards another line.
STROKE_REACH = 0.04
# A polygon's corners meet others' only by design, so they reach less far.
CORNER_REACH = 0.005
# A polygon's last side is about as long as its other ones: within these multiples of the longest and of the mean.
LAST_SIDE_OF_LONGEST = 1.5
LAST_SIDE_OF_MEAN = 5
# A line that has more than this share outside every area is still reported.
LOOSE_SHARE = 0.3
# A face was drawn by the strokes if they run along this share of its border.
MIN_DRAWN_SHARE = 1e-3
MAX_OPEN_LINES = 2000
# Lines are rounded to this many pixels, so that those that all but touch do touch.
PRECISION_PX = 1e-3


def join_lines(outlines: list[Outline]) -> list[Outline]:
    """Return the outlines with areas in place of the lines that close, alone or together.

    What is left open has the kind `LINE`.
    """
    outlines = [close_line(outline) if nearly_closes(outline) else outline for outline in outlines]
    open_lines = [outline for outline in outlines if is_stroke(outline) and not is_polygon(outline)]
    if len(open_lines) > MAX_OPEN_LINES:
        raise ValueError(f"over {MAX_OPEN_LINES:,} open lines: close the outlines")

    loops, used_strokes = loops_in_all_layers(outlines)
    others = []
    for outline in outlines:
        if outline in used_strokes:
            continue
        if not is_stroke(outline):
            others.append(outline)
        elif is_polygon(outline):
            others.append(close_line(outline))
        else:
            others.append(replace(outline, kind=Kind.LINE))
    return others + loops


def is_stroke(outline: Outline) -> bool:
    return outline.kind in (Kind.LINE, Kind.CORNERS)


def gap_between_ends(line: shapely.Geometry) -> float:
    return float(np.hypot(*np.subtract(line.coords[0], line.coords[-1])))


def nearly_closes(outline: Outline) -> bool:
    """Return whether the outline is a stroke that ends close to where it began."""
    if not is_stroke(outline):
        return False
    line = outline.shape
    left, top, right, bottom = line.bounds
    extent = float(np.hypot(right - left, bottom - top))
    return gap_between_ends(line) <= min(CLOSING_GAP_OF_LENGTH * line.length, CLOSING_GAP_OF_EXTENT * extent)


def is_polygon(stroke: Outline) -> bool:
    """Return whether a stroke was clicked corner by corner, so that the gap between its ends is its last side."""
    if stroke.kind is not Kind.CORNERS:
        return False
    steps = np.diff(shapely.get_coordinates(stroke.shape), axis=0)
    sides = np.hypot(steps[:, 0], steps[:, 1])
    max_last_side = min(LAST_SIDE_OF_LONGEST * sides.max(), LAST_SIDE_OF_MEAN * sides.mean())
    return len(sides) > 1 and gap_between_ends(stroke.shape) <= max_last_side


def close_line(stroke: Outline) -> Outline:
    """Return the area inside a stroke. One that goes there and back encloses nothing, and stays a line."""
    area = enclosed_area(shapely.get_coordinates(stroke.shape))
    if not area.area:
        return replace(stroke, kind=Kind.LINE)
    return replace(stroke, shape=area, kind=Kind.AREA)


def stroke_name(outline: Outline) -> str | None:
    """Return the outline's first label that is not just a number, in lower case."""
    for label in outline.labels:
        if not label.isdigit():
            return label.casefold()
    return None


def loops_in_all_layers(outlines: list[Outline]) -> tuple[list[Outline], set[Outline]]:
    """Return the areas that strokes enclose together, and the strokes that were used up on them.

    Strokes join only within a layer. There, those of one name join one another, and those that have no name.
    """
    layers = defaultdict(list)
    for outline in outlines:
        layers[outline.layer, outline.negative].append(outline)

    all_loops: list[Outline] = []
    all_used: set[Outline] = set()
    for layer in layers.values():
        names = dict.fromkeys(stroke_name(outline) for outline in layer if is_stroke(outline))
        for name in names:
            group = [outline for outline in layer if stroke_name(outline) in (name, None)]
            strokes = [outline for outline in group if is_stroke(outline)]
            areas = [outline.shape for outline in group if outline.kind is Kind.AREA]
            loops, used = find_loops(strokes, areas)
            all_loops += [loop for loop in loops if stroke_name(loop) == name]
            all_used |= used
    return all_loops, all_used


def find_loops(strokes: list[Outline], areas: list[shapely.Geometry]) -> tuple[list[Outline], set[Outline]]:
    """Return what the strokes enclose, with one another or with the areas, and the strokes used up on that."""
    strokes, bridges = bridge_gaps(strokes, areas)
    lines = np.array([stroke.shape for stroke in strokes], object)
    tree = shapely.STRtree(lines)
    drawn_faces = []
    for face in faces_between([*lines, *bridges], areas):
        # A face that no stroke runs along is one of the areas, or a hole in one.
        drawn_length = lengths_within(face.boundary, lines[tree.query(face)]).sum()
        if drawn_length > MIN_DRAWN_SHARE * face.length:
            drawn_faces.append(face)

    loops = []
    used: set[Outline] = set()
    for loop in shapely.get_parts(shapely.union_all(drawn_faces)):
        nearby = tree.query(loop)
        shares_within = lengths_within(loop, lines[nearby]) / shapely.length(lines[nearby])
        members = [strokes[index] for index in nearby[shares_within > LOOSE_SHARE]]
        if not members:
            continue  # The small loop in a long scribble is no outline.
        labels = [label for member in members for label in member.labels]
        loops.append(replace(members[0], shape=loop, kind=Kind.AREA, labels=distinct_names(*labels)))
        used.update(strokes[index] for index in nearby[shares_within >= 1 - LOOSE_SHARE])
    return loops, used


def faces_between(lines: list[shapely.Geometry], areas: list[shapely.Geometry]) -> np.ndarray:
    """Return the polygons into which the lines, and the borders of the areas that they touch, divide the plane."""
    _, area_indices = shapely.STRtree(areas).query(np.array(lines, object), "dwithin", PRECISION_PX)
    touched_areas = [areas[index] for index in set(area_indices)]
    network = shapely.union_all([*lines, *shapely.boundary(touched_areas)], grid_size=PRECISION_PX)
    return shapely.get_parts(shapely.polygonize([network]))


def lengths_within(shape: shapely.Geometry, lines: np.ndarray) -> np.ndarray:
    """Return the length of each line that lies on or in `shape`."""
    return shapely.length(shapely.intersection(lines, shape.buffer(2 * PRECISION_PX, quad_segs=1)))


def bridge_gaps(strokes: list[Outline], areas: list[shapely.Geometry]) -> tuple[list[Outline], list[shapely.Geometry]]:
    """Return the strokes that may be parts of an outline, and short lines from their ends to what they nearly touch.

    Ends are numbered so that stroke n has the ends 2n and 2n + 1.
    """
    lines = np.array([stroke.shape for stroke in strokes])
    are_polygons = [is_polygon(stroke) for stroke in strokes]
    ends = np.column_stack([shapely.get_point(lines, 0), shapely.get_point(lines, -1)]).ravel()
    reach = np.repeat(shapely.length(lines) * np.where(are_polygons, CORNER_REACH, STROKE_REACH), 2)
    partners = pair_ends(ends, reach)
    bridges = [shapely.shortest_line(ends[end], ends[partner]) for end, partner in partners.items() if end < partner]

    def loose_ends(stroke_index: int) -> list[int]:
        return [end for end in (2 * stroke_index, 2 * stroke_index + 1) if end not in partners]

    # A polygon is whole by itself, unless both its ends meet other strokes.
    kept = [index for index in range(len(strokes)) if not (are_polygons[index] and loose_ends(index))]
    # An end with no partner may still stop just short of another stroke, or of an area.
    targets = shapely.STRtree([*lines[kept], *shapely.boundary(areas)])
    for position, index in enumerate(kept):
        for end in loose_ends(index):
            within_reach = targets.query(ends[end], "dwithin", reach[end])
            nearby = [targets.geometries[target] for target in within_reach if target != position]
            if nearby:
                bridges.append(bridge_to_nearest(ends[end], nearby))
    return [strokes[index] for index in kept], bridges


def pair_ends(ends: np.ndarray, reach: np.ndarray) -> dict[int, int]:
    """Pair the ends of different strokes that reach one another, the closest first. Return each end's partner."""
    firsts, seconds = shapely.STRtree(ends).query(ends, "dwithin", 2 * reach)
    gaps = shapely.distance(ends[firsts], ends[seconds])
    partners: dict[int, int] = {}
    for pair in np.argsort(gaps, kind="stable"):
        first = int(firsts[pair])
        second = int(seconds[pair])
        is_same_stroke = first // 2 == second // 2
        if is_same_stroke or first in partners or second in partners:
            continue
        if gaps[pair] <= reach[first] + reach[second]:
            partners[first] = second
            partners[second] = first
    return partners


def bridge_to_nearest(end: shapely.Geometry, lines: list[shapely.Geometry]) -> shapely.Geometry:
    """Return a line from `end` to the nearest of the lines. It runs a little past, so that rounding leaves no gap."""
    shortest = min(shapely.shortest_line(end, lines), key=shapely.length)
    start, stop = shapely.get_coordinates(shortest)
    overshoot = 2 * PRECISION_PX * (stop - start) / max(PRECISION_PX, np.hypot(*(stop - start)))
    return shapely.LineString([start, stop + overshoot])
