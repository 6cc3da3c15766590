"""Store the folders that release 0.1.0 wrote: python tests/stored/make_release_folders.py

The release's code is taken from the git history, and runs each of its commands in a temporary folder. That folder,
with the commands' inputs, becomes the archive beside this file.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "c4bb78b"
STORED = Path(__file__).absolute().parent
ARCHIVE = STORED / "folders-0.1.0.tar.xz"

NARROW_RESNET = {"network_def#channels": [8] * 4, "network_def#stem_width": 8, "network_def#stem_type": "deep"}
SETTINGS = {"tile_um": 64, "tile_px": 32, "backbone": "resnet10t", "pretrained": False, **NARROW_RESNET}
TRAINING = SETTINGS | {"folds": 2, "epochs": 1, "region_epochs": 2, "head_def#channels": [4, 8]}
COMMANDS = {
    "predict": ["two.csv", "--model", "model/models/tumornet", "--model", "model"],
    "tiles": ["two.csv", "--save"],
    "evaluate": ["predict/predictions.csv", "--manifest", "two.csv"],
    "explain": ["a.tif", "--model", "model", "--tiles", "1", "--steps", "2", "--samples", "1"],
    "nuclei": ["two.csv"],
    "overlap": ["two.csv", "--model", "model"],
    "package": ["--model", "model", "--no-image"],
    "manifest": ["cohort/slides", "--labels", "labels.csv", "--key", "name"],
    "experiment": ["sweep.yaml", "--manifest", "cohort/cohort.csv", "--overlay", "quick"],
    "compare": ["experiment/first", "experiment/second"],
}
"""Each writes the folder of its own name."""

IN_THE_RELEASE = """
import json, sys
from pathlib import Path
import pandas as pd
from mlflow import MlflowClient
from monai_apps.cli.main import app
from monai_apps.demo.cohort import generate_cohort
from monai_apps.deploy.requirements import UNPINNED
from monai_apps.explain import pathomics
from monai_apps.reports import nuclei, picture
from monai_apps.training.launch import train

# Small pictures keep the archive small.
picture.LONG_SIDE_PX = 160
pathomics.write_overlays = lambda path, slide, tiles, factor: nuclei.write_overlays(path, slide, tiles[:1], factor)

commands, training = json.loads(sys.argv[1])
generate_cohort(Path("cohort"), {"train": 4, "val": 2, "test": 2}, (640, 448))
cohort = pd.read_csv("cohort/cohort.csv")
cohort.assign(name=[Path(slide).stem for slide in cohort.slide])[["name", "braf"]].to_csv("labels.csv", index=False)

UNPINNED.add("openvino-telemetry")  # The release reads today's dependencies.
for name, arguments in commands.items():
    assert not app([name, *arguments, "--out", name], standalone_mode=False), name
train("bap1", ["quick"], training | {"manifest": "cohort/cohort.csv", "output_dir": "train", "run_name": "release"})

# MLflow's own database is not stored, since a later MLflow may refuse it.
client = MlflowClient()
experiments = [experiment.experiment_id for experiment in client.search_experiments()]
(run,) = client.search_runs(experiments, "attributes.run_name = 'release'")
Path("run/artifacts").mkdir(parents=True)
client.download_artifacts(run.info.run_id, "results", "run/artifacts")
tags = {key: value for key, value in run.data.tags.items() if not key.startswith("mlflow.")}
Path("run/run.json").write_text(json.dumps({"params": run.data.params, "metrics": run.data.metrics, "tags": tags}))
"""


def write_inputs(folder: Path) -> None:
    shutil.copytree(STORED / "format1/bap1", folder / "model")
    slide = (STORED / "format1/slide.tif").read_bytes()
    (folder / "a.tif").write_bytes(slide)
    (folder / "b.tif").write_bytes(slide + b"\0")
    (folder / "two.csv").write_text("slide,patient,bap1,ihc_annotation\na.tif,A,lost,ihc.json\nb.tif,B,retained,\n")

    stained = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [[(0, 0), (1200, 0), (1200, 300), (0, 300), (0, 0)]]},
        "properties": {"objectType": "annotation", "classification": {"name": "BAP1"}},
    }
    (folder / "ihc.json").write_text(json.dumps({"type": "FeatureCollection", "features": [stained]}))

    members = {"first": {"settings": {"max_steps": 1}}, "second": {"settings": {"max_steps": 2}}}
    sweep = {"title": "Two short trainings", "model": "braf", "settings": SETTINGS, "members": members}
    (folder / "sweep.yaml").write_text(json.dumps(sweep))


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    if ARCHIVE.exists():
        raise SystemExit(f"{ARCHIVE} holds what a release wrote, and is never written again")
    with tempfile.TemporaryDirectory() as temporary:
        code = Path(temporary, "code")
        folder = Path(temporary, "written")
        code.mkdir()
        source = subprocess.run(["git", "archive", RELEASE], cwd=STORED.parents[1], capture_output=True, check=True)
        subprocess.run(["tar", "x"], input=source.stdout, cwd=code, check=True)
        write_inputs(folder)

        environment = os.environ | {
            "PYTHONPATH": str(code),
            "MLFLOW_TRACKING_URI": f"sqlite:///{temporary}/mlflow.db",
            "MELAPATH_CACHE": f"{temporary}/cache",
        }
        command = [sys.executable, "-c", IN_THE_RELEASE, json.dumps([COMMANDS, TRAINING])]
        subprocess.run(command, cwd=folder, env=environment, check=True)

        # One archive holds the bundles' many equal files once.
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            for path in sorted(folder.iterdir()):
                if path.name not in ("mlruns", "mlartifacts"):
                    archive.add(path, path.name, filter=without_owner)


if __name__ == "__main__":
    main()
