"""A person's strokes, into a saved tumour and new answers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shapely

from monai_apps.cohort.labels import target_of
from monai_apps.cohort.manifest import IHC_FILES, SOURCES, Case, inputs_of
from monai_apps.cohort.tables import read_table
from monai_apps.errors import NoCall, SlideError, UserError
from monai_apps.ownership import claim, discard, in_folders
from monai_apps.reports.corrections import CORRECTIONS, DRAWN_RECORD, Corrections, as_drawn, write_manifest
from monai_apps.reports.folder import model_folders
from monai_apps.reports.prediction import Row
from monai_apps.slides.outline_formats import Format, enclosed
from monai_apps.slides.selection import TISSUE
from monai_apps.slides.slide import Slide
from monai_apps.viewer.batch import ViewedBatch, with_columns

MAX_STROKES = 1000
# The first two would be another slide's paths from here, and a split would leave nothing to train on.
NOT_CARRIED = (*SOURCES, *IHC_FILES, "split")


def after_strokes(start: shapely.Geometry, strokes: Any, slide: Slide) -> shapely.Geometry:
    """Each stroke is {"cut": true or false, "points": [[x, y], ...]}, and is closed."""
    shape, reader = start, Format()
    try:
        if len(strokes) > MAX_STROKES:
            raise ValueError(f"more than {MAX_STROKES:,} strokes; save, and go on")
        for stroke in strokes:
            area = enclosed(reader.points(stroke["points"])) & shapely.box(0, 0, *slide.size)
            shape = shape - area if stroke["cut"] else shape | area
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"the drawing cannot be read ({error})") from error
    return shapely.union_all([part for part in shapely.get_parts(shape) if part.area])


def uses_tumor(row: Row) -> bool:
    return not target_of(row).outlined and row["tumor_from"] != TISSUE


def manifest_row(case: Case, out: Path) -> dict[str, str]:
    given = read_table(case.manifest, [], SOURCES).loc[case.row].to_dict() if case.manifest and case.row else {}
    own = {"slide": os.path.relpath(case.slide.resolve(), out.resolve()), "slide_id": case.slide_id}
    own |= {"patient": case.patient, "annotation": ""}
    own |= {name: str(value) for name, value in (("mpp", case.given_mpp), ("scene", case.scene)) if value}
    return own | {name: cell for name, cell in given.items() if name not in (*own, *NOT_CARRIED)}


@dataclass
class Redrawing:
    """`bundles` are the folders that the user has named, for models that have moved."""

    batch: ViewedBatch
    bundles: Sequence[Path]
    loaded: dict[Path, Any] = field(default_factory=dict)

    def save(self, slide_id: str, tumor: shapely.Geometry | None) -> None:
        """With None, the slide goes back to the outline that it was given, or to TumorNet's."""
        case, out = with_columns(self.batch.case(slide_id)), self.batch.out
        corrections = Corrections(out / slide_id)
        if tumor is not None and tumor.is_empty:
            raise UserError("nothing is left of the tumour; add some, or undo the cut")
        with claim(out, [CORRECTIONS, *in_folders([slide_id], [DRAWN_RECORD])], inputs_of([case])):
            if tumor is None:
                corrections.withdraw()
            else:
                path = corrections.write(tumor, case.survey().slide.bounds_origin)
                try:
                    _ = as_drawn(case, path).survey().outlined
                except (SlideError, NoCall) as error:
                    discard([path])
                    raise UserError(f"the drawing was not saved: {error}") from error
                corrections.adopt(case, path, manifest_row(case, out))
            write_manifest(out)

    def score(self, slide_id: str) -> None:
        rows = [answer.row for answer in self.batch.folder.answers(slide_id).values() if uses_tumor(answer.row)]
        if rows:
            from monai_apps.inference.batch import predict  # Looking needs no torch.

            predict([with_columns(self.batch.case(slide_id))], [self.model_of(row) for row in rows], self.batch.out)

    def model_of(self, row: Row) -> Any:
        """The very bundle that gave the row, with the TumorNet that it was lent."""
        from monai_apps.inference.model import sharing_tumornet

        latest = self.batch.latest(row["slide_id"])
        recorded = [Path(root) for root in model_folders(self.batch.out).get(row["model_version"], [])]
        roots = [self.batch.moved(root, latest.source) if latest and latest.source else root for root in recorded]
        models = [self.load(root) for root in (*roots, *self.bundles) if root.is_dir()]
        finders = [model for model in models if model.target.outlined][:1]
        for model in models:
            if model.name == row["model"] and model.version == row["model_version"]:
                return sharing_tumornet([model, *finders])[0]
        where = f"{roots[0]} no longer holds" if roots else "these results do not say where to find"
        raise UserError(
            f"{where} the {target_of(row).title} model {row['model_version']} as it was run; start the viewer again "
            f"with --model FOLDER, or give {self.batch.out / CORRECTIONS} to melapath predict"
        )

    def load(self, root: Path) -> Any:
        from monai_apps.inference.bundle import load_model

        if root not in self.loaded:
            self.loaded[root] = load_model(root)
        return self.loaded[root]
