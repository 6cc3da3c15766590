"""Does a model decline when it should, and only then? What does another lab's stain cost?"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide
import pandas as pd
from PIL import Image, ImageFilter
from scipy.special import expit

from common import Out, new_app, print_table, quick, reference
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.demo.cohort import generate_cohort, write_slide
from monai_apps.evaluation.site_check import check_sites
from monai_apps.pipeline.model import SlideModel
from monai_apps.stats.auc import auc
from monai_apps.stats.calibration import fit_calibration
from monai_apps.tiling.grid import boxes_of, cover_of_boxes
from monai_apps.tiling.stain import STANDARD_STAINS

app = new_app()
Change = Callable[[Image.Image], Image.Image]


def restained(haematoxylin: float, eosin: float) -> Change:
    matrix = np.linalg.inv(STANDARD_STAINS) @ np.diag([haematoxylin, eosin, 1]) @ STANDARD_STAINS
    # Relative to the glass, which no stain changes.
    return lambda image: Image.fromarray(
        (243 * np.exp(np.log((np.asarray(image, np.float32) + 1) / 244) @ matrix)).clip(0, 255).astype(np.uint8)
    )


def other_scanner(image: Image.Image) -> Image.Image:
    """A turn of the hue and another gamma: unlike the other shifts, no linear map of density undoes this."""
    hue, saturation, value = image.convert("HSV").split()
    channels = (hue.point(lambda h: (h - 18) % 256), saturation, value.point(lambda v: 255 * (v / 255) ** 1.4))
    return Image.merge("HSV", channels).convert("RGB")


SHIFTS: dict[str, Change] = {
    "none": lambda image: image,
    "pale H, strong E": restained(0.55, 1.5),
    "strong H, pale E": restained(1.5, 0.5),
    "faded": restained(0.5, 0.5),
    "other scanner": other_scanner,
}
FAULTS: dict[str, Change] = {
    "as scanned": lambda image: image,
    "blurred by 2 µm": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "grey": lambda image: image.convert("L").convert("RGB"),
}


def changed(entry: SlideEntry, change: Change, path: Path) -> SlideEntry:
    if not path.is_file():
        slide = openslide.OpenSlide(entry.slide)
        write_slide(
            path, change(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB")), entry.survey().slide.mpp
        )
    return replace(entry, slide=path)


@app.command()
def stain(
    cohort: Path, out: Out, seeds: int = 6, only: str = "neither,augmentation,normalisation,both", split: str = "test"
) -> None:
    """TumorNet on real tissue, with each remedy, on held-out slides whose stain has been shifted."""
    tested, rows = [entry for entry in read_manifest(cohort) if entry.split == split], []
    remedies = {"neither": (0, False), "augmentation": (0.5, False), "normalisation": (0, True), "both": (0.5, True)}
    for seed in range(seeds):
        for remedy in only.split(","):
            strength, normalize = remedies[remedy]
            settings = {"stain_augmentation": strength, "stain_normalization": normalize, "seed": seed}
            model = load_model(
                quick("tumornet", cohort, out / f"{remedy}-{seed}", tile_um=74.25, tile_px=64, **settings)
            )
            for number, (shift, change) in enumerate(SHIFTS.items()):
                tables = []
                for entry in tested:
                    tiles = model.predict(changed(entry, change, out / f"{entry.slide_id}-{number}.svs")).tiles
                    tables.append(tiles.assign(label=cover_of_boxes(entry.survey().tumor, boxes_of(tiles)) >= 0.5))
                tiles = pd.concat(tables)
                right = ((tiles.probability >= model.trained.threshold) == tiles.label).groupby(tiles.label).mean()
                area = auc(tiles.label.to_numpy(int), tiles.probability.to_numpy())
                rows.append({"remedy": remedy, "shift": shift, "auc": area, "balanced accuracy": right.mean()})
        for figure in ("auc", "balanced accuracy"):
            print(f"{figure}, mean of {seed + 1} seeds")
            print_table(
                pd.DataFrame(rows).pivot_table(figure, "shift", "remedy", sort=False, margins=True).reset_index()
            )


def outcome(entry: SlideEntry, model: SlideModel) -> str:
    answer = model.predict(entry).answer
    return "call" if answer.is_ok else answer.reason.partition(":")[0]


@app.command()
def no_call(cohort: Path, synthetic_model: Path, out: Out) -> None:
    """On real tissue, each patient is held out once. Its labels are made up: only declining is measured."""
    entries, rows, synthetic = read_manifest(cohort), [], load_model(synthetic_model)
    out.mkdir(parents=True, exist_ok=True)
    for turn in range(len(entries) // 2):
        splits = np.roll(["test"] * 2 + ["val"] * 2 + ["train"] * (len(entries) - 4), 2 * turn)
        labels = ["wildtype", "mutant"] * (len(entries) // 2)
        table = pd.DataFrame(
            [{"slide": entry.slide, "patient": entry.patient, "annotation": entry.annotation} for entry in entries]
        )
        table.assign(split=splits, braf=labels).to_csv(out / f"{turn}.csv", index=False)
        model = load_model(
            quick("braf", out / f"{turn}.csv", out / f"braf-{turn}", tile_um=74.25, tile_px=64, max_steps=2)
        )
        for entry in entries[2 * turn : 2 * turn + 2]:
            for number, (fault, change) in enumerate(FAULTS.items()):
                faulty = changed(entry, change, out / f"{entry.slide_id}-{number}.svs")
                rows.append({"model": "real", "slides": f"real, {fault}", "outcome": outcome(faulty, model)})
            rows.append({"model": "synthetic", "slides": "real, as scanned", "outcome": outcome(entry, synthetic)})
    for entry in read_manifest(generate_cohort(out / "cohort", {"test": 30}, (1800, 1300), seed=7)):
        rows.append(
            {
                "model": "synthetic",
                "slides": "synthetic",
                "outcome": outcome(replace(entry, annotation=None), synthetic),
            }
        )
    fluorescence = SlideEntry(slide=reference("slides/test3-TRITC-2-560.ndpi"), slide_id="fluorescence")
    rows.append({"model": "synthetic", "slides": "fluorescence", "outcome": outcome(fluorescence, synthetic)})
    print_table(pd.DataFrame(rows).value_counts(sort=False).reset_index())


@app.command()
def conformal(cohorts: int = 200) -> None:
    """Simulated scores that are miscalibrated, with 30% of patients positive, and 1,000 new patients of each class."""
    random, rows = np.random.default_rng(0), []
    for separation, positives in ((0, 30), (0.8, 9), (0.8, 30), (0.8, 100), (1.8, 30), (4, 30)):

        def draw(labels: np.ndarray, separation: float = separation) -> np.ndarray:
            return expit(0.3 * (random.normal(size=len(labels)) + separation * labels) - 0.6)

        results, labels = [], np.repeat([0, 1], [positives * 7 // 3, positives])
        for _ in range(cohorts):
            slides = pd.DataFrame({"patient": range(len(labels)), "label": labels, "score": draw(labels)})
            rule = fit_calibration(slides, 0.1, "calibration")
            negative, positive = (
                np.array([rule.probability(s) for s in draw(np.full(1000, label))]) for label in (0, 1)
            )
            close = [((rule.low <= own) & (own <= rule.high)).mean() for own in (negative, positive)]
            results.append(
                [(negative > rule.high).mean(), (positive < rule.low).mean(), np.average(close, weights=[7, 3])]
            )
        names = ("negatives wrong", "positives wrong", "indeterminate")
        rows.append(
            {"separation": separation, "positives": positives} | dict(zip(names, np.mean(results, 0), strict=True))
        )
    print_table(rows)


@app.command()
def prevalence(cohorts: int = 500, patients: int = 36) -> None:
    """Simulated scores with an AUC of 0.72, called at the fitted threshold and at a probability of 0.5."""
    random, rows = np.random.default_rng(0), []
    for share in (0.15, 0.22, 0.5, 0.7, 0.85):
        labels, rates = (np.arange(patients) < round(share * patients)).astype(int), []
        for _ in range(cohorts):
            slides = pd.DataFrame(
                {"patient": range(patients), "label": labels, "score": expit(random.normal(0.824 * labels))}
            )
            rule = fit_calibration(slides, 0.1, "validation")
            new = [
                np.array([rule.probability(s) for s in expit(random.normal(0.824 * label, size=100))])
                for label in (0, 1)
            ]
            rates.append([[(new[1] >= cut).mean(), (new[0] < cut).mean()] for cut in (rule.threshold, 0.5)])
        names = ("sensitivity", "specificity", "sensitivity at 0.5", "specificity at 0.5")
        rows.append({"positive": share} | dict(zip(names, np.mean(rates, 0).ravel(), strict=True)))
    print_table(rows)


@app.command()
def sites(cohorts: int = 200) -> None:
    """Simulated cohorts in which a patient's label is their site's with some probability, and else drawn by lot."""
    random, rows = np.random.default_rng(0), []
    for patients, count, tie in ((16, 2, 1), (60, 2, 1), (60, 2, 0.5), (60, 2, 0), (200, 25, 0.5), (200, 25, 0)):
        flagged = []
        for _ in range(cohorts):
            site = np.arange(patients) % count
            labels = np.where(random.random(patients) < tie, site % 2, random.integers(2, size=patients))
            flagged.append(check_sites(labels, site.astype(str).tolist())["flagged"])
        rows.append({"patients": patients, "sites": count, "tied to the site": tie, "flagged": np.mean(flagged)})
    print_table(rows)


if __name__ == "__main__":
    app()
