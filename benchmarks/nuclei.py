"""The shipped segmenter: how it is made, and how it does. See docs/measurements.md."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from common import Out, new_app, print_table, reference
from monai_apps.bundle.config import shipped
from monai_apps.bundle.loading import load_segmenter
from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import segmenter_folder
from monai_apps.cohort.manifest import SlideEntry, read_manifest
from monai_apps.cohort.splits import shuffled
from monai_apps.nuclei.labelled import pictures_of
from monai_apps.nuclei.matching import match, pooled
from monai_apps.nuclei.objects import Paper, Window
from monai_apps.nuclei.pictures import outlined
from monai_apps.nuclei.segment import MPP
from monai_apps.nuclei.shapes import Shapes
from monai_apps.nuclei.slide import Tile, measure_tile
from monai_apps.slides.reader import open_slide

app = new_app()


@app.command()
def manifest(out: Out) -> None:
    """MoNuSeg's 30 patients, in an order that a hash gives: 6 to test on, 4 to validate on, and 20 to learn from."""
    files = {file.name[:12]: file for file in reference("nuclei/monuseg").glob("*.jpg")}
    rows = [
        {"slide": files[name], "nuclei": files[name].with_name(f"{files[name].stem}_labels.png"), "split": split}
        for name, split in zip(shuffled(list(files), 0), ["test"] * 6 + ["val"] * 4 + ["train"] * 20, strict=True)
    ]
    out.mkdir(parents=True, exist_ok=True)
    # At 0.25, the median nucleus of hospital HE's three pictures would be 3 µm wide, half a red cell.
    pd.DataFrame(rows).assign(mpp=[0.5 if "TCGA-HE" in row["slide"].name else 0.25 for row in rows]).to_csv(
        out / "monuseg.csv", index=False
    )


@app.command()
def ship(trained: Path) -> None:
    """Put a trained bundle in the shipped one's place. Its licence and its credit stay."""
    for folder in ("configs", "models"):
        shutil.rmtree(shipped("models") / "nuclei" / folder, ignore_errors=True)
    copy_shareable(trained, shipped("models") / "nuclei")


def consep() -> list[SlideEntry]:
    files = sorted(reference("nuclei/consep").glob("*.jpg"))
    return [
        SlideEntry(
            slide=one, slide_id="", patient=one.stem[:-4], mpp=0.25, nuclei=one.with_name(f"{one.stem}_labels.png")
        )
        for one in files
    ]


@app.command()
def test(out: Out, segmenter: str = "", split: str = "test") -> None:
    """Object F1 on MoNuSeg's held-out patients and on CoNSeP, and the CPU time of a tile with its margin."""
    manifest(out)
    torch.set_num_threads(1)
    segmenters = {"network": load_segmenter(segmenter_folder(segmenter), "cpu"), "paper": Paper()}
    cohorts = {f"MoNuSeg {split}": [entry for entry in read_manifest(out / "monuseg.csv") if entry.split == split]}
    cohorts |= {"CoNSeP": consep()} if split == "test" else {}
    rows = []
    for cohort, entries in cohorts.items():
        pictures = [picture for entry in entries for picture in pictures_of(entry)]
        for name, one in segmenters.items():
            found = (one.finder(Window.of(own.pixels, whole_only=False))().labels["nuclei"] for own in pictures)
            counts = [{"patient": own.entry.patient} | match(own.labels, next(found)) for own in pictures]
            rows.append({"data": cohort, "segmenter": name} | pooled(pd.DataFrame(counts)))
    print_table(rows)
    slides = [open_slide(entry.slide, 0.25) for entry in cohorts[f"MoNuSeg {split}"]]
    for name, one in segmenters.items():
        windows = [Window.around(slide, np.array([200, 200, 798, 798]), one.margin) for slide in slides] * 5
        start = time.process_time()
        for window in windows:
            measure_tile(Tile((0, 0), "", window.corner, window.box), one.finder(window), 2, (0, 0))
        print(f"{name}: {(time.process_time() - start) / len(windows):.3f} CPU seconds a tile, with its features")


@app.command()
def melanoma(out: Out, segmenter: str = "") -> None:
    """The one real melanoma, under the paper's recipe and under the network."""
    slide, panels = open_slide(reference("slides/puma_melanoma_094.png"), 0.23), []
    window = replace(Window.around(slide, np.array([0, 0, *slide.size], float), 0), whole_only=False)
    for one in (Paper(), load_segmenter(segmenter_folder(segmenter))):
        objects = one.finder(window)()
        like = objects.lymphocyte_like(Shapes(objects.labels["nuclei"]).features(MPP))
        print(
            f"{one.name}: {objects.labels['nuclei'].max()} nuclei; lymphocyte-like: {like is not None and like.sum()}"
        )
        panels += [outlined(window, objects, "nuclei"), np.full((len(window.pixels), 8, 3), 255, np.uint8)]
    out.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack(panels[:-1])).save(out / "melanoma-nuclei.jpg", quality=92, subsampling=0)


if __name__ == "__main__":
    app()
