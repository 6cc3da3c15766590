"""`melapath explain`: evidence and smoothed integrated gradients for each slide's highest- and lowest-scoring tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from captum.attr import IntegratedGradients, NoiseTunnel
from PIL import Image

from monai_apps.base.errors import NoCall, SlideError
from monai_apps.base.progress import say, track
from monai_apps.bundle.trained import bundle_parts
from monai_apps.cohort.manifest import SlideEntry, inputs_of
from monai_apps.explain.evidence import against_rest, evidence_map, tile_as_seen
from monai_apps.explain.saliency_sheet import Explained, write_sheet
from monai_apps.nuclei.objects import Segmenter, Window
from monai_apps.nuclei.segment import KINDS
from monai_apps.output.ownership import claim, discard_matching, in_folders
from monai_apps.pipeline.model import SlideModel
from monai_apps.results.prediction import called_in, in_words
from monai_apps.results.slide_table import SlideTable
from monai_apps.runtime.bag import Bag
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import Tiles

BASELINES = {"white": 255.0, "black": 0.0}
NOISE = 0.15 * 255
SHARES = [f"{kind}_{what}" for kind in KINDS for what in ("attribution", "area", "control")]
COLUMNS = ["slide_id", "model", "end", "col", "row", "probability", "baseline", *SHARES, "segmenter"]
SLIDE_COLUMNS = ["slide_id", "model", "status", "reason", "note", "scan"]
LogOdds = Callable[[torch.Tensor], torch.Tensor]


def sheets_of(model: str) -> list[str]:
    return [f"{model}_saliency.png", f"{model}_saliency_[0-9]*.png"]


def log_odds_of(model: SlideModel, bag: Bag, cell: np.ndarray, finding: int = 1) -> LogOdds:
    """A tile's log odds as a function of its pixels (0 to 255): the mean over the folds, with its neighbours fixed."""
    encoder, place = model.pixel_encoder, int(np.flatnonzero((bag.cells == cell).all(1))[0])

    def forward(tiles: torch.Tensor) -> torch.Tensor:
        inputs = encoder.prepare(tiles)
        outputs = [encoder.outputs(network, inputs) for network in encoder.networks]
        by_heads = [
            head.logits_with(torch.tensor(bag.cells), bag.features[:, own], place, outputs[own][1])
            for number, head in enumerate(model.scorer.heads)
            for own in [number % len(outputs)]
        ]
        logits = torch.stack(by_heads or [logits for logits, _ in outputs])
        return against_rest(logits, finding).mean(0)

    return forward


def attribute(
    forward: LogOdds, tile: torch.Tensor, baseline: float, steps: int, samples: int, batch: int
) -> np.ndarray:
    """Each pixel's part in the log odds, summed over the colours. One sample is plain integrated gradients."""
    torch.manual_seed(0)
    attributions = NoiseTunnel(IntegratedGradients(forward)).attribute(
        tile[None].float(),
        nt_samples=samples,
        nt_samples_batch_size=1,
        stdevs=NOISE if samples > 1 else 0.0,
        baselines=baseline,
        n_steps=steps,
        internal_batch_size=batch,
    )
    return attributions[0].sum(0).detach().cpu().numpy()


def shares(attribution: np.ndarray, distance: np.ndarray, masks: dict[str, np.ndarray]) -> dict[str, float]:
    """The control is the share that a network with no preference would give, since attribution grows with a pixel's
    distance from the baseline: from white, dark nuclei get more than their area by that alone."""
    seen = np.outer(attribution.any(1), attribution.any(0))  # A network may crop its tiles.
    weights = {"attribution": np.abs(attribution), "area": seen, "control": distance * seen}
    return {
        f"{kind}_{what}": float(own[mask].sum() / own.sum()) if own.any() else np.nan
        for kind, mask in masks.items()
        for what, own in weights.items()
    }


@dataclass
class Explainer:
    models: Sequence[SlideModel]
    segmenter: Segmenter
    out: Path
    tiles: int
    steps: int
    samples: int

    def run(self, entries: Sequence[SlideEntry]) -> int:
        records: list[dict[str, Any]] = []
        slides = []
        for model in self.models:
            for network in model.pixel_encoder.networks:
                network.requires_grad_(False)
        sheets = [pattern for model in self.models for pattern in sheets_of(model.name)]
        writes = ["nuclear_share.csv", "slides.csv", *in_folders([entry.slide_id for entry in entries], sheets)]
        inputs = [*inputs_of(entries), *bundle_parts(model.root for model in self.models)]
        with claim(self.out, writes, inputs):
            listed, wanted = SlideTable(self.out / "slides.csv", SLIDE_COLUMNS), len(entries) * len(self.models)
            entries = listed.without_archived(entries)
            all_shares = self.without_outdated(entries, listed)
            for entry, model in ((entry, model) for entry in entries for model in self.models):
                status, reason = "ok", ""
                try:
                    records += self.explain(entry, model)
                except (SlideError, NoCall) as error:
                    status, reason = error.status, str(error)
                    say(f"{entry.slide_id}, {model.name}: {status}: {reason}")
                slides.append([entry.slide_id, model.name, status, reason, model.note, entry.scan])
            table = pd.DataFrame(records, columns=COLUMNS)
            all_shares.write(table.round(4))
            listed.write(pd.DataFrame(slides, columns=SLIDE_COLUMNS))
        for (name, baseline), own in table.groupby(["model", "baseline"]):
            say(
                f"{name}, {baseline} baseline, {len(own)} tiles: nuclei hold {own.nuclei_attribution.mean():.0%} of "
                f"the attribution on {own.nuclei_area.mean():.0%} of the area "
                f"(control: {own.nuclei_control.mean():.0%})"
            )
        say(f"Shares: {self.out / 'nuclear_share.csv'}. The sheets are in each slide's folder.")
        return int(sum(row[2] != SlideError.status for row in slides) < wanted)

    def without_outdated(self, entries: Sequence[SlideEntry], listed: SlideTable) -> SlideTable:
        """What this run does again goes, and so does any model's sheet of a slide that has been replaced."""
        all_shares = SlideTable(self.out / "nuclear_share.csv", COLUMNS)
        scans = {entry.slide_id: entry.scan for entry in entries}
        outdated = {(slide_id, model.name) for slide_id in scans for model in self.models}
        for row in listed.rows.dropna(subset="scan").itertuples():
            if scans.get(row.slide_id) not in (None, row.scan):
                outdated.add((row.slide_id, row.model))
        for table in (all_shares, listed):
            table.withdraw(pd.MultiIndex.from_frame(table.rows[["slide_id", "model"]]).isin(outdated))
        for slide_id, model in outdated:
            discard_matching(self.out / slide_id, sheets_of(model))
        return all_shares

    def explain(self, entry: SlideEntry, model: SlideModel) -> list[dict[str, Any]]:
        """A slide with no call is explained too, if it has scored tiles; the sheet's title says so."""
        sheet = self.out / entry.slide_id / f"{model.name}_saliency.png"
        scored = model.score(survey := entry.survey())
        assert isinstance(scored.tiles, Tiles)
        prediction = model.predict(entry, survey, scored)
        ranked = prediction.tiles.sort_values("probability", ascending=False, kind="stable")
        if ranked.empty:
            raise NoCall(prediction.reason)
        highest = min(self.tiles, -(-len(ranked) // 2))
        ends = pd.concat([ranked[:highest].assign(end="highest"), ranked[highest:][-self.tiles :].assign(end="lowest")])
        reader, rows, explained = TileReader(survey.slide, model.pixel_encoder.tiling), [], []
        device, called = model.pixel_encoder.device, called_in(prediction.row())
        for tile in track(ends.itertuples(), len(ends), f"{entry.slide_id}, tiles"):
            cells = np.array([[tile.col, tile.row]])
            pixels = tile_as_seen(reader, cells[0], scored.tiles.stain)
            forward, masks, maps = (
                log_odds_of(model, scored.bag, cells[0], prediction.shown),
                object_masks(reader, cells, self.segmenter),
                {},
            )
            # Gradients take about four times the memory of a prediction.
            batch = max(
                2,
                model.pixel_encoder.batch_size
                // (4 if device.type == "cuda" else 1)
                // max(1, len(model.scorer.folds)),
            )
            for name, level in BASELINES.items():
                maps[name] = attribute(forward, pixels.to(device), level, self.steps, self.samples, batch)
                place = {key: getattr(tile, key) for key in ("end", "col", "row", "probability")}
                share = shares(maps[name], (pixels.float() - level).abs().sum(0).numpy(), masks)
                rows.append({"slide_id": entry.slide_id, "model": model.name, "baseline": name} | place | share)
                rows[-1]["segmenter"] = self.segmenter.name
            label = f"{tile.end}: {tile.probability:.2f}\ncol {tile.col}, row {tile.row}"
            explained.append(
                Explained(label, pixels.permute(1, 2, 0).numpy(), evidence_map(model, pixels, called), maps)
            )
        title = f"{entry.slide_id}, {model.name}: {in_words(prediction.row())}"
        write_sheet(sheet, title, model.note, model.task.phrase(called), reader.tiling.tile_um, explained)
        return rows


def object_masks(reader: TileReader, cells: np.ndarray, segmenter: Segmenter) -> dict[str, np.ndarray]:
    """Segmented at 0.5 µm per pixel, and brought to the network's size."""
    window = replace(Window.around(reader.slide, reader.grid.boxes(cells)[0], segmenter.margin), whole_only=False)
    size, found = (reader.tiling.tile_px,) * 2, segmenter.finder(window)().labels
    masks = {kind: Image.fromarray(window.inside(labels) > 0) for kind, labels in found.items()}
    return {kind: np.asarray(mask.resize(size, Image.Resampling.NEAREST)) for kind, mask in masks.items()}
