"""The parser for the XML of ASAP."""

import re
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from monai_apps.outlines.formats import (
    MAX_NESTING,
    UNGROUPED,
    Kind,
    Outline,
    OutlineParser,
    distinct_names,
    figure_through,
)

NO_GROUP = "None"
AREA_TYPES = ("polygon", "spline", "rectangle")
DEFAULT_NAME = re.compile(r"Annotation \d+|_\d+")


class Asap(OutlineParser):
    """Reads ASAP's XML, in which an annotation may belong to a group, and a group to another group."""

    program = "ASAP"

    def outlines(self, root: Element) -> Iterator[Outline]:
        parents = {group.get("Name", ""): group.get("PartOfGroup", NO_GROUP) for group in root.iter("Group")}
        for annotation in root.iter("Annotation"):
            groups = groups_above(annotation, parents)
            corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
            points = self.points([(corner.attrib["X"], corner.attrib["Y"]) for corner in corners])
            is_area = annotation.get("Type", "").lower() in AREA_TYPES
            figure = figure_through(points, Kind.AREA if is_area else Kind.MARK)
            name = annotation.get("Name", "")
            yield Outline(
                shape=figure.shape,
                kind=figure.kind,
                layer=groups[0] if groups else UNGROUPED,
                classes=distinct_names(*groups),
                labels=() if DEFAULT_NAME.fullmatch(name) else distinct_names(name),
            )


def groups_above(annotation: Element, parents: Mapping[str, str]) -> list[str]:
    """Return the annotation's group, then that group's parent, and so on. A cycle of groups ends the list."""
    groups: list[str] = []
    group = annotation.get("PartOfGroup", NO_GROUP)
    while group != NO_GROUP and group not in groups and len(groups) < MAX_NESTING:
        groups.append(group)
        group = parents.get(group, NO_GROUP)
    return groups
