"""Compare ways to run a network and to decode tiles, by their speed and their start-up."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
import torchvision
from scipy.special import expit

from common import Out, new_app, print_table, reference
from monai_apps.base.parallel import cores, map_ahead
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.networks.folding import fold_batch_norm
from monai_apps.runtime.devices import default_device
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.runtime.feeding import on_threads
from monai_apps.runtime.openvino_engine import compile_model, convert_network
from monai_apps.slides.formats.decoders import CuCimDecoder
from monai_apps.tiling.selection import Tiles, select_tiles
from props import PATCH, TILE, kather_tiles, tissue_patch, untrained_bundle, write_large_slide

app = new_app()
DEVICE = default_device()
GPU = DEVICE.type == "cuda"
APERIO_TAGS: dict[str, Any] = {"description": "Aperio Image Library\n|MPP = 0.5", "metadata": None}
Work = Callable[[], object]


def race(entrants: dict[str, Callable[[], Work]], tiles: int, rounds: int) -> None:
    """Print each entrant's speed and start-up.

    An entrant builds a call that does `tiles` tiles. Its start-up is the building and the first call.
    """
    for name, build in entrants.items():
        start = time.perf_counter()
        work = build()
        work()
        ready = time.perf_counter()
        for _ in range(rounds):
            work()
        if GPU:
            torch.cuda.synchronize()
        rate = rounds * tiles / (time.perf_counter() - ready)
        print(f"{name}: {rate:.1f} tiles a second, after {ready - start:.1f} s of start-up", flush=True)


@app.command()
def networks(out: Out) -> None:
    """Run Inception v3, folded and channels-last, in each way: on the GPU if there is one."""
    encoder = load_model(untrained_bundle("tumornet", out / "tumornet"), plain=True).encoder
    batches = 8
    tiles = torch.rand(encoder.batch_size, 299, 299, 3, device=DEVICE).permute(0, 3, 1, 2)
    network = fold_batch_norm(encoder.networks[0], tiles[:1])

    def for_inference(module: Callable) -> Callable:
        def run(batch: torch.Tensor) -> torch.Tensor:
            with torch.no_grad(), torch.autocast(DEVICE.type, enabled=GPU, cache_enabled=False):
                return module(batch)

        return run

    def threaded(run: Callable) -> Work:
        return lambda: on_threads(run, [tiles] * batches, DEVICE)

    def in_turn(run: Callable) -> Work:
        return lambda: [run(tiles) for _ in range(batches)]

    def under_openvino(precision: torch.dtype) -> Work:
        return threaded(compile_model(convert_network(network, tiles), precision))

    def under_torch_compile() -> Work:
        # The first batch compiles the network, so it goes alone.
        run = for_inference(torch.compile(network))
        if GPU:
            run(tiles)
            return in_turn(run)
        on_threads(run, [tiles], DEVICE)
        return threaded(run)

    entrants = {"eager, one batch at a time": lambda: in_turn(for_inference(network))}
    if not GPU:
        entrants["eager, a batch for each core"] = lambda: threaded(for_inference(network))
        for precision in (torch.float32, torch.bfloat16):
            entrants[f"OpenVINO, {precision}"] = partial(under_openvino, precision)
    entrants["torch.compile"] = under_torch_compile
    race(entrants, tiles=batches * len(tiles), rounds=5)


@app.command()
def accuracy(out: Out, backbone: str = "inception_v3") -> None:
    """Show how far the default engine moves a slide: as it is, and if the network's bias made it a close case."""
    root = untrained_bundle("tumornet", out / "probe", probe=True, backbone=backbone)
    plain = load_model(root, "cpu", plain=True).encoder
    fast = load_model(root).encoder
    print(f"{fast.engine}; the check at loading gave {fast.self_check.shift:.4f}")
    rows = []
    for tissue in range(1, 7):
        slide = write_mosaic(out / f"{tissue}.svs", tissue)
        tiles = select_tiles(SlideEntry(slide=slide, slide_id="").survey(), plain.tiling, [])
        expected = tile_log_odds(plain, tiles)
        found = tile_log_odds(fast, tiles)
        shifts = expit(found) - expit(expected)
        centre = np.median(expected)
        close_case_shifts = expit(found - centre) - expit(expected - centre)
        row = {
            "tissue": tissue,
            "tiles": len(expected),
            "slide, in 1/1000": 1e3 * shifts.mean(),
            "as a close case, in 1/1000": 1e3 * close_case_shifts.mean(),
            "worst tile, in 1/1000": 1e3 * np.abs(shifts).max(),
        }
        rows.append(row)
    print_table(rows)


def write_mosaic(path: Path, tissue: int) -> Path:
    """Write a slide of 14 x 16 tiles: 112 of one of Kather's tissues, and their mirror images."""
    tiles = kather_tiles(tissue, 112, skip=40)
    tiles = np.vstack([tiles, tiles[:, ::-1]])
    pixels = tiles.reshape(14, 16, 299, 299, 3).swapaxes(1, 2).reshape(14 * 299, -1, 3)
    tifffile.imwrite(path, pixels, tile=(256, 256), **APERIO_TAGS)
    return path


def tile_log_odds(encoder: TileEncoder, tiles: Tiles) -> np.ndarray:
    logits = encoder.encode(tiles).logits[:, 0]
    return (logits[:, 1] - logits[:, 0]).numpy()


@app.command()
def decoders(out: Out) -> None:
    """Decode the 4,096 stored JPEG tiles of a slide: on the CPU's cores, and in each way on the GPU."""
    patch = tissue_patch(reference("slides/CMU-1-Small-Region.svs"), 0.5)
    side = 4 * PATCH
    slide = write_large_slide(out / "decoding.svs", patch, np.ones((4, 4), bool), 0.5)
    with tifffile.TiffFile(slide) as tiff:
        page = tiff.pages[0]
        stored: list[Any] = [data for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts)]

    def corners(step: int) -> list[tuple[int, int]]:
        return [(x, y) for y in range(0, side, step) for x in range(0, side, step)]

    def on_cores() -> Work:
        decoder = CuCimDecoder(slide)
        step = 4 * TILE
        return lambda: sum(map_ahead(lambda corner: decoder.read(0, *corner, step, step).size, corners(step)))

    def cucim() -> Work:
        image = CuCimDecoder(slide).image
        settings = {"batch_size": 256, "num_workers": cores(), "device": "cuda"}
        return lambda: sum(1 for _ in image.read_region(corners(TILE), (TILE, TILE), 0, **settings))

    def nvjpeg() -> Work:
        tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in stored]
        return lambda: torchvision.io.decode_jpeg(tensors, device=DEVICE)

    def nvimagecodec() -> Work:
        from nvidia import nvimgcodec

        decoder = nvimgcodec.Decoder()
        return lambda: decoder.decode(stored)

    entrants = {"cuCIM on the CPU": on_cores}
    if GPU:
        entrants |= {"nvJPEG by torchvision": nvjpeg, "nvImageCodec": nvimagecodec, "cuCIM on the GPU": cucim}
    race(entrants, tiles=len(stored), rounds=3)


if __name__ == "__main__":
    app()
