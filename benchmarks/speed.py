"""melapath against stock MONAI and against its ceilings, in one run. It uses a GPU if there is one."""

import copy
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import openslide
import pandas as pd
import shapely
import tifffile
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.data import DataLoader, PatchWSIDataset
from monai.transforms import Compose, Resized, ScaleIntensityRanged
from PIL import Image
from transformers import AutoModel

from common import Out, new_app, peak_gb, print_table, reference
from monai_apps.base.parallel import cores, map_ahead
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.overlays import config_files
from monai_apps.cohort.entry import SlideEntry
from monai_apps.demo.cohort import write_outline
from monai_apps.networks.foundation import load_encoder
from monai_apps.nuclei.cellprofiler import KINDS, MPP, Segmentation
from monai_apps.nuclei.measurement import TILING, measure_slide
from monai_apps.nuclei.segmenter import PaperSegmenter
from monai_apps.nuclei.shapes import Shapes
from monai_apps.pipeline.batch import predict
from monai_apps.pipeline.model import SlideModel
from monai_apps.runtime import engines as paths
from monai_apps.runtime.devices import default_device
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.runtime.feeding import on_threads
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import select_tiles
from monai_apps.transforms import ToUnitRange
from props import PATCH, tissue_patch, untrained_bundle, write_large_slide

app = new_app()
DEVICE = default_device()
GPU = DEVICE.type == "cuda"
GPU_COHORT, ROUNDS = 6, 3
DINO = "facebook/dinov2-small"
MELAPATH = Path(sys.executable).with_name("melapath")


def rate(work: Callable[[], int]) -> float:
    """`work` returns how many tiles it did."""
    start = time.perf_counter()
    count = work()
    if GPU:
        torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def seconds_to_run(command: list[str | Path]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def build_entry(out: Path, mpp: float, patches: int) -> SlideEntry:
    """Tissue, with glass down its right side, and an outline around all of it."""
    layout = np.ones((patches, patches), bool)
    layout[:, -max(1, patches // 5) :] = False
    patch = tissue_patch(reference("slides/CMU-1-Small-Region.svs"), mpp)
    slide = write_large_slide(out / f"{round(1e4 * mpp)}.svs", patch, layout, mpp)
    write_outline(slide.with_suffix(".xml"), shapely.box(0, 0, int(layout[0].sum()) * PATCH, patches * PATCH))
    return SlideEntry(slide=slide, slide_id=slide.stem, annotation=slide.with_suffix(".xml"))


def slide_to_result(entry: SlideEntry, model: SlideModel, out: Path, slides: int = 1) -> int:
    shutil.rmtree(out, ignore_errors=True)
    entries = [replace(entry, slide_id=str(number)) for number in range(slides)]
    return int(predict(entries, [model], out).tiles.sum())


def stock_monai(entry: SlideEntry, root: Path, tiles: pd.DataFrame, size: int) -> float:
    """As MONAI's own pathology bundle does it. It is handed the tissue tiles, and its workers' start is not timed."""
    plain, side = load_model(root, plain=True).encoder.networks[0], int(tiles.width.iloc[0])
    network = copy.deepcopy(plain.backbone).to(memory_format=torch.contiguous_format)
    steps = [*([Resized("image", (size, size))] if side != size else []), ScaleIntensityRanged("image", 0, 255, -1, 1)]
    batch_size, rounds = (64, 10 if side == size else 3) if GPU else (16, 7)
    data = [
        {"image": str(entry.slide), "location": (tile.y, tile.x)}
        for tile in tiles[: batch_size * cores() * rounds].itertuples()
    ]
    dataset = PatchWSIDataset(data, side, 0, Compose(steps), False, False, reader="openslide")
    batches = iter(DataLoader(dataset, batch_size=batch_size, num_workers=cores() if GPU else 0, pin_memory=GPU))

    @torch.inference_mode()
    def score(batch: dict) -> int:
        with torch.autocast(DEVICE.type, enabled=GPU):
            logits = network(batch["image"].as_tensor().to(DEVICE))
        return len((logits[0] if isinstance(logits, tuple) else logits).cpu())

    list(map(score, islice(batches, cores())))
    return rate(lambda: sum(map(score, batches)))


def network_alone(model: SlideModel) -> float:
    """From bytes that are already on the device, with the check of familiarity."""
    encoder, size = model.encoder, model.trained.tile_px
    assert encoder is not None and size is not None
    tiles = torch.randint(256, (encoder.batch_size, size, size, 3), dtype=torch.uint8, device=DEVICE)

    def run(batches: int) -> int:
        on_threads(lambda _: encoder.encode_batch(np.empty(0), tiles.permute(0, 3, 1, 2)), range(batches), DEVICE)
        return batches * len(tiles)

    run(4)
    return rate(lambda: run(60 if GPU else 24))


def jpeg_alone(reader: TileReader, cells: np.ndarray) -> float:
    """The stored tiles of the level that is read, counted in the model's tiles."""
    request = reader.request(cells[:1])
    with tifffile.TiffFile(reader.slide.path) as tiff:
        page = tiff.pages[request.level]
        stored: list[Any] = [
            data for data, _ in tiff.filehandle.read_segments(page.dataoffsets[:8], page.databytecounts[:8])
        ]

    def decode(_: int) -> int:
        return sum(imagecodecs.jpeg8_decode(data).size for data in stored * 25) // 3

    return rate(lambda: sum(map_ahead(decode, range(10 * cores())))) / np.prod(
        np.diff(request.boxes.reshape(2, 2), axis=0)
    )


def openslide_tile_by_tile(entry: SlideEntry, tiles: pd.DataFrame) -> float:
    slide, some = openslide.OpenSlide(entry.slide), list(tiles[: 1000 * cores()].itertuples())

    def read(tile: Any) -> int:
        return np.asarray(slide.read_region((tile.x, tile.y), 0, (tile.width, tile.height)).convert("RGB")).ndim // 3

    return rate(lambda: sum(map_ahead(read, some)))


def prediction(name: str, entry: SlideEntry, out: Path) -> dict[str, float]:
    root = untrained_bundle(name, out / name, probe=name == "tumornet")
    print((model := load_model(root)).encoder.engine)
    return (
        pd.DataFrame(prediction_once(name, entry, model, out) for _ in range(1 if GPU else ROUNDS)).median().to_dict()
    )


def prediction_once(name: str, entry: SlideEntry, model: SlideModel, out: Path) -> dict[str, float]:
    figures = {"network alone": network_alone(model)}
    if GPU:  # The first slide also starts the decoders and pins their memory.
        figures["melapath, first slide"] = rate(lambda: slide_to_result(entry, model, out / "results"))
        figures["melapath, one slide"] = rate(lambda: slide_to_result(entry, model, out / "results"))
    figures["melapath"] = rate(lambda: slide_to_result(entry, model, out / "results", GPU_COHORT if GPU else 1))
    tiles = pd.read_csv(out / "results" / "0" / f"{name}_tiles.csv")
    assert model.tiling is not None
    reader, cells = TileReader(entry.survey().slide, model.tiling), tiles[["col", "row"]].to_numpy()
    figures["stock MONAI"] = stock_monai(entry, model.root, tiles, 224 if name == "bap1" else 299)
    figures["JPEG decoding alone"] = jpeg_alone(reader, cells)
    ceiling = min(figures["network alone"], figures["JPEG decoding alone"])
    return figures | {
        "ratio: melapath / stock": figures["melapath"] / figures["stock MONAI"],
        "ratio: melapath / slower of network and JPEG": figures["melapath"] / ceiling,
        "tiles": len(tiles),
    }


def reading(entry: SlideEntry) -> dict[str, float]:
    """Each takes about a second, so they take turns, and the figures are medians."""
    survey = entry.survey()
    reader = TileReader(survey.slide, TILING)
    cells = survey.tissue_cells(reader.grid)
    cells = reader.kept_cells(cells[cells[:, 1] < 15 * cores()])
    repeats = -(-2000 * cores() // len(cells))
    rounds = pd.DataFrame(
        {
            "JPEG decoding alone": jpeg_alone(reader, cells),
            "reader alone": rate(lambda: sum(map(len, map_ahead(reader.read, reader.blocks(cells) * repeats)))),
            "reader with tile checks": rate(lambda: sum(len(reader.kept_cells(cells)) for _ in range(repeats))),
            "OpenSlide tile by tile": openslide_tile_by_tile(entry, reader.grid.table(cells)),
        }
        for _ in range(3 if GPU else 9)
    )
    rounds["ratio: with checks / JPEG"] = rounds["reader with tile checks"] / rounds["JPEG decoding alone"]
    rounds["ratio: reader / OpenSlide"] = rounds["reader alone"] / rounds["OpenSlide tile by tile"]
    return rounds.median().to_dict()


def features(entry: SlideEntry, out: Path) -> dict[str, float]:
    """The encoder of `melapath features`, from the slide to its bag, against transformers' model in a plain loop."""
    tiling, plain = Tiling(112, 224), AutoModel.from_pretrained(DINO).to(DEVICE).eval()
    encoder = TileEncoder(load_encoder(DINO, 224), tiling, DEVICE, ToUnitRange())
    print(encoder.engine)
    slide, corners = (
        openslide.OpenSlide(entry.slide),
        [(x, y) for y in range(0, 2688, 224) for x in range(0, 3584, 224)],
    )

    @torch.inference_mode()
    def loop() -> int:
        for batch in np.split(np.array(corners), len(corners) // 16):
            tiles = np.array([slide.read_region(corner, 0, (224, 224)).convert("RGB") for corner in batch.tolist()])
            plain((torch.from_numpy(tiles).to(DEVICE).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225).pooler_output.cpu()
        return len(corners)

    def ours() -> int:
        return len(encoder.encode(select_tiles(entry.survey(), tiling, [])).cells)

    rounds = pd.DataFrame({"melapath": rate(ours), "plain loop": rate(loop)} for _ in range(ROUNDS))
    return rounds.assign(ratio=rounds.melapath / rounds["plain loop"]).median().to_dict()


def watching(out: Path) -> dict[str, float]:
    """Seconds for the skin slide, with Inception v3 and the default wait for a file to be still."""
    skin, root = reference("slides/CMU-1-Small-Region.svs"), untrained_bundle("tumornet", out / "tumornet", probe=True)
    shutil.rmtree(folder := out / "watching", ignore_errors=True)
    (folder / "in").mkdir(parents=True)
    command: list[str | Path] = [MELAPATH, "predict", "--model", root, "--out"]

    def until(file: Path, words: str = "") -> int:
        while not (file.is_file() and words in file.read_text()):
            time.sleep(0.05)
        return 1

    def cold(number: int) -> float:
        return seconds_to_run([*command, folder / str(number), skin])

    def arriving(number: int) -> float:
        os.truncate(shutil.copy(skin, folder / f"in/s{number}.svs"), skin.stat().st_size + number)
        return 1 / rate(lambda: until(folder / "out/predictions.csv", f"s{number},"))

    with subprocess.Popen([*command, folder / "out", folder / "in", "--watch"]) as service:
        until(folder / "out/status.json")
        rounds = pd.DataFrame({"cold predict": cold(n), "under --watch": arriving(n)} for n in range(ROUNDS))
        service.terminate()
    return rounds.assign(ratio=rounds["under --watch"] / rounds["cold predict"]).median().to_dict()


def training(entry: SlideEntry, out: Path) -> dict[str, float]:
    """BRAF's recipe in its second epoch, against the same step on a batch that is already on the device."""
    batch, steps = (160, 40) if GPU else (16, 3)
    rows = [(split, label) for split in ("train", "val") for label in ("wildtype", "mutant")]
    write_outline(out / "part.xml", shapely.box(0, 0, *[299 * (64 if GPU else 6)] * 2))
    for number in range(len(rows)):  # Of different lengths, since copies may not stand under two patients.
        os.truncate(shutil.copy(entry.slide, out / f"{number}.svs"), entry.slide.stat().st_size + number)
    table = pd.DataFrame(rows, columns=["split", "braf"]).assign(patient=range(4), annotation="part.xml")
    table.assign(slide=[f"{number}.svs" for number in range(4)]).to_csv(out / "cohort.csv", index=False)
    shutil.rmtree(out / "training", ignore_errors=True)
    parser = ConfigParser(ConfigParser.load_config_files(config_files("braf", [])))
    parser.update({"manifest": str(out / "cohort.csv"), "output_dir": str(out / "training"), "batch_size": batch})
    parser.update({"tiles_per_epoch": batch * steps, "epochs": 2, "train#handlers": ["@average"]})
    trainer, marks = parser.get_parsed_content("train#trainer"), []
    trainer.add_event_handler(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, lambda: marks.append(time.perf_counter()))
    trainer.run()
    per_pass = min(batch, parser["tiles_per_pass"])
    images, labels = torch.rand(per_pass, 3, 299, 299, device=DEVICE), torch.arange(per_pass, device=DEVICE) % 2

    def bare() -> int:
        for _ in range(steps):
            trainer.optimizer.zero_grad()
            for _ in range(batch // per_pass):
                with torch.autocast(DEVICE.type, enabled=GPU):
                    trainer.loss_function(trainer.network(images), labels).backward()
            trainer.optimizer.step()
        return batch * steps

    figures = {"training": batch * steps / (marks[3] - marks[2]), "bare training step": rate(bare)}
    return figures | {"ratio: training / bare step": figures["training"] / figures["bare training step"]}


def pathomics(entry: SlideEntry, out: Path) -> dict[str, float]:
    """CPU seconds on the tiles that CellProfiler was timed on, and the rate of the whole command."""
    tiles = [np.asarray(Image.open(file)) for file in reference("reference/cellprofiler/tiles").glob("*.png")] * 3
    figures = {}
    for kind in KINDS:
        start = time.thread_time()
        for tile in tiles:
            Shapes(Segmentation(tile).objects(kind)).features(MPP)
        figures[f"{kind}: CPU seconds a tile"] = (time.thread_time() - start) / len(tiles)
    survey = entry.survey()
    reader = TileReader(survey.slide, TILING)
    cells = survey.tissue_cells(reader.grid)[: 80 * cores()]
    return figures | {
        "nuclei and cells, slide to files": rate(
            lambda: len(measure_slide(reader, cells, None, PaperSegmenter(), out)[1])
        )
    }


@app.command()
def main(
    out: Out,
    only: str = "tumornet,bap1,resampled,features,watching,reading,narrow,training,pathomics",
    bfloat16: bool = True,
) -> None:
    """Figures are tiles a second, unless their name says otherwise."""
    if not bfloat16:
        paths.has_bfloat16 = lambda: False
    print(f"{cores()} cores, {torch.cuda.get_device_name() if GPU else 'no GPU'}")
    at_20x, at_40x = build_entry(out, 0.5, 15 if GPU else 3), build_entry(out, 0.25, 30 if GPU else 8)
    parts = {
        "tumornet": lambda: prediction("tumornet", at_20x, out),
        "bap1": lambda: prediction("bap1", at_40x, out),
        "resampled": lambda: prediction("tumornet", build_entry(out, 0.2527, 15 if GPU else 4), out),
        "features": lambda: features(at_20x, out),
        "watching": lambda: watching(out),
        "reading": lambda: reading(build_entry(out / "wide", 0.5, 15)),
        "narrow": lambda: reading(build_entry(out / "narrow", 0.5, 3)),
        "training": lambda: training(at_20x, out),
        "pathomics": lambda: pathomics(at_20x, out / "nuclei"),
    }
    for part in only.split(","):
        print_table([{part: name, "figure": value} for name, value in parts[part]().items()])
    print(f"melapath --help: {seconds_to_run([MELAPATH, '--help']):.2f} s")
    print(f"Peak memory of this run, baselines included: {peak_gb():.1f} GB")


if __name__ == "__main__":
    app()
