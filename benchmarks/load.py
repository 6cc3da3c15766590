"""Memory, file handles and time as the work grows. Run each command in a process of its own."""

import time
from typing import Any

import h5py
import numpy as np
import pandas as pd
import psutil
from PIL import Image

from common import Out, new_app, peak_gb, print_table, reference
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.cohort.splits import with_splits
from monai_apps.demo.cohort import write_slide
from monai_apps.evaluation.review import Questions
from monai_apps.nuclei.command import NucleiCommand
from monai_apps.nuclei.segmenter import PaperSegmenter
from monai_apps.pipeline.batch import predict
from monai_apps.planning.study import Recipe, recipe_for
from monai_apps.study.crossval import Study
from monai_apps.study.plan import Plan
from props import tissue_patch, untrained_bundle, write_large_slide

app = new_app()
SMALL_NETWORK: dict[str, Any] = {"backbone": "resnet18", "tile_px": 32}


def skin(mpp: float = 0.5) -> Image.Image:
    return tissue_patch(reference("slides/CMU-1-Small-Region.svs"), mpp)


def state(start: float) -> dict[str, float]:
    return {"seconds": time.perf_counter() - start, "peak GB": peak_gb(), "open files": psutil.Process().num_fds()}


@app.command()
def huge_slide(out: Out) -> None:
    """Inception v3 on a slide of 103,680 px square that has one level, and tissue in its far corners."""
    layout = np.zeros((27, 27), bool)
    layout[0, 0] = layout[-1, -1] = True
    entry = SlideEntry(slide=write_large_slide(out / "huge.svs", skin(), layout, 0.5, (1,)), slide_id="huge")
    model, start = load_model(untrained_bundle("tumornet", out / "tumornet")), time.perf_counter()
    print_table([{"tiles": predict([entry], [model], out / "results").tiles.sum()} | state(start)])


@app.command()
def many_tiles(out: Out) -> None:
    """Slides full of tissue, up to 61,440 px square, with a network small enough that all else shows."""
    model, rows, patch = load_model(untrained_bundle("tumornet", out / "tumornet", **SMALL_NETWORK)), [], skin()
    for patches in (4, 8, 16):
        slide = write_large_slide(out / "large.svs", patch, np.ones((patches, patches), bool), 0.5)
        start = time.perf_counter()
        tiles = predict([SlideEntry(slide=slide, slide_id=str(patches))], [model], out / "results").tiles.sum()
        rows.append({"tiles": tiles} | state(start))
        slide.unlink()
    print_table(rows)


@app.command()
def many_slides(out: Out) -> None:
    """Prediction, with every file and report, for 10, 100 and 1,000 slides of 16 tiles."""
    model, rows = load_model(untrained_bundle("tumornet", out / "tumornet", tile_um=64, **SMALL_NETWORK)), []
    write_slide(out / "first.svs", skin().crop((0, 0, 512, 512)), 0.5)
    for count in (10, 100, 1000):
        entries = [SlideEntry(slide=out / f"{count}-{number}.svs", slide_id=str(number)) for number in range(count)]
        for entry in entries:
            entry.slide.hardlink_to(out / "first.svs")
        start = time.perf_counter()
        rows.append({"ok": (predict(entries, [model], out / str(count)).status == "ok").sum()} | state(start))
    print_table(rows)


@app.command()
def large_bags(out: Out, slides: int = 12) -> None:
    """A short cross-validation on bags of 50,000 tiles by 1,536 features, 154 MB each."""
    out.mkdir(parents=True, exist_ok=True)
    random, files = np.random.default_rng(0), [out.resolve() / f"{number}.h5" for number in range(slides)]
    for path in files:
        with h5py.File(path, "w") as file:
            features = file.create_dataset("features", (50_000, 1536), "f2", chunks=(1, 1536))
            block = random.standard_normal((1000, 1536), np.float32).astype(np.float16)
            for row in range(0, len(features), len(block)):
                features[row : row + len(block)] = block
    labels = np.resize(["wildtype", "mutant"], slides)
    pd.DataFrame({"features": files, "patient": range(slides), "braf": labels}).to_csv(out / "m.csv", index=False)
    recipe, start = recipe_for("braf", None, None, [], {"folds": 2, "epochs": 2}), time.perf_counter()
    Study(Plan(out / "m.csv", recipe, Recipe("tumornet"), 2, 1, 0), out / "study", Questions()).run()
    print_table([{"slides": slides, "GB on disk": sum(path.stat().st_size for path in files) / 1e9} | state(start)])
    for path in files:
        path.unlink()


@app.command()
def manifest(out: Out) -> None:
    """Reading, checking and splitting."""
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    for count in (1000, 10_000, 100_000):
        numbers = pd.Series(range(count))
        labels = np.where(numbers // 2 % 3, "wildtype", "mutant")
        table = pd.DataFrame({"slide": numbers.astype(str) + ".svs", "patient": numbers // 2, "braf": labels})
        table.to_csv(out / "cohort.csv", index=False)
        start = time.perf_counter()
        rows.append({"rows": len(with_splits(read_manifest(out / "cohort.csv"), 0))} | state(start))
    print_table(rows)


@app.command()
def nuclei(out: Out) -> None:
    """`melapath nuclei --segmenter paper` on ever larger slides."""
    rows, patch = [], skin()
    for shape in ((1, 1), (2, 2)):
        slide, start = write_large_slide(out / "large.svs", patch, np.ones(shape, bool), 0.5), time.perf_counter()
        NucleiCommand(out / "results", None, PaperSegmenter()).run([SlideEntry(slide=slide, slide_id="large")], [])
        rows.append(pd.read_csv(out / "results/slides.csv")[["tiles", "nuclei"]].iloc[-1].to_dict() | state(start))
    print_table(rows)


if __name__ == "__main__":
    app()
