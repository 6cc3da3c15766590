"""What one more slide costs in a folder that already holds 100, and in one that holds 10,000."""

import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pydicom
from PIL import Image

from common import Out, new_app, print_table, reference
from monai_apps.base.progress import silenced
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.inputs import gather_entries
from monai_apps.demo.cohort import write_slide
from monai_apps.output.files import write_text
from monai_apps.pipeline.batch import Batch
from monai_apps.pipeline.model import SlideModel
from monai_apps.pipeline.watch import Watcher
from monai_apps.results.history import History
from monai_apps.results.prediction import Prediction
from monai_apps.results.slide_files import REPORT
from monai_apps.runner.job import Outcome, Work
from props import tissue_patch, untrained_bundle

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
app = new_app()
TURNS = 9
OLD_SERIES_UID = "2.25.1000000"

WriteSlide = Callable[[Path, int], None]
"""Writes the slide of a number into a folder."""


@dataclass
class Kind:
    """One kind of input. The slides that fill the folder are never read, so they may be small."""

    model: SlideModel
    write_old: WriteSlide
    write_new: WriteSlide


class Filler(Batch):
    """Records the first slide's answer for every slide, so that a large folder is made in minutes."""

    first: Prediction

    def prepare(self, work: Work) -> None:
        pass

    def compute(self, work: Work, model: str) -> Outcome:
        return self.outcome_of(work, self.first)

    def write_views(self, work: Work, history: History) -> None:
        write_text(work.slide_folder / REPORT, "")


def pixels(out: Path, side: int) -> tuple[SlideModel, Image.Image]:
    bundle = out / "tumornet"
    if not bundle.exists():
        untrained_bundle("tumornet", bundle, backbone="resnet18", tile_um=64, tile_px=32)
    skin = tissue_patch(reference("slides/CMU-1-Small-Region.svs"), 0.5)
    return load_model(bundle), skin.crop((0, 0, side, side))


def svs_files(out: Path, side: int) -> Kind:
    model, skin = pixels(out, side)
    write_slide(out / "new.svs", skin, 0.5)
    whole = (out / "new.svs").read_bytes()

    def write_old(folder: Path, number: int) -> None:
        (folder / f"{number}.svs").write_bytes(whole[:4096] + str(number).encode())

    def write_new(folder: Path, number: int) -> None:
        (folder / f"{number}.svs").write_bytes(whole + str(number).encode())

    return Kind(model, write_old, write_new)


def dicom_files(out: Path, side: int) -> Kind:
    from dicom_builder import write_dicom_slide

    model, skin = pixels(out, side)
    shutil.rmtree(out / "series", ignore_errors=True)
    (file,) = write_dicom_slide(out / "series", np.asarray(skin), 0.5, shrinks=(1,)).iterdir()
    dataset = pydicom.dcmread(file)
    dataset.SeriesInstanceUID = OLD_SERIES_UID
    dataset.save_as(file)
    whole = file.read_bytes()

    def write(folder: Path, number: int, length: int | None) -> None:
        series_uid = f"2.25.{2_000_000 + number}"
        (folder / f"{number}.dcm").write_bytes(whole[:length].replace(OLD_SERIES_UID.encode(), series_uid.encode()))

    return Kind(model, partial(write, length=4096), partial(write, length=None))


def feature_files(out: Path, side: int) -> Kind:
    def write(folder: Path, number: int) -> None:
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["features"] = np.random.default_rng(number).standard_normal((12, 8), np.float32)
            file["features"].attrs["encoder"] = "planted"

    return Kind(load_model(TESTS / "stored/format2/bundles/imported"), write, write)


KINDS = {"svs": svs_files, "dicom": dicom_files, "features": feature_files}


def fill(kind: Kind, inbox: Path, results: Path, count: int) -> None:
    inbox.mkdir(parents=True)
    kind.write_new(inbox, 0)
    filler = Filler([kind.model])
    (entry,) = gather_entries([inbox])
    filler.first = kind.model.predict(entry)
    for number in range(1, count):
        kind.write_old(inbox, number)
    filler.predict(gather_entries([inbox]), results)


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Service:
    """A watcher on a filled folder. It does not wait for files to be still, nor pause between its looks."""

    def __init__(self, kind: Kind, folder: Path, count: int) -> None:
        self.kind = kind
        self.inbox = folder / "in"
        self.count = count
        shutil.rmtree(folder, ignore_errors=True)
        fill(kind, self.inbox, folder / "out", count)
        start = time.perf_counter()
        self.watcher = Watcher(Batch([kind.model]), lambda: [self.inbox], folder / "out", 0)
        while self.watcher.step():
            pass
        self.restart_seconds = time.perf_counter() - start

    def add_slide(self) -> float:
        self.kind.write_new(self.inbox, self.count)
        seconds = seconds_for(self.watcher.step)
        assert self.watcher.runner.folder.history(str(self.count)).has_results
        self.count += 1
        return seconds


@app.command()
def main(out: Out, only: str = "svs,dicom,features", side: int = 2048, large: int = 10_000) -> None:
    """Seconds from a slide's arrival to its row, report and index. `side` is a new slide's width in pixels."""
    rows = []
    for name in only.split(","):
        kind = KINDS[name](out, side)
        with silenced():
            services = [Service(kind, out / f"{name}-{count}", count) for count in (100, large)]
            few, many = np.median([[service.add_slide() for service in services] for _ in range(TURNS)], axis=0)
        restarts = {f"restart at {service.count - TURNS}": service.restart_seconds for service in services}
        rows.append({"slides": name, "at 100": few, f"at {large}": many, "ratio": many / few} | restarts)
    print_table(rows)


if __name__ == "__main__":
    app()
