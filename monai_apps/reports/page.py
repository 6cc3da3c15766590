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

from monai_apps.cohort.labels import CALL_THRESHOLD, CLASSES, INDETERMINATE
from monai_apps.cohort.manifest import Case
from monai_apps.errors import SlideError
from monai_apps.files import write_text
from monai_apps.reports.heatmap import colours, legend_of, shades
from monai_apps.reports.prediction import Row, in_words
from monai_apps.reports.results import SlideFolder
from monai_apps.reports.templating import render
from monai_apps.slides.grid import boxes_of
from monai_apps.slides.survey import Survey

TITLES = {"tumornet": "Tumour", "bap1": "BAP1", "braf": "BRAF"}
CLASS_WORDS = {
    "tumornet": ("other tissue", "tumour"),
    "bap1": ("BAP1 retained", "BAP1 lost"),
    "braf": ("BRAF wild type", "BRAF mutant"),
}
REPORT = "report.html"
TELLING_TILES, TELLING_PX = 4, 256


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
    if row["model"] == "tumornet":
        return f"{row['tumor_mm2']:.2f} mm² of tumour", f"Found among {row['tiles']} tiles of tissue.{remark}"
    words = dict(zip(CLASSES[row["model"]], CLASS_WORDS[row["model"]], strict=True))
    headline = (
        "Indeterminate: too close to call" if row["call"] == INDETERMINATE else f"Predicted: {words[row['call']]}"
    )
    percent = "over 99%" if row["probability"] > 0.99 else "under 1%" if row["probability"] < 0.01 else ""
    dividing = ""
    if abs(row["threshold"] - CALL_THRESHOLD) >= 0.005:
        dividing = f" Calls divide at {row['threshold']:.0%}, where this model missed both classes equally often."
    source = "outlined" if row["tumor_from"] == "outlines" else "found by TumorNet"
    return headline, (
        f"The probability of {CLASS_WORDS[row['model']][1]} is {percent or format(row['probability'], '.0%')}, from "
        f"{row['tumor_mm2']:.2f} mm² of tumour ({row['tiles']} tiles, {source}).{dividing}{remark}"
    )


def layer(model: str, tiles: pd.DataFrame, column: str, survey: Survey) -> dict[str, Any]:
    """One pixel a tile, which the browser stretches over the slide."""
    laid = np.zeros((tiles.row.max() + 1, tiles.col.max() + 1, 4), np.uint8)
    laid[tiles.row, tiles.col] = np.column_stack([colours(shades(tiles, column)), np.full(len(tiles), 255)])
    size = boxes_of(tiles)[:, 2:].max(axis=0) / survey.slide.levels[0] * 100
    name = f"{TITLES[model]}: {legend_of(model, column)}"
    return {"name": name, "image": data_uri(laid, "png"), "width": size[0], "height": size[1]}


def telling_tiles(model: str, tiles: pd.DataFrame, survey: Survey) -> list[dict[str, Any]]:
    lean = ((tiles.probability - 0.5) * tiles.get("attention", 1)).sort_values(kind="stable").index
    half = min(TELLING_TILES, len(tiles) // 2)
    groups = []
    for name, chosen in zip(("Most like", "Least like"), (lean[half:][::-1][:TELLING_TILES], lean[:half]), strict=True):
        shown = []
        for box, probability in zip(boxes_of(tiles.loc[chosen]), tiles.probability[chosen], strict=True):
            with suppress(SlideError):
                image = data_uri(survey.slide.read(box[None], (TELLING_PX, TELLING_PX))[0], "jpeg")
                x, y = (box[:2] + box[2:]) / 2 / survey.slide.levels[0]
                shown.append({"image": image, "probability": probability, "x": x, "y": y})
        groups.append({"name": f"{name} {CLASS_WORDS[model][1]}", "tiles": shown})
    return groups


def shows_slide(report: Path, survey: Survey) -> bool:
    """Whether a report was made from this scan, at this scale."""
    text = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    width = f'data-microns="{survey.slide.width * survey.slide.mpp}"'
    return width in text and data_uri(survey.overview.pixels, "jpeg") in text


def write_report(out: Path, case: Case, rows: Sequence[Row], survey: Survey | None, facts: Mapping[str, Any]) -> None:
    sections, layers = [], []
    for row in sorted(rows, key=lambda row: row["model"] == "tumornet"):
        model, file = row["model"], SlideFolder(out, case.slide_id, row["model"]).tiles
        telling = []
        if survey and file.is_file() and len(tiles := pd.read_csv(file)):
            columns = [column for column in ("probability", "attention") if column in tiles]
            layers += [layer(model, tiles, column, survey) for column in columns]
            telling = telling_tiles(model, tiles, survey) if row["status"] == "ok" else []
        sections.append(
            {"row": row, "title": TITLES[model], "verdict": verdict(row), "telling": telling, "facts": facts[model]}
        )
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
    titles = {row["model"]: TITLES[row["model"]] for row in rows}
    write_text(out / "index.html", render("index.html", slides=slides, titles=titles, rows=rows))
