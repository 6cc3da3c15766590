"""Ways to run a network, with their start-up. Run with `uv run --with onnx --with onnxruntime`."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from common import Out, new_app, print_table
from monai_apps.inference.model import load_model
from props import untrained_bundle

app = new_app()
Engine = Callable[[torch.Tensor], object]


def onnx_runtime(network: torch.nn.Module, tiles: torch.Tensor, path: Path) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    torch.onnx.export(network, (tiles.contiguous(),), path, dynamo=False, input_names=["tiles"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda batch: session.run(None, {"tiles": batch.contiguous().numpy()})


@app.command()
def main(out: Out) -> None:
    """Inception v3, folded and channels-last, on the GPU if there is one."""
    encoder = load_model(untrained_bundle("tumornet", out / "tumornet")).encoder
    (network,), rows, gpu = encoder.networks, [], encoder.device.type == "cuda"
    tiles = torch.rand(encoder.batch_size, 299, 299, 3, device=encoder.device).permute(0, 3, 1, 2)
    engines: dict[str, Callable[[], Engine]] = {
        "eager": lambda: network,
        "torch.compile": lambda: torch.compile(network),
    }
    if gpu:
        engines["CUDA graphs"] = lambda: torch.compile(network, backend="cudagraphs")
    else:
        engines["ONNX Runtime"] = lambda: onnx_runtime(network, tiles, out / "model.onnx")
        engines["eager, all cores on each batch"] = lambda: network
    for name, build in engines.items():
        start, engine = time.perf_counter(), build()

        def run(_: object, engine: Engine = engine) -> None:
            with torch.no_grad(), torch.autocast(encoder.device.type, enabled=gpu):
                engine(tiles)[0].sum().item()

        each = (lambda work, items: list(map(work, items))) if gpu or "all cores" in name else encoder.on_threads
        each(run, range(1))
        ready = time.perf_counter()
        each(run, range(32))
        rows.append(
            {"engine": name, "start-up s": ready - start, "tiles/s": 32 * len(tiles) / (time.perf_counter() - ready)}
        )
    print_table(rows)


if __name__ == "__main__":
    app()
