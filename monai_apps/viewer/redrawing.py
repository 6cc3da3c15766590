"""A person's strokes, into a saved tumour and new answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import shapely

from monai_apps.base.errors import NoCall, SlideError, UserError
from monai_apps.cohort.manifest import inputs_of
from monai_apps.outlines.formats import Format, enclosed
from monai_apps.output.ownership import claim, discard, in_folders
from monai_apps.reports.slide.cards import cause_and_step
from monai_apps.results.corrections import CORRECTIONS, DRAWN_RECORD, Corrections, as_drawn, moved, write_manifest
from monai_apps.results.folder import model_folders
from monai_apps.results.prediction import Row, uses_tumor
from monai_apps.slides.slide import Slide
from monai_apps.tasks.task import task_of
from monai_apps.viewer.batch import ViewedBatch, with_columns

MAX_STROKES = 1000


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


@dataclass
class Redrawing:
    """`bundles` are the folders that the user has named, for models that have moved."""

    batch: ViewedBatch
    bundles: Sequence[Path]
    loaded: dict[Path, Any] = field(default_factory=dict)

    def save(self, slide_id: str, tumor: shapely.Geometry | None) -> None:
        """With None, the slide goes back to the outline that it was given, or to TumorNet's."""
        entry, out = with_columns(self.batch.entry(slide_id)), self.batch.out
        corrections = Corrections(out / slide_id)
        if tumor is not None and tumor.is_empty:
            raise UserError("nothing is left of the tumour; add some, or undo the cut")
        inputs = [file for file in inputs_of([entry]) if file.resolve() != (out / CORRECTIONS).resolve()]
        with claim(out, [CORRECTIONS, *in_folders([slide_id], [DRAWN_RECORD])], inputs):
            if tumor is None:
                corrections.withdraw()
            else:
                path = corrections.write(tumor, entry.survey().slide.bounds_origin)
                try:
                    _ = as_drawn(entry, path).survey().outlined
                except (SlideError, NoCall) as error:
                    discard([path])
                    cause = cause_and_step(str(error))[0].replace(f"the outline in {path.name}", "it")
                    raise UserError(f"the drawing was not saved: {cause}") from error
                corrections.adopt(entry, path, unscored=self.batch.for_drawing)
            write_manifest(out)

    def score(self, slide_id: str) -> None:
        """A model that cannot be found does not hold up the others."""
        models, missing = [], []
        for answer in self.batch.folder.answers(slide_id).values():
            try:
                models += [self.model_of(answer.row)] if uses_tumor(answer.row) else []
            except UserError as error:
                missing.append(error)
        if models:
            from monai_apps.pipeline.batch import predict  # Looking needs no torch.

            predict([with_columns(self.batch.entry(slide_id))], models, self.batch.out)
        if missing:
            raise missing[0]

    def model_of(self, row: Row) -> Any:
        """The very bundle that gave the row, with the TumorNet that it was lent."""
        from monai_apps.pipeline.model import sharing_tumornet

        latest = self.batch.latest(row["slide_id"])
        recorded = [Path(root) for root in model_folders(self.batch.out).get(row["model_version"], [])]
        roots = [
            moved(root, latest.source["out"], self.batch.out) if latest and latest.source else root for root in recorded
        ]
        models = [self.load(root) for root in (*roots, *self.bundles) if root.is_dir()]
        finders = [model for model in models if model.task.outlined][:1]
        for model in models:
            if model.name == row["model"] and model.version == row["model_version"]:
                return sharing_tumornet([model, *finders])[0]
        where = f"{roots[0]} no longer holds" if roots else "these results do not say where to find"
        raise UserError(
            f"{where} the {task_of(row).title} model {row['model_version']} as it was run; start the viewer again "
            f"with --model FOLDER"
        )

    def load(self, root: Path) -> Any:
        from monai_apps.bundle.loading import load_model

        if root not in self.loaded:
            self.loaded[root] = load_model(root)
        return self.loaded[root]
