"""Write the fixtures that hold a released format to its version: python tests/stored/make.py

Run it once, at the commit of a release. It refuses to rewrite a format's fixtures.
"""

import json
import re
import shlex
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import timm

from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import FORMAT_VERSION
from monai_apps.cli.main import app
from monai_apps.demo.cohort import generate_cohort
from monai_apps.viewer.results import ViewedResults
from monai_apps.viewer.server import Viewer

NARROW_RESNET: dict[str, Any] = {"channels": [8] * 4, "stem_width": 8, "stem_type": "deep"}
SMALL_TILES = "--manifest cohort/cohort.csv --set tile_um=64 --set tile_px=32 --set epochs=8"
SMALL_NETWORK = "--overlay quick --set backbone=resnet10t --set pretrained=false --set learning_rate=0.01 " + " ".join(
    f"--set 'network_def#{key}={value}'" for key, value in NARROW_RESNET.items()
)
IN_TUMOR = "--set tumornet=tumornet --set error_rate=0.25 --set tumor_cover=0.5"
STUDY = "crossval bags/cohort.csv --target nras --classes wildtype,mutant --folds 2 --set folds=2 --out study"

TRAININGS = [
    f"train tumornet {SMALL_TILES} {SMALL_NETWORK} --out tumornet",
    f"train bap1 {SMALL_TILES} {SMALL_NETWORK} {IN_TUMOR} --set folds=2 --set 'head_def#channels=[4,8]' "
    "--set stain_normalization=true --out paper",
    f"train braf {SMALL_TILES} {IN_TUMOR} --overlay foundation --set backbone=encoder --out attention",
    f"train braf {SMALL_TILES} {SMALL_NETWORK} {IN_TUMOR} --set folds=2 --set target=driver "
    "--set classes=GNAQ,GNA11,none --out three_classes",
    "fuse --model attention --manifest cohort/cohort.csv --columns age,site --nuclear-features area_um2 "
    "--segmenter paper --out fused",
    STUDY,
    "calibrate --model study/model --manifest other-bags/cohort.csv --out recalibrated",
    "calibrate --model study/model --manifest other-bags/cohort.csv --sensitivity 0.9 --out screen",
]
MANIFESTS = {
    **dict.fromkeys(["tumornet", "paper", "attention", "three_classes", "fused"], "slides/manifest.csv"),
    **dict.fromkeys(["imported", "recalibrated", "screen"], "new-bags/cohort.csv"),
}
"""For each stored bundle, the slides whose answers are stored with it."""
PREDICTIONS = [
    f"predict {manifest} --model bundles/{name} --out answers/{name}" for name, manifest in MANIFESTS.items()
]
FOLDERS = [
    "predict slides/batch.csv --model bundles/tumornet --model bundles/paper --model bundles/three_classes "
    "--out results",
    "features slides/manifest.csv --backbone encoder --tile-um 64 --tile-px 32 --out features",
]
KEPT = ["bundles", "answers", "slides", "encoder", "bags", "new-bags", "results", "features", "study"]


def run(commands: list[str]) -> None:
    for command in commands:
        # One slide of the stored results is damaged on purpose, which gives the status 1.
        assert app(shlex.split(command), standalone_mode=False) in (None, 0, 1), command


def write_cohort() -> None:
    """Draw the training slides, and set three test slides aside to predict."""
    manifest = generate_cohort(Path("cohort"), {"train": 12, "val": 8, "test": 4}, (512, 384))
    table = pd.read_csv(manifest)
    table["age"] = 40 + 20 * (table.braf == "wildtype") + table.index
    table["driver"] = np.where(table.braf == "mutant", "GNAQ", np.where(table.bap1 == "lost", "GNA11", "none"))
    table.to_csv(manifest, index=False)

    Path("slides").mkdir()
    tested = table.tail(2).assign(slide_id=["a", "b"])
    names = [f"{row.slide_id}{Path(row.slide).suffix}" for row in tested.itertuples()]
    for source, name in zip(tested.slide, names, strict=True):
        shutil.copy(manifest.parent / source, Path("slides", name))
    tested = tested.assign(slide=names)[["slide", "patient", "age", "site"]]
    tested.to_csv("slides/manifest.csv", index=False)

    Path("slides/damaged.svs").write_bytes(b"not a slide")
    damaged = pd.DataFrame([{"slide": "damaged.svs", "patient": "D"}])
    pd.concat([tested, damaged]).to_csv("slides/batch.csv", index=False)


def write_bags(folder: Path, patients: int, seed: int) -> None:
    """Write TRIDENT's files of features, in which the first feature is higher in mutant patients."""
    folder.mkdir()
    random = np.random.default_rng(seed)
    rows = []
    for number in range(patients):
        patient, is_mutant = f"{folder.name}-{number:02}", number % 2
        features = random.normal(size=(12, 8)).astype(np.float32)
        features[:, 0] += 1.2 * is_mutant
        with h5py.File(folder / f"{patient}.h5", "w") as file:
            file.create_dataset("features", data=features).attrs["encoder"] = "planted"
        label = ("wildtype", "mutant")[is_mutant]
        rows.append({"features": f"{patient}.h5", "patient": patient, "nras": label, "age": 40 + number})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)


def cut_tumor(results: Path, slide_id: str) -> None:
    """Cut the top off a slide's tumour in the viewer, and score the slide again."""
    viewer = Viewer(ViewedResults(results, []), [], None)
    browser = viewer.app.test_client()
    page = browser.get(f"/{slide_id}/report.html").text
    version = json.loads(re.findall(r'id="data">(.*?)</script>', page)[0])["live"]["version"]
    stroke = {"cut": True, "points": [(0, 0), (4000, 0), (4000, 200), (0, 200)]}
    headers = {"Origin": "http://localhost", "X-Melapath-Token": viewer.token}
    browser.post(f"/{slide_id}/tumor", json={"version": version, "strokes": [stroke]}, headers=headers)
    viewer.jobs[slide_id].result()


def main() -> None:
    fixtures = Path(__file__).absolute().with_name(f"format{FORMAT_VERSION}")
    if fixtures.exists():
        raise SystemExit(f"{fixtures} holds a released format, and is never written again")
    with tempfile.TemporaryDirectory() as work, chdir(work):
        write_cohort()
        write_bags(Path("bags"), patients=44, seed=0)
        write_bags(Path("other-bags"), patients=30, seed=1)
        write_bags(Path("new-bags"), patients=6, seed=2)
        encoder = timm.create_model("resnet10t", **NARROW_RESNET)
        timm.models.save_for_hf(encoder, "encoder", model_args=NARROW_RESNET, safe_serialization=True)

        run(TRAININGS)
        for name in MANIFESTS:
            copy_shareable(Path("study/model" if name == "imported" else name), Path("bundles", name))
        run([*PREDICTIONS, *FOLDERS])
        cut_tumor(Path("results"), "a")

        for file in Path("answers").rglob("*"):
            if file.is_file() and file.suffix != ".csv":
                file.unlink()
        for name in KEPT:
            shutil.copytree(name, fixtures / name, ignore=shutil.ignore_patterns(".melapath.lock"))


if __name__ == "__main__":
    main()
