"""From a person's strokes to a saved tumour."""

from contextlib import suppress
from typing import Any

import shapely

from monai_apps.base.errors import NoCall, SlideError, UserError
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.outlines.formats import OutlineParser, enclosed_area
from monai_apps.output.ownership import claim, discard, in_folders
from monai_apps.results.corrections import (
    CORRECTIONS,
    DRAWN_RECORD,
    Corrections,
    drawings_in,
    refresh_manifest,
    with_drawing,
    write_manifest,
)
from monai_apps.slides.slide import Slide
from monai_apps.viewer.results import ViewedResults, with_manifest_columns

MAX_STROKES = 1000


def apply_strokes(tumor: shapely.Geometry, strokes: Any, slide: Slide) -> shapely.Geometry:
    """Return the tumour after each stroke has added to it, or cut from it, the area that the stroke goes round.

    `strokes` is what the page sent: a list of {"cut": true or false, "points": [[x, y], ...]}.
    """
    point_reader = OutlineParser()
    whole_slide = shapely.box(0, 0, *slide.size)
    try:
        if len(strokes) > MAX_STROKES:
            raise ValueError(f"more than {MAX_STROKES:,} strokes; save, and go on")
        for stroke in strokes:
            area = enclosed_area(point_reader.points(stroke["points"])) & whole_slide
            tumor = tumor - area if stroke["cut"] else tumor | area
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"the drawing cannot be read ({error})") from error
    return shapely.union_all([part for part in shapely.get_parts(tumor) if part.area])


def save_tumor(batch: ViewedResults, slide_id: str, tumor: shapely.Geometry | None) -> None:
    """Put a drawn tumour in force. With None, the slide goes back to its given outline, or to TumorNet's."""
    entry = with_manifest_columns(batch.entry(slide_id))
    if tumor is not None and tumor.is_empty:
        raise UserError("nothing is left of the tumour", "add some, or undo the cut")
    corrections = Corrections(batch.out / slide_id)
    manifest = (batch.out / CORRECTIONS).resolve()  # The slide may have been given through this very file.
    inputs = [file for file in inputs_of([entry]) if file.resolve() != manifest]
    with claim(batch.out, [CORRECTIONS, *in_folders([slide_id], [DRAWN_RECORD])], inputs, lock=False):
        with batch.records.slide_lock(slide_id):
            if tumor is None:
                corrections.withdraw()
            else:
                adopt_if_usable(corrections, entry, tumor, unscored=batch.is_for_drawing)
        with batch.records.tables_lock():
            write_manifest(batch.out)


def relocate_drawings(batch: ViewedResults) -> None:
    """Give corrections.csv the new paths of the slides that have moved, and that the user has named."""
    moved = []
    for slide_id, drawing in drawings_in(batch.out).items() if batch.given else ():
        with suppress(SlideError):
            entry = batch.entry(slide_id)
            if str(entry.slide.resolve()) != drawing.row["slide"]:
                moved.append(with_manifest_columns(entry))
    if not moved:
        return
    # A folder that cannot be written can still be looked at.
    with suppress(UserError), claim(batch.out, lock=False), batch.records.tables_lock():
        for entry in moved:
            Corrections(batch.out / entry.slide_id).update(entry)
        refresh_manifest(batch.out)


def adopt_if_usable(corrections: Corrections, entry: SlideEntry, tumor: shapely.Geometry, unscored: bool) -> None:
    """Save a drawing, and read it back as `predict` would. One that `predict` would refuse is not kept."""
    path = corrections.write(tumor, entry.survey().slide.bounds_origin)
    try:
        _ = with_drawing(entry, path).survey().outlined_region
    except (SlideError, NoCall) as error:
        discard([path])
        cause = error.problem.cause.replace(f"the outline in {path.name}", "it")  # That file is gone.
        raise UserError(f"the drawing was not saved: {cause}") from error
    corrections.adopt(entry, path, unscored)
