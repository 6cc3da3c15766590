"""Tile classifiers under ONNX Runtime, which is faster than torch on a CPU."""

import io
import os
import warnings
from collections.abc import Callable

import torch
from torch import nn

Engine = Callable[[torch.Tensor], torch.Tensor]
# On smaller tiles a slide is often scored before the conversion, about a second, has paid for itself.
MIN_TILE_PX = 128
# Converting copies the weights several times: VGG16 would take 19 s.
MAX_WEIGHTS = 50_000_000


@torch.no_grad()
def onnx_engine(network: nn.Module, example: torch.Tensor) -> Engine | None:
    """The network on the calling thread alone.

    None if the network is too large, does not convert, or then answers `example`, two or more tiles, differently.
    """
    if sum(weights.numel() for weights in network.parameters()) > MAX_WEIGHTS:
        return None
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its builds report to Microsoft unless this is set when it loads.
    import onnxruntime

    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def run(tiles: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {"tiles": tiles.contiguous().numpy()})[0])

    try:
        with warnings.catch_warnings(action="ignore"):
            # The tracing exporter, since the newer one takes many times as long.
            settings: dict = {"dynamo": False, "input_names": ["tiles"], "dynamic_axes": {"tiles": {0: "batch"}}}
            torch.onnx.export(network, (example[:1].contiguous(),), file, **settings)  # type: ignore[arg-type]
        session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
        return run if torch.allclose(run(example), network(example), rtol=1e-3, atol=1e-3) else None
    except Exception:  # The exporter's errors and ONNX Runtime's share no other base.
        return None
