"""`melapath doctor`: what this machine can read and run, and how fast."""

import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import openslide
import tifffile
import torch

from monai_apps.base.errors import UserError
from monai_apps.base.parallel import cores
from monai_apps.base.version import code_version
from monai_apps.bundle.loading import load_model
from monai_apps.pipeline.model import SlideModel
from monai_apps.runtime.devices import DRIVER_FILE, NEEDS, default_device, gpu_problem, has_gpu, own_gpu
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.runtime.engines import CPU, TOLERANCE, built_in_tiles, engines_to_try
from monai_apps.runtime.feeding import on_threads
from monai_apps.runtime.openvino_engine import MIN_TILE_PX, has_bfloat16, openvino
from monai_apps.slides.reader import open_slide
from monai_apps.tiling.grid import Tiling

Finding = tuple[str, str, bool]
"""What was looked at, what was found, and whether that is well."""
APERIO = {"description": "Aperio Image Library\n|MPP = 0.5", "metadata": None}
SAMPLES = {
    "SVS with JPEG": ("a.svs", {"compression": "jpeg", **APERIO}),
    "SVS with deflate": ("b.svs", {"compression": "zlib", **APERIO}),
    "OME-TIFF with JPEG 2000": ("c.ome.tif", {"compression": "jpeg2000"}),
}
MAX_PIXEL_ERROR = 8
TIMED_SECONDS = 2


def readers() -> Iterator[Finding]:
    """Each writes a small slide, and reads it as a prediction would."""
    yield "Readers", f"OpenSlide {openslide.__library_version__}, tifffile {tifffile.__version__}", True
    pixels = built_in_tiles(Tiling(tile_px=256))[0].permute(1, 2, 0).numpy()
    with tempfile.TemporaryDirectory() as folder:
        for name, (file, options) in SAMPLES.items():
            tifffile.imwrite(path := Path(folder, file), pixels, tile=(128, 128), **options)  # type: ignore[arg-type]
            try:
                read = (slide := open_slide(path, 0.5)).read(np.array([[0, 0, 256, 256]]), (256, 256))[0]
                right = np.abs(read.astype(int) - pixels).mean() < MAX_PIXEL_ERROR
                yield f"  {name}", f"read {'' if right else 'wrongly '}by {slide.decoder}", right
            except UserError as error:
                yield f"  {name}", str(error), False


def hardware(device: torch.device) -> Iterator[Finding]:
    yield "CPU", f"{cores()} cores, {'with' if has_bfloat16() else 'without'} bfloat16", True
    driver = " ".join(DRIVER_FILE.read_text().partition("\n")[0].split()) if DRIVER_FILE.is_file() else "none found"
    yield "GPU driver", f"{driver}; torch {torch.__version__} is built for CUDA {torch.version.cuda or 'none'}", True
    if not has_gpu():
        yield "GPU", "none found. In a container, start it with --gpus all", True
    elif problem := gpu_problem(index := own_gpu() if device.index is None else device.index):
        yield "GPU", f"cannot be used ({problem}); {NEEDS}", False
    else:
        yield "GPU", f"{torch.cuda.get_device_name(index)}, {torch.cuda.mem_get_info(index)[0] / 1e9:.0f} GB free", True
    yield "Device", str(device), True
    version = f" (OpenVINO {openvino().__version__.partition('-')[0]}; torch takes tiles under {MIN_TILE_PX} px)"
    yield "Engine", str(engines_to_try(device, MIN_TILE_PX, True)[0]) + version * (device == CPU), True


def tiles_a_second(encoder: TileEncoder) -> float:
    tiles = built_in_tiles(encoder.tiling)
    batch = tiles[np.arange(encoder.batch_size) % len(tiles)].to(encoder.device)

    def batches() -> Iterator[int]:
        while time.perf_counter() - start < TIMED_SECONDS:
            yield 0

    start = time.perf_counter()
    done = on_threads(lambda _: encoder.encode_batch(np.empty(0), batch), batches(), encoder.device)
    return len(done) * len(batch) / (time.perf_counter() - start)


def scoring(model: SlideModel) -> Iterator[Finding]:
    if (encoder := model.encoder) is None:
        yield model.name, "takes imported features, and runs no tile network", True
        return
    yield model.name, f"version {model.version}, tiles of {encoder.tiling.tile_px} px", True
    for words in encoder.rejected:
        yield "  not used", words, encoder.device == torch.device(encoder.asked_for)
    moved = f"it moves a close case by {encoder.shift:.4f} from float32 on the CPU, and {TOLERANCE} is allowed"
    yield "  runs in", f"{encoder.path}; {moved}", True
    memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB of memory"
    rate = tiles_a_second(encoder)
    if encoder.device.type == "cuda":
        memory += f" and {torch.cuda.max_memory_reserved(encoder.device) / 1e9:.1f} GB on the GPU"
    yield "  speed", f"{rate:.0f} built-in tiles a second, without reading; {memory} so far", True


def examine(bundles: Sequence[Path]) -> int:
    """Returns the exit status: 1 if a reader or the GPU does not work."""

    def findings() -> Iterator[Finding]:
        yield "melapath", code_version(), True
        yield from readers()
        yield from hardware(device := default_device())
        for root in bundles:
            model = load_model(root, device)
            for one in filter(None, (model, model.finder)):
                yield from scoring(one)

    problems = 0
    for what, found, well in findings():
        print(f"{what + ':':<27}{'' if well else 'PROBLEM: '}{found}")
        problems += not well
    print(f"{problems} of these must be mended." if problems else "Nothing is wrong.")
    return int(problems > 0)
