"""Networks under OpenVINO, which is faster than torch on a CPU."""

import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CompiledNetwork = Callable[[torch.Tensor], torch.Tensor]
# On smaller tiles a slide is often scored before the conversion, a few seconds, has paid for itself.
MIN_TILE_PX = 128
PRECISIONS = {torch.bfloat16: "bf16", torch.float32: "f32"}


@cache
def openvino() -> Any:
    # Importing OpenVINO sends an event to its makers, unless it cannot find this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


@cache
def core() -> Any:
    return openvino().Core()


def has_bfloat16() -> bool:
    """In hardware. Emulated, it is slower than float32."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


@torch.no_grad()
def converted(network: nn.Module, tiles: torch.Tensor) -> Any:
    """None for a network that does not convert. It will take batches the size of `tiles`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(network, tiles.contiguous(), check_trace=False, strict=False)
            return openvino().convert_model(traced, example_input=tiles.contiguous(), input=list(tiles.shape))
    except Exception:  # The tracer's errors and OpenVINO's share no other base.
        return None


def compiled(model: Any, precision: torch.dtype) -> CompiledNetwork:
    """Each thread that calls it gets one core."""
    threads, own, size = torch.get_num_threads(), threading.local(), model.input(0).shape[0]
    settings = {
        "NUM_STREAMS": threads,
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": PRECISIONS[precision],
    }
    network = core().compile_model(
        model, "CPU", settings | {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    )

    def run(tiles: torch.Tensor) -> torch.Tensor:
        if not hasattr(own, "request"):
            own.request = network.create_infer_request()
        parts = [
            F.pad(part, (0, 0) * 3 + (0, size - len(part))) if len(part) < size else part for part in tiles.split(size)
        ]
        outputs = [own.request.infer([part.contiguous().numpy()], share_inputs=True)[0] for part in parts]
        return torch.from_numpy(np.concatenate(outputs)[: len(tiles)])

    return run
