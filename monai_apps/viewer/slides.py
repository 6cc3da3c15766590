"""One slide in the viewer: its page, its tumour as it stands, and its nuclei."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import shapely

from monai_apps.base.digests import digest
from monai_apps.base.errors import SlideError
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.outlines.regions import read_tumor
from monai_apps.output.files import Receipt
from monai_apps.reports.picture import data_uri
from monai_apps.reports.slide.heatmap import AGAINST, FOR
from monai_apps.reports.slide.page import SlidePage, overview_in
from monai_apps.reports.slide.tile_map import tumor_in
from monai_apps.results.corrections import Corrections
from monai_apps.results.prediction import uses_tumor
from monai_apps.slides.reader import open_slide
from monai_apps.slides.slide import Slide
from monai_apps.tiling.tissue import read_overview
from monai_apps.viewer.batch import ViewedBatch
from monai_apps.viewer.pixels import SQUARE_PX, coarsest_zoom


@dataclass
class ViewedSlide:
    """For one request. Raises `SlideError` where the scan cannot be had."""

    batch: ViewedBatch
    slide_id: str
    nuclei_folder: Path

    @cached_property
    def given(self) -> SlideEntry:
        return self.batch.entry(self.slide_id)

    @cached_property
    def entry(self) -> SlideEntry:
        return Corrections(self.batch.out / self.slide_id).applied(self.given)

    @cached_property
    def slide(self) -> Slide:
        entry = self.given
        return open_slide(entry.slide, entry.mpp, entry.fallback_mpp, entry.scene)

    @cached_property
    def page(self) -> SlidePage:
        folder = self.batch.folder
        return folder.page(self.slide_id, self.given.patient, folder.answers(self.slide_id), self.slide)

    @cached_property
    def tumor(self) -> tuple[shapely.Geometry, str]:
        """An outline that cannot be read is the row's reason already, and a new one may be drawn in its place."""
        entry = self.entry
        if entry.annotation:
            try:
                shape = read_tumor(entry.annotation, entry.tumor_label, self.slide, entry.stain_in_annotation).shape
            except SlideError:
                return tumor_in(list(self.page.rows), self.page.evidence)
            return shape, "outlined" if entry is self.given else "drawn by a person"
        return tumor_in(list(self.page.rows), self.page.evidence)

    def tumor_of(self, model: object) -> shapely.Geometry:
        """What a drawing starts from, while this model's map is shown."""
        return self.page.own_tumors.get(str(model), self.tumor[0]) if self.entry is self.given else self.tumor[0]

    @property
    def version(self) -> str:
        """Of the tumour, so that strokes on a page that is out of date are refused."""
        return digest(self.tumor[0].wkb_hex)

    @property
    def nuclei(self) -> Path | None:
        """Only if they were measured on this scan."""
        folder = self.nuclei_folder / self.slide_id
        measured = Receipt(folder / ".nuclei.json").read(None) or {}
        return folder / "nuclei.geojson" if measured.get("scan", "") == self.given.scan else None

    def html(self, token: str, scoring: bool) -> str:
        page, folder, names = self.page, self.batch.folder, self.batch.slide_ids
        page.tumor = self.tumor
        if drawn := self.entry is not self.given:
            page.own_tumors = {}
        page.overview = overview_in(folder.report(self.slide_id)) or data_uri(read_overview(self.slide).pixels, "jpeg")
        answers = [answer for answer in folder.answers(self.slide_id).values() if uses_tumor(answer.row)]
        place = names.index(self.slide_id) if self.slide_id in names else None
        live: dict[str, Any] = {
            "token": token,
            "leaning": [AGAINST, FOR],
            "scoring": scoring,
            "version": self.version,
            "square": SQUARE_PX,
            "coarsest": coarsest_zoom(self.slide),
            "nuclei": self.nuclei is not None,
            "scores": bool(answers),
            "drawn": drawn,
            "stale": self.batch.is_stale(self.slide_id, self.entry, drawn),
            "previous": names[place - 1] if place else None,
            "next": names[place + 1] if place is not None and place + 1 < len(names) else None,
        }
        return page.html(live)
