"""TumorNet on pigmented tumours, with and without melanin as an augmentation. It did not win, so it lives here."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from common import Out, new_app, print_table, quick
from monai_apps.bundle.config import read_recipe
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.stats.auc import auc
from monai_apps.tiling.grid import boxes_of, cover_of_boxes, values_at
from monai_apps.tiling.stain import PIGMENT
from monai_apps.transforms.augment import PerTile
from safeguards import Change, changed

app = new_app()


class RandMelanin(PerTile):
    """Brown pigment on half of the tiles, of any label, in clouds and granules up to a density of `strength`."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        count, side = len(tiles), tiles.shape[-1]

        def pattern(spots: int) -> torch.Tensor:
            return F.interpolate(tiles.new_tensor(self.R.rand(count, 1, spots, spots)), side, mode="bilinear")

        amount = self.uniform(tiles, -1, 1).clamp(min=0) * self.strength
        grain = self.uniform(tiles, 0, 1)
        density = amount * (0.5 + pattern(4)) * (1 - grain + 3 * grain * pattern(min(side, self.R.randint(8, 48))) ** 2)
        colour = tiles.new_tensor(PIGMENT * self.R.uniform(0.75, 1.25, (count, 3))).view(count, 3, 1, 1)
        stained = ((0.95 - tiles.amin(1, keepdim=True)) * 10).clamp(0, 1)  # Glass holds no pigment.
        return tiles * torch.exp(-density * stained * colour)


def pigmented(entry: SlideEntry, density: float, granular: bool) -> Change:
    """Melanin in the outlined tumour alone: evenly, or in clumps of 2 to 6 µm. Not `RandMelanin`'s drawing."""
    tumor = entry.survey().tumor
    assert tumor is not None, f"{entry.slide_id} has no outline"
    left, top, right, bottom = map(round, tumor.bounds)

    def change(image: Image.Image) -> Image.Image:
        random, amount = np.random.default_rng(0), Image.new("F", (right - left, bottom - top), 0.3 if granular else 1)
        for x, y, radius in random.uniform(
            (0, 0, 2), (*amount.size, 6), (granular * amount.width * amount.height // 90, 3)
        ):
            ImageDraw.Draw(amount).circle((x, y), radius, 1.9)
        pixels = np.array(image)
        colour = (0.42, 0.58, 0.7) if granular else (0.35, 0.65, 0.67)
        pixels[top:bottom, left:right] = pixels[top:bottom, left:right] * np.exp(
            -density * np.asarray(amount)[..., None] * colour
        )
        return Image.fromarray(pixels)

    return change


PIGMENTS = {
    "none": (0, False),
    "even 1": (1, False),
    "even 3": (3, False),
    "clumps 1": (1, True),
    "clumps 3": (3, True),
}


@app.command()
def main(cohort: Path, out: Out, seeds: int = 6, strengths: str = "0,2", split: str = "test") -> None:
    """TumorNet on real tissue whose tumour has been darkened: what it chooses, and whether a call may rest on that."""
    entries, rows = [entry for entry in read_manifest(cohort) if entry.split == split], []
    for seed, strength in itertools.product(range(seeds), map(float, strengths.split(","))):
        steps = read_recipe("tumornet", "quick.yaml")["augmentation#transforms"]
        steps.insert(-1, {"_target_": "melanin.RandMelanin", "strength": strength})
        settings = {"tile_um": 74.25, "tile_px": 64, "augmentation#transforms": steps, "seed": seed}
        model = load_model(quick("tumornet", cohort, out / f"{strength}-{seed}", **settings))
        for entry, (name, pigment) in itertools.product(entries, PIGMENTS.items()):
            dark = changed(entry, pigmented(entry, *pigment), out / f"{entry.slide_id}-{name}.svs")
            survey = replace(dark, annotation=None).survey()
            tumor, tiles = model.find(survey), model.predict(dark, survey).tiles
            truth = cover_of_boxes(entry.survey().tumor, boxes_of(tiles)) >= 0.5
            chosen = values_at(tumor.mask, tiles[["col", "row"]].to_numpy())
            verdict = "no call" if tumor.objection else "remark" if tumor.remark else "silent"
            found = {"tumour found": chosen[truth].mean(), "other taken": chosen[~truth].mean()}
            found["auc"] = auc(truth.astype(int), tiles.probability.to_numpy())
            verdicts = {one: verdict == one for one in ("no call", "remark")}
            missed = {f"{one} miss": verdict == one and found["tumour found"] < 0.5 for one in ("remark", "silent")}
            rows.append({"augmentation": strength, "pigment": name} | found | verdicts | missed)
    print_table(pd.DataFrame(rows).groupby(["augmentation", "pigment"], sort=False).mean().reset_index())


if __name__ == "__main__":
    app()
