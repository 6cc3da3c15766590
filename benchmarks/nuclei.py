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
from monai_apps.bundle.config import shipped_folder
from monai_apps.bundle.loading import load_segmenter
from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import segmenter_folder
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.cohort.splits import shuffled
from monai_apps.nuclei.cellprofiler import MPP
from monai_apps.nuclei.figures import draw_outlines
from monai_apps.nuclei.labelled_pictures import LabelledPicture, read_labelled_pictures
from monai_apps.nuclei.matching import count_matches, detection_metrics
from monai_apps.nuclei.measurement import measure_tile
from monai_apps.nuclei.object_files import TilePlace
from monai_apps.nuclei.segmenter import PaperSegmenter, Segmenter, Window
from monai_apps.nuclei.shapes import Shapes
from monai_apps.slides.reader import open_slide
from monai_apps.slides.slide import Slide

app = new_app()
SCAN_MPP = 0.25
TIMED_BOX = np.array([200, 200, 798, 798])
"""One tile, with room for its margin, in a picture of MoNuSeg."""
TIMED_REPEATS = 5


def labels_file(picture: Path) -> Path:
    return picture.with_name(f"{picture.stem}_labels.png")


@app.command()
def manifest(out: Out) -> None:
    """Split MoNuSeg's 30 patients in an order that a hash gives: 6 to test on, 4 to validate on, 20 to learn from."""
    file_of_patient = {file.name[:12]: file for file in reference("nuclei/monuseg").glob("*.jpg")}
    splits = ["test"] * 6 + ["val"] * 4 + ["train"] * 20
    rows = []
    for patient, split in zip(shuffled(list(file_of_patient), 0), splits, strict=True):
        file = file_of_patient[patient]
        # At 0.25, the median nucleus of hospital HE's three pictures would be 3 µm wide, half a red cell.
        mpp = 0.5 if "TCGA-HE" in file.name else SCAN_MPP
        rows.append({"slide": file, "nuclei": labels_file(file), "split": split, "mpp": mpp})
    out.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(out / "monuseg.csv", index=False)


@app.command()
def ship(trained: Path) -> None:
    """Put a trained bundle in the shipped one's place. Its licence and its credit stay."""
    for folder in ("configs", "models"):
        shutil.rmtree(shipped_folder("models") / "nuclei" / folder, ignore_errors=True)
    copy_shareable(trained, shipped_folder("models") / "nuclei")


def consep_entries() -> list[SlideEntry]:
    return [
        SlideEntry(slide=file, slide_id="", patient=file.stem[:-4], mpp=SCAN_MPP, nuclei=labels_file(file))
        for file in sorted(reference("nuclei/consep").glob("*.jpg"))
    ]


def score_segmenter(segmenter: Segmenter, pictures: list[LabelledPicture]) -> dict[str, float]:
    counts = []
    for picture in pictures:
        objects = segmenter.finder(Window.from_pixels(picture.pixels, whole_only=False))()
        counts.append({"patient": picture.entry.patient} | count_matches(picture.labels, objects.labels["nuclei"]))
    return detection_metrics(pd.DataFrame(counts))


def cpu_seconds_per_tile(segmenter: Segmenter, slides: list[Slide]) -> float:
    windows = [Window.read(slide, TIMED_BOX, segmenter.margin) for slide in slides] * TIMED_REPEATS
    start = time.process_time()
    for window in windows:
        place = TilePlace(
            cell=(0, 0),
            region="",
            window_corner=window.corner,
            window_box=window.box,
            level0_per_pixel=MPP / SCAN_MPP,
            qupath_origin=(0, 0),
        )
        measure_tile(place, segmenter.finder(window))
    return (time.process_time() - start) / len(windows)


@app.command()
def test(out: Out, segmenter: str = "", split: str = "test") -> None:
    """Print object F1 on MoNuSeg's held-out patients and on CoNSeP, and the CPU time of a tile with its margin."""
    manifest(out)
    torch.set_num_threads(1)
    segmenters = {"network": load_segmenter(segmenter_folder(segmenter), "cpu"), "paper": PaperSegmenter()}
    monuseg = [entry for entry in read_manifest(out / "monuseg.csv") if entry.split == split]
    cohorts = {f"MoNuSeg {split}": monuseg}
    if split == "test":
        cohorts["CoNSeP"] = consep_entries()
    rows = []
    for cohort, entries in cohorts.items():
        pictures = [picture for entry in entries for picture in read_labelled_pictures(entry)]
        for name, candidate in segmenters.items():
            rows.append({"data": cohort, "segmenter": name} | score_segmenter(candidate, pictures))
    print_table(rows)
    slides = [open_slide(entry.slide, SCAN_MPP) for entry in monuseg]
    for name, candidate in segmenters.items():
        print(f"{name}: {cpu_seconds_per_tile(candidate, slides):.3f} CPU seconds a tile, with its features")


@app.command()
def melanoma(out: Out, segmenter: str = "") -> None:
    """Draw the one real melanoma with the nuclei of the paper's recipe, and beside it with the network's."""
    slide = open_slide(reference("slides/puma_melanoma_094.png"), 0.23)
    whole_picture = np.array([0, 0, *slide.size], float)
    window = replace(Window.read(slide, whole_picture, margin=0), whole_only=False)
    panels = []
    for candidate in (PaperSegmenter(), load_segmenter(segmenter_folder(segmenter))):
        objects = candidate.finder(window)()
        labels = objects.labels["nuclei"]
        lymphocyte_like = objects.lymphocyte_like(Shapes(labels).features(MPP))
        lymphocytes = "not told" if lymphocyte_like is None else lymphocyte_like.sum()
        print(f"{candidate.name}: {labels.max()} nuclei; lymphocyte-like: {lymphocytes}")
        panels.append(draw_outlines(window, objects, "nuclei"))
    left, right = panels
    gap = np.full((len(left), 8, 3), 255, np.uint8)
    out.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack([left, gap, right])).save(out / "melanoma-nuclei.jpg", quality=92, subsampling=0)


if __name__ == "__main__":
    app()
