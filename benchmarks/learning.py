"""Does training find what is there, and nothing where nothing is? See docs/measurements.md."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from common import Out, new_app, quick
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.overlays import config_files
from monai_apps.cohort.inputs import gather_entries
from monai_apps.demo.cohort import generate_cohort
from monai_apps.evaluation.metrics import read_metrics
from monai_apps.pipeline.batch import predict
from monai_apps.tasks.judge import describe_figure, describe_gaps

app = new_app()


def show(folder: Path, level: str, variant: str = "") -> None:
    metrics = read_metrics(folder / "eval/metrics.csv")
    wanted = (metrics.split == "test") & (metrics.site == "") & (metrics.level == level) & (metrics.variant == variant)
    row = next(metrics[wanted].itertuples())
    print(f"{folder.name} {variant}: test AUC {describe_figure(row, 'auc')}, {row.n} {level}s; {describe_gaps(row)}")


@app.command()
def real_tissue(cohort: Path, rescanned: Path, out: Out) -> None:
    """TumorNet on a manifest of real tissue, and its tile scores on the same slides at another resolution."""
    folder = quick("tumornet", cohort, out / "tumornet", tile_um=74.25, tile_px=150)
    show(folder, "tile")
    scores = []
    for name, manifest in (("first", cohort), ("second", rescanned)):
        entries = [entry for entry in gather_entries([manifest], labelled=True) if entry.split == "test"]
        predict(entries, [load_model(folder)], out / name)
        tables = {entry.slide_id: pd.read_csv(out / name / entry.slide_id / "tumornet_tiles.csv") for entry in entries}
        scores.append(pd.concat(tables).droplevel(1).set_index(["col", "row"], append=True).probability)
    both = pd.concat(scores, axis=1).dropna()
    print(f"Pearson correlation between the resolutions: {both.corr().iloc[0, 1]:.4f}, {len(both)} tiles")


@app.command()
def no_signal(tumornet: Path, out: Out) -> None:
    """Patients differ as in the demo, but not by their labels."""
    manifest = generate_cohort(out / "cohort", {"train": 16, "val": 8, "test": 40}, (2048, 1536), signal=False, seed=1)
    table = pd.read_csv(manifest)
    table.loc[table.split == "test", "annotation"] = None
    table.to_csv(manifest, index=False)
    show(quick("braf", manifest, out / "braf", tumornet=str(tumornet), tile_px=64), "patient")
    show(quick("bap1", manifest, out / "bap1", tumornet=str(tumornet), tile_px=64, folds=3), "patient")


@app.command()
def noisy_tiles(out: Out) -> None:
    """A quarter of the tumour's tiles look like the other class."""
    manifest = generate_cohort(out / "cohort", misleading_share=0.25, seed=2)
    folder = quick("bap1", manifest, out / "bap1", tile_px=64, folds=3)
    show(folder, "tile", "independent")
    show(folder, "tile")


@app.command()
def recipes(out: Out, steps: int = 3) -> None:
    """Each unmodified train.yaml for a few steps, on a cohort that fills the papers' batches."""
    manifest = generate_cohort(out / "cohort", {"train": 10, "val": 2, "test": 2}, (1800, 1300))
    for model in ("tumornet", "braf", "bap1"):
        command = [sys.executable, "-m", "monai.bundle", "run", "training", "--config_file", *config_files(model, [])]
        command += ["--manifest", str(manifest), "--output_dir", str(out / model), "--max_steps", str(steps)]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        print(f"{model}: exit {status}, {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    app()
