"""Ways to run a network and to decode tiles, with their start-up."""

import time
from collections.abc import Callable

import numpy as np
import tifffile
import torch
import torchvision
from scipy.special import expit

from common import Out, new_app, print_table, reference
from monai_apps.base.parallel import cores, map_ahead
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.networks.folding import fold_batch_norm
from monai_apps.runtime import openvino_engine as cpu_engine
from monai_apps.runtime.devices import default_device
from monai_apps.runtime.feeding import on_threads
from monai_apps.slides.formats.decoders import CuCimDecoder
from monai_apps.tiling.selection import select_tiles
from props import PATCH, TILE, kather_tiles, tissue_patch, untrained_bundle, write_large_slide

app = new_app()
DEVICE = default_device()
GPU = DEVICE.type == "cuda"
Work = Callable[[], object]


def race(entrants: dict[str, Callable[[], Work]], tiles: int, rounds: int) -> None:
    """Each entrant builds a call that does `tiles` tiles. Start-up is the building and the first call."""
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
    """Inception v3, folded and channels-last, on the GPU if there is one."""
    encoder = load_model(untrained_bundle("tumornet", out / "tumornet"), plain=True).encoder
    batches = 8
    tiles = torch.rand(encoder.batch_size, 299, 299, 3, device=DEVICE).permute(0, 3, 1, 2)
    network = fold_batch_norm(encoder.networks[0], tiles[:1])

    def inference(module: Callable) -> Callable:
        return torch.no_grad()(torch.autocast(DEVICE.type, enabled=GPU, cache_enabled=False)(lambda x: [module(x)]))

    def threaded(engine: Callable) -> Work:
        return lambda: on_threads(engine, [tiles] * batches, DEVICE)

    def in_turn(engine: Callable) -> Work:
        return lambda: [engine(tiles) for _ in range(batches)]

    def compiled() -> Work:
        engine = inference(torch.compile(network))
        engine(tiles) if GPU else on_threads(engine, [tiles], DEVICE)
        return in_turn(engine) if GPU else threaded(engine)

    entrants = {"eager, one batch at a time": lambda: in_turn(inference(network))}
    if not GPU:
        entrants["eager, a batch for each core"] = lambda: threaded(inference(network))
        for precision in (torch.float32, torch.bfloat16):
            entrants[f"OpenVINO, {precision}"] = lambda precision=precision: threaded(
                cpu_engine.compiled(cpu_engine.converted(network, tiles), precision)
            )
    race(entrants | {"torch.compile": compiled}, batches * len(tiles), 5)


@app.command()
def accuracy(out: Out, backbone: str = "inception_v3") -> None:
    """How far the default path moves a slide: as it is, and if the network's bias made it a close case."""
    root, rows = untrained_bundle("tumornet", out / "probe", probe=True, backbone=backbone), []
    plain, fast = load_model(root, "cpu", plain=True), load_model(root)
    print(f"{fast.encoder.path}; the check at loading gave {fast.encoder.shift:.4f}")
    for kind in range(1, 7):
        tiles = kather_tiles(kind, 112, skip=40)
        tiles = np.vstack([tiles, tiles[:, ::-1]]).reshape(14, 16, 299, 299, 3).swapaxes(1, 2).reshape(14 * 299, -1, 3)
        about = {"description": "Aperio Image Library\n|MPP = 0.5", "metadata": None}
        tifffile.imwrite(slide := out / f"{kind}.svs", tiles, tile=(256, 256), **about)
        listed = select_tiles(SlideEntry(slide=slide, slide_id="").survey(), plain.tiling, [])
        true, found = (model.encoder.encode(listed).logits[:, 0].diff()[:, 0].numpy() for model in (plain, fast))
        moved, close = (expit(found - centre) - expit(true - centre) for centre in (0, np.median(true)))
        figures = {"slide": moved.mean(), "as a close case": close.mean(), "worst tile": np.abs(moved).max()}
        rows.append(
            {"tissue": kind, "tiles": len(true)} | {f"{name}, in 1/1000": 1e3 * own for name, own in figures.items()}
        )
    print_table(rows)


@app.command()
def decoders(out: Out) -> None:
    """The 4,096 stored JPEG tiles of a slide, to pixels: on the CPU's cores, and in each way on the GPU."""
    patch, side = tissue_patch(reference("slides/CMU-1-Small-Region.svs"), 0.5), 4 * PATCH
    slide = write_large_slide(out / "decoding.svs", patch, np.ones((4, 4), bool), 0.5)
    with tifffile.TiffFile(slide) as tiff:
        page = tiff.pages[0]
        stored = [data for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts)]

    def corners(step: int) -> list[tuple[int, int]]:
        return [(x, y) for y in range(0, side, step) for x in range(0, side, step)]

    def on_cores() -> Work:
        decoder, step = CuCimDecoder(slide), 4 * TILE
        return lambda: sum(map_ahead(lambda corner: decoder.read(0, *corner, step, step).size, corners(step)))

    def cucim() -> Work:
        image, settings = CuCimDecoder(slide).image, {"batch_size": 256, "num_workers": cores(), "device": "cuda"}
        return lambda: sum(1 for _ in image.read_region(corners(TILE), (TILE, TILE), 0, **settings))

    def nvjpeg() -> Work:
        tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in stored]
        return lambda: torchvision.io.decode_jpeg(tensors, device=DEVICE)

    def nvimagecodec() -> Work:
        from nvidia import nvimgcodec

        decoder = nvimgcodec.Decoder()
        return lambda: decoder.decode(stored)

    on_gpu = {"nvJPEG by torchvision": nvjpeg, "nvImageCodec": nvimagecodec, "cuCIM on the GPU": cucim}
    race({"cuCIM on the CPU": on_cores} | (on_gpu if GPU else {}), len(stored), 3)


if __name__ == "__main__":
    app()
