"""A slide's page: `report.html`, which needs no other file and no network, and the same page in the viewer."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import shapely
from xstatic.pkg.leaflet import BASE_DIR as LEAFLET

from monai_apps.output.files import write_text
from monai_apps.reports.picture import data_uri
from monai_apps.reports.slide.cards import SPLITS, cards_of, why_areas_differ
from monai_apps.reports.slide.heatmap import colours
from monai_apps.reports.slide.tile_map import TileMap, map_of, rings_of, telling_tiles, tumor_in
from monai_apps.reports.templating import render
from monai_apps.results.prediction import Row, called_in, uses_tumor
from monai_apps.slides.slide import Slide
from monai_apps.tasks.task import task_of
from monai_apps.tiling.survey import Survey

REPORT = "report.html"
SAME_TUMOR = 1e-3
OVERVIEW = re.compile(r'id="slide"[^>]* src="(data:image/jpeg;base64,[\w+/=]+)"')


@cache
def leaflet(kind: str) -> str:
    text = (Path(LEAFLET) / f"leaflet.{kind}").read_text(encoding="utf-8")
    return text.partition("//# sourceMappingURL")[0]


def text_of(report: Path) -> str:
    return report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""


def overview_in(report: Path) -> str | None:
    """A slide with no pyramid takes a minute to give it again."""
    return found[1] if (found := OVERVIEW.search(text_of(report))) else None


def shows_slide(report: Path, survey: Survey) -> bool:
    """Whether a report was made from this scan, at this scale."""
    text, slide = text_of(report), survey.slide
    width = re.search(r'data-microns="([\d.]+)"', text)
    same_scale = width is not None and math.isclose(float(width[1]), slide.width * slide.mpp, rel_tol=1e-6)
    return same_scale and data_uri(survey.overview.pixels, "jpeg") in text


@dataclass(kw_only=True)
class SlidePage:
    """`facts` and `evidence` are by model. `before` are the rows that other outlines gave."""

    slide_id: str
    patient: str
    rows: Sequence[Row]
    facts: Mapping[str, Any]
    evidence: dict[str, TileMap]
    before: Sequence[Row]
    date: str
    slide: Slide | None
    overview: str | None = None
    tumor: tuple[shapely.Geometry, str] | None = None
    """With where it came from, if it is not the one that was scored."""

    @cached_property
    def own_tumors(self) -> dict[str, shapely.Geometry]:
        """Empty, unless the models were scored in different tumours."""
        regions = {row["model"]: self.evidence[row["model"]].tumor for row in self.rows if uses_tumor(row)}
        known = {model: shape for model, shape in regions.items() if shape is not None}
        first = next(iter(known.values()), shapely.Polygon())
        return known if any((shape ^ first).area > SAME_TUMOR * first.area for shape in known.values()) else {}

    def model_data(self, row: Row) -> dict[str, Any]:
        data = map_of(row, self.evidence[row["model"]]) | {
            "name": row["model"],
            "called": task_of(row).phrase(called_in(row)),
        }
        if row["model"] in self.own_tumors:
            tumor, source = tumor_in([row], self.evidence)
            data |= {"tumor": rings_of(tumor), "tumorFrom": f"{source}, for {data['title']}"}
        return data

    def map_data(self, slide: Slide, rows: list[Row]) -> dict[str, Any]:
        tumor, source = self.tumor or tumor_in(rows, self.evidence)
        return {
            "size": slide.size,
            "mpp": slide.mpp,
            "palette": [f"#{bytes(colour).hex()}" for colour in colours(np.linspace(0, 1, 101))],
            "models": list(map(self.model_data, rows)),
            "tumor": rings_of(tumor),
            "tumorFrom": source,
        }

    def html(self, live: Mapping[str, Any] | None = None) -> str:
        """`live` is what the viewer adds."""
        rows, slide = sorted(self.rows, key=lambda row: task_of(row).outlined), self.slide
        sections = []
        for row in rows:
            tiles = self.evidence[row["model"]].tiles
            telling = telling_tiles(row, tiles, slide) if slide and len(tiles) and row["status"] == "ok" else []
            sections.append(
                {"row": row, "title": task_of(row).title, "facts": self.facts[row["model"]], "telling": telling}
            )
        return render(
            "report.html",
            page=self,
            rows=rows,
            cards=cards_of(rows, self.facts, self.before),
            areas=why_areas_differ(rows, bool(self.own_tumors)),
            sections=sections,
            splits=SPLITS,
            data=slide and self.map_data(slide, rows),
            quoted=quote(self.slide_id, safe=""),
            leaflet=leaflet,
            live=live,
        )


def write_report(path: Path, page: SlidePage, survey: Survey | None) -> None:
    write_text(path, replace(page, overview=data_uri(survey.overview.pixels, "jpeg") if survey else None).html())
