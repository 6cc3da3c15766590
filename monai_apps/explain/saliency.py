"""`melapath explain`: a sheet of evidence and saliency for each slide's highest- and lowest-scoring tiles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.base.errors import NoCall, SlideError, Status
from monai_apps.base.progress import say, track
from monai_apps.bundle.trained import bundle_parts
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.explain.attribution import (
    BASELINES,
    attribute,
    gradient_batch_size,
    log_odds_function,
    object_masks,
    shares_on_objects,
)
from monai_apps.explain.evidence import evidence_map, require_explainable, tile_as_seen
from monai_apps.explain.saliency_sheet import ExplainedTile, write_sheet
from monai_apps.nuclei.cellprofiler import KINDS
from monai_apps.nuclei.segmenter import Segmenter
from monai_apps.output.ownership import claim, discard_matching, in_folders
from monai_apps.pipeline.model import ScoredSlide, SlideModel
from monai_apps.results.slide_table import SlideTable
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.classes.base import Classes
from monai_apps.tasks.wording import in_words
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import Tiles

SHARES_TABLE = "nuclear_share.csv"
SLIDES_TABLE = "slides.csv"
SHARES = [f"{kind}_{name}" for kind in KINDS for name in ("attribution", "area", "control")]
TILE_COLUMNS = ["end", "col", "row", "probability"]
SHARE_COLUMNS = ["slide_id", "model", *TILE_COLUMNS, "baseline", *SHARES, "segmenter"]
SLIDE_COLUMNS = ["slide_id", "model", "status", "reason", "note", "scan"]
Row = dict[str, Any]


@dataclass
class Explainer:
    """One run of the command."""

    models: Sequence[SlideModel]
    segmenter: Segmenter
    out: Path
    tiles: int
    """How many of each slide's highest tiles to explain, and how many of its lowest."""
    steps: int
    samples: int

    def run(self, entries: Sequence[SlideEntry]) -> int:
        """Return the exit status: 1 if a slide failed, or is no longer there."""
        for model in self.models:
            require_explainable(model)
            for network in model.pixel_encoder.networks:
                network.requires_grad_(False)
        sheets = [pattern for model in self.models for pattern in sheet_patterns(model.name)]
        writes = [SHARES_TABLE, SLIDES_TABLE, *in_folders([entry.slide_id for entry in entries], sheets)]
        inputs = [*inputs_of(entries), *bundle_parts(model.root for model in self.models)]
        with claim(self.out, writes, inputs):
            slides_table = SlideTable(self.out / SLIDES_TABLE, SLIDE_COLUMNS)
            shares_table = SlideTable(self.out / SHARES_TABLE, SHARE_COLUMNS)
            present = slides_table.without_archived(entries)
            self.withdraw_outdated(present, slides_table, shares_table)
            slides, shares = self.explain_all(present)
            shares_table.write(shares.round(4))
            slides_table.write(slides)
        say_shares(shares)
        say(f"Shares: {shares_table.path}. The sheets are in each slide's folder.")
        return int(len(present) < len(entries) or (slides.status == Status.FAILED).any())

    def withdraw_outdated(
        self, entries: Sequence[SlideEntry], slides_table: SlideTable, shares_table: SlideTable
    ) -> None:
        """Remove what this run makes again, and any other model's results for a scan that has been replaced."""
        scans = {entry.slide_id: entry.scan for entry in entries}
        outdated = {(slide_id, model.name) for slide_id in scans for model in self.models}
        for row in slides_table.rows.dropna(subset="scan").itertuples():
            if scans.get(row.slide_id) not in (None, row.scan):
                outdated.add((row.slide_id, row.model))
        for table in (shares_table, slides_table):
            table.withdraw(pd.MultiIndex.from_frame(table.rows[["slide_id", "model"]]).isin(outdated))
        for slide_id, model in outdated:
            discard_matching(self.out / slide_id, sheet_patterns(model))

    def explain_all(self, entries: Sequence[SlideEntry]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return this run's rows of the table of slides, and those of the table of shares."""
        slides = []
        shares = []
        for entry, model in itertools.product(entries, self.models):
            slide: Row = {"slide_id": entry.slide_id, "model": model.name, "note": model.note, "scan": entry.scan}
            try:
                shares += self.explain_slide(entry, model)
            except (SlideError, NoCall) as error:
                say(f"{entry.slide_id}, {model.name}: {error.status}: {error}")
                slides.append(slide | {"status": error.status, "reason": str(error)})
            else:
                slides.append(slide | {"status": Status.OK, "reason": ""})
        return pd.DataFrame(slides, columns=SLIDE_COLUMNS), pd.DataFrame(shares, columns=SHARE_COLUMNS)

    def explain_slide(self, entry: SlideEntry, model: SlideModel) -> list[Row]:
        """Write a slide's sheet, and return its shares. A slide with scored tiles but no call gets one too."""
        survey = entry.survey()
        scored = model.score(survey)
        prediction = model.predict(entry, survey, scored)
        answer = prediction.answer
        if prediction.tiles.empty:
            raise NoCall(answer.reason)

        chosen = extreme_tiles(prediction.tiles, self.tiles)
        explained = []
        rows = []
        for tile in track(chosen, len(chosen), f"{entry.slide_id}, tiles"):
            panels, tile_rows = self.explain_tile(model, scored, answer, tile)
            explained.append(panels)
            rows += tile_rows
        write_sheet(
            self.out / entry.slide_id / f"{model.name}_saliency.png",
            title=f"{entry.slide_id}, {model.name}: {in_words(answer)}",
            note=model.note,
            finding=model.task.phrase(model.task.explained_output(answer)),
            tile_um=model.pixel_encoder.tiling.tile_um,
            tiles=explained,
        )
        return rows

    def explain_tile(
        self, model: SlideModel, scored: ScoredSlide, answer: Answer, tile: Row
    ) -> tuple[ExplainedTile, list[Row]]:
        """Return a tile's panels for the sheet, and its row of shares from each baseline."""
        assert isinstance(scored.tiles, Tiles) and isinstance(model.task, Classes)
        encoder = model.pixel_encoder
        reader = TileReader(scored.tiles.survey.slide, encoder.tiling)
        cell = np.array([tile["col"], tile["row"]])
        pixels = tile_as_seen(reader, cell, scored.tiles.stain)
        log_odds = log_odds_function(model, scored.bag, cell, model.task.shown_class(answer))
        masks = object_masks(reader, cell, self.segmenter)

        maps = {}
        rows = []
        for name, level in BASELINES.items():
            on_device = pixels.to(encoder.device)
            maps[name] = attribute(log_odds, on_device, level, self.steps, self.samples, gradient_batch_size(model))
            distance = (pixels.float() - level).abs().sum(0).numpy()
            row = {"slide_id": answer.slide_id, "model": model.name, "baseline": name, "segmenter": self.segmenter.name}
            rows.append(row | tile | shares_on_objects(maps[name], distance, masks))

        label = f"{tile['end']}: {tile['probability']:.2f}\ncol {tile['col']}, row {tile['row']}"
        evidence = evidence_map(model, pixels, model.task.explained_output(answer))
        return ExplainedTile(label, pixels.permute(1, 2, 0).numpy(), evidence, maps), rows


def sheet_patterns(model: str) -> list[str]:
    return [f"{model}_saliency.png", f"{model}_saliency_[0-9]*.png"]


def extreme_tiles(tiles: pd.DataFrame, count: int) -> list[Row]:
    """Return up to `count` of the highest tiles, and as many of the lowest. No tile is at both ends."""
    ranked = tiles.sort_values("probability", ascending=False, kind="stable")
    highest_count = min(count, math.ceil(len(ranked) / 2))
    highest = ranked[:highest_count].assign(end="highest")
    lowest = ranked[highest_count:].tail(count).assign(end="lowest")
    return pd.concat([highest, lowest])[TILE_COLUMNS].to_dict("records")


def say_shares(shares: pd.DataFrame) -> None:
    for (model, baseline), rows in shares.groupby(["model", "baseline"]):
        say(
            f"{model}, {baseline} baseline, {len(rows)} tiles: nuclei hold {rows.nuclei_attribution.mean():.0%} of "
            f"the attribution on {rows.nuclei_area.mean():.0%} of the area (control: {rows.nuclei_control.mean():.0%})"
        )
