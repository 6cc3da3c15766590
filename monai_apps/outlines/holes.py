"""Cuts holes in the chosen outlines: negative regions, exclusions, and other classes that lie inside them."""

from typing import NamedTuple

import numpy as np
import shapely

from monai_apps.outlines.formats import UNCLASSIFIED, UNGROUPED, Drawing, Outline
from monai_apps.outlines.masks import MASK
from monai_apps.outlines.names import OTHER_TISSUE, PART_OF_TUMOR, POINTER, any_matches, is_exclusion

# Another class is a hole if this share of it lies in the chosen outlines.
MIN_SHARE_INSIDE = 0.5
# An outline that covers this share of a piece was drawn around the piece, and not in it.
ENCLOSING_SHARE = 0.9


class Remainder(NamedTuple):
    """The chosen outlines after their holes were cut."""

    pieces: list[shapely.Geometry]
    """What is left of each polygon."""
    holes: set[Outline]
    """The outlines that cut into any of them."""


def cut_holes(drawing: Drawing, chosen: list[Outline], nested: bool) -> Remainder:
    """Cut the drawing's other areas out of the chosen ones, where they are holes.

    With `nested`, other classes may lie in the chosen outlines, so only negative regions and exclusions cut.
    """
    finder = HoleFinder(drawing, chosen, nested)
    pieces = []
    holes: set[Outline] = set()
    for outline in chosen:
        for piece in shapely.get_parts(outline.shape):
            indices = finder.holes_in(piece, outline)
            if indices:
                piece = piece.difference(shapely.union_all(finder.polygons[indices]))
            pieces.append(piece)
            holes.update(finder.owners[index] for index in indices)
    return Remainder(pieces, holes)


class HoleFinder:
    """The polygons of the areas that were not chosen, and the rules by which one of them is a hole."""

    def __init__(self, drawing: Drawing, chosen: list[Outline], nested: bool) -> None:
        self.nested = nested
        self.chosen_area = shapely.union_all([outline.shape for outline in chosen])
        self.positive_layers = layers_with_positive_areas(drawing)
        others = []
        if drawing.program != MASK:  # A mask's classes never overlap.
            chosen_set = set(chosen)
            others = [outline for outline in drawing.areas if outline not in chosen_set]
        shapes = np.array([outline.shape for outline in others], object)
        self.polygons, owner_indices = shapely.get_parts(shapes, return_index=True)
        self.owners: list[Outline] = [others[index] for index in owner_indices]
        """The outline that each polygon belongs to."""
        self.tree = shapely.STRtree(self.polygons)
        self.shares_inside: dict[int, float] = {}

    def holes_in(self, piece: shapely.Geometry, outline: Outline) -> list[int]:
        """Return the indices of the polygons that are holes in one piece of a chosen outline."""
        touching = self.tree.query(piece, "intersects").tolist()
        return [index for index in touching if self.is_hole(index, piece, outline)]

    def is_hole(self, index: int, piece: shapely.Geometry, outline: Outline) -> bool:
        polygon = self.polygons[index]
        other = self.owners[index]
        overlap = shapely.intersection(polygon, piece).area
        if not overlap:
            return False
        encloses_piece = overlap >= ENCLOSING_SHARE * piece.area

        if other.negative or is_exclusion(other):
            if encloses_piece and piece.area < ENCLOSING_SHARE * polygon.area * self.share_inside(index):
                return False  # The piece is an island of tumour, in a hole in a larger piece.
            return not other.negative or is_negative_for(other, outline, self.positive_layers)

        if self.nested or encloses_piece:
            return False
        if any_matches(OTHER_TISSUE, other.names):
            return True
        return is_other_class(other, outline.layer) and self.share_inside(index) >= MIN_SHARE_INSIDE

    def share_inside(self, index: int) -> float:
        """Return the share of a polygon that lies in the chosen outlines."""
        if index not in self.shares_inside:
            polygon = self.polygons[index]
            self.shares_inside[index] = shapely.intersection(polygon, self.chosen_area).area / polygon.area
        return self.shares_inside[index]


def layers_with_positive_areas(drawing: Drawing) -> set[str]:
    return {outline.layer for outline in drawing.areas if not outline.negative}


def is_negative_for(other: Outline, outline: Outline, positive_layers: set[str]) -> bool:
    """Return whether `other` is a negative region that cuts `outline`.

    A negative region cuts its own layer, or every layer if it has a layer to itself.
    """
    return other.negative and (other.layer == outline.layer or other.layer not in positive_layers)


def is_other_class(other: Outline, chosen_layer: str) -> bool:
    """Return whether an outline marks something else than the chosen layer does."""
    if not other.names:
        return other.layer not in (chosen_layer, UNGROUPED, UNCLASSIFIED)
    nearest_name = other.names[:1]
    return not any_matches(POINTER, nearest_name) and not any_matches(PART_OF_TUMOR, nearest_name)
