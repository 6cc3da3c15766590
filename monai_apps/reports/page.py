"""`report.html` for each slide, and `index.html` for the batch. A report needs no other file and no network."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from PIL import Image

from monai_apps.cohort.labels import CALL_THRESHOLD, INDETERMINATE, Target, target_of
from monai_apps.cohort.manifest import Case
from monai_apps.cohort.seen import SEEN_SPLITS
from monai_apps.errors import SlideError
from monai_apps.files import write_text
from monai_apps.reports.heatmap import colours, legend_of, shades
from monai_apps.reports.prediction import Row, in_words, shown_in
from monai_apps.reports.templating import render
from monai_apps.slides.grid import boxes_of
from monai_apps.slides.selection import TISSUE
from monai_apps.slides.survey import Survey
from monai_apps.stats.calibration import BY_HAND, SCREEN

SOURCES = {"outlines": "outlined", "tumornet": "found by TumorNet"}
REPORT = "report.html"
TELLING_TILES, TELLING_PX = 4, 256
OFF_GRID_PX = 2048


def data_uri(pixels: np.ndarray, kind: str) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def verdict(row: Row) -> tuple[str, str]:
    """A headline, and a sentence."""
    if row["status"] != "ok":
        headline = "No call" if row["status"] == "no_call" else "The slide could not be used"
        return headline, f"Why: {row['reason']}."
    remark = f" Note: {row['reason']}." if row["reason"] else ""
    if (target := target_of(row)).outlined:
        return f"{row['tumor_mm2']:.2f} mm² of tumour", f"Found among {row['tiles']} tiles of tissue.{remark}"
    headline = "Indeterminate: too close to call"
    if row["call"] != INDETERMINATE:
        headline = f"Predicted: {target.phrase(target.classes.index(row['call']))}"
    shown, more = shown_in(row), ""
    if not target.is_binary:
        columns = zip(target.classes, target.columns(), strict=True)
        more = f" By class: {', '.join(f'{name} {percent(row[column])}' for name, column in columns)}."
        if max(row[column] for column in target.columns()) > row["probability"]:
            more += f" {target.classes[shown]} leads because it is likeliest compared with how common each class is."
    elif row["guarantee"].startswith(SCREEN):
        headline = f"Screen: {'test for' if row['call'] == target.classes[1] else 'unlikely to be'} {target.phrase(1)}"
        more = f" Calls divide at {row['threshold']:.0%}, so as to miss few that are."
    elif row["guarantee"] == BY_HAND:
        more = f" Calls divide at {row['threshold']:.0%}."
    elif abs(row["threshold"] - CALL_THRESHOLD) >= 0.005:
        more = f" Calls divide at {row['threshold']:.0%}, where this model missed both classes equally often."
    source = SOURCES.get(row["tumor_from"], "not told from other tissue")
    basis = f"all tissue ({row['tiles']} tiles), since this model does not tell tumour from the rest"
    if row["tumor_from"] != TISSUE:
        basis = f"{row['tumor_mm2']:.2f} mm² of tumour ({row['tiles']} tiles, {source})"
    return (
        headline,
        f"The probability of {target.phrase(shown)} is {percent(row['probability'])}, from {basis}.{more}{remark}",
    )


def percent(probability: float) -> str:
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def layers_of(target: Target, shown: int, tiles: pd.DataFrame, survey: Survey) -> list[dict[str, Any]]:
    """The class that is `shown` comes first."""
    findings = dict(enumerate(target.columns(), target.is_binary))
    columns = [(shown, findings.pop(shown)), *findings.items(), *[(shown, "attention")] * ("attention" in tiles)]
    return [
        layer(f"{target.title}: {legend_of(target.classes[number], column)}", tiles, column, survey)
        for number, column in columns
    ]


def layer(name: str, tiles: pd.DataFrame, column: str, survey: Survey) -> dict[str, Any]:
    """One pixel a tile, which the browser stretches over the slide. Another tool's tiles may lie off that grid."""
    boxes, fills = boxes_of(tiles), np.column_stack([colours(shades(tiles, column)), np.full(len(tiles), 255)])
    extent, cells = boxes[:, 2:].max(axis=0), tiles[["col", "row"]].to_numpy()
    if np.abs(cells * extent / (cells.max(0) + 1) - boxes[:, :2]).max() < 2:
        laid = np.zeros((tiles.row.max() + 1, tiles.col.max() + 1, 4), np.uint8)
        laid[tiles.row, tiles.col] = fills
    else:
        shape = np.ceil(extent * OFF_GRID_PX / extent.max()).astype(int)
        laid, spans = np.zeros((*shape[::-1], 4), np.uint8), (boxes * np.tile(shape / extent, 2)).round().clip(0)
        for (left, top, right, bottom), fill in zip(spans.astype(int), fills, strict=True):
            laid[top:bottom, left:right] = fill
    size = extent / survey.slide.size * 100
    return {"name": name, "image": data_uri(laid, "png"), "width": size[0], "height": size[1]}


def telling_tiles(finding: str, tiles: pd.DataFrame, survey: Survey) -> list[dict[str, Any]]:
    lean = ((tiles.probability - 0.5) * tiles.get("attention", 1)).sort_values(kind="stable").index
    half = min(TELLING_TILES, len(tiles) // 2)
    groups = []
    for name, chosen in zip(("Most like", "Least like"), (lean[half:][::-1][:TELLING_TILES], lean[:half]), strict=True):
        shown = []
        for box, probability in zip(boxes_of(tiles.loc[chosen]), tiles.probability[chosen], strict=True):
            with suppress(SlideError):
                image = data_uri(survey.slide.read(box[None], (TELLING_PX, TELLING_PX))[0], "jpeg")
                x, y = (box[:2] + box[2:]) / 2 / survey.slide.size
                shown.append({"image": image, "probability": probability, "x": x, "y": y})
        groups.append({"name": f"{name} {finding}", "tiles": shown})
    return groups


def shows_slide(report: Path, survey: Survey) -> bool:
    """Whether a report was made from this scan, at this scale."""
    text = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    width = f'data-microns="{survey.slide.width * survey.slide.mpp}"'
    return width in text and data_uri(survey.overview.pixels, "jpeg") in text


def write_report(
    out: Path,
    case: Case,
    rows: Sequence[Row],
    survey: Survey | None,
    facts: Mapping[str, Any],
    tiles: Mapping[str, pd.DataFrame],
) -> None:
    """`facts` and `tiles` are by model."""
    sections, layers = [], []
    for row in sorted(rows, key=lambda row: target_of(row).outlined):
        model, target, telling = row["model"], target_of(row), []
        if survey and len(tiles.get(model, ())):
            layers += layers_of(target, shown := shown_in(row), tiles[model], survey)
            telling = telling_tiles(target.phrase(shown), tiles[model], survey) if row["status"] == "ok" else []
        fitted_on = row["seen"] in SEEN_SPLITS
        section = {"row": row, "title": target.title, "verdict": verdict(row), "telling": telling, "seen": fitted_on}
        sections.append(section | {"facts": facts[model]})
    picture = survey and {
        "image": data_uri(survey.overview.pixels, "jpeg"),
        "microns": survey.slide.width * survey.slide.mpp,
        "aspect": survey.slide.width / survey.slide.height,
        "mpp": survey.slide.mpp,
        "scale_remark": survey.slide.scale_remark,
        "ramp": data_uri(colours(np.linspace(0, 1, 64))[None], "png"),
    }
    path = out / case.slide_id / REPORT
    write_text(path, render("report.html", case=case, sections=sections, layers=layers, picture=picture, rows=rows))


def write_index(out: Path, rows: Sequence[Row]) -> None:
    slides: dict[str, dict[str, Any]] = {}
    for row in rows:
        link = f"{quote(row['slide_id'], safe='')}/{REPORT}" if (out / row["slide_id"] / REPORT).is_file() else ""
        slide = slides.setdefault(row["slide_id"], {"patient": row["patient"], "link": link, "answers": {}})
        slide["answers"][row["model"]] = (row["status"], in_words(row))
    titles = {row["model"]: target_of(row).title for row in rows}
    write_text(out / "index.html", render("index.html", slides=slides, titles=titles, rows=rows))
