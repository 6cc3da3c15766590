"""A batch's work as one CUDA graph.

Launched kernel by kernel, a network takes Python's lock hundreds of times a batch, and the GPU stands still whenever
another thread holds it.
"""

import threading
from collections.abc import Callable, Sequence

import torch

Work = Callable[..., Sequence[torch.Tensor]]


class Replay:
    """Calls like `work`, from any thread, with up to as many rows as `inputs` have. The results are on the CPU.

    `work` must treat each row on its own. Raises `RuntimeError` if it cannot be recorded.
    """

    def __init__(self, work: Work, inputs: Sequence[torch.Tensor]) -> None:
        self.inputs = inputs
        self.lock = threading.Lock()
        self.graph = torch.cuda.CUDAGraph()
        work(*inputs)
        # A wait for the GPU must be found before recording: a failed recording spoils torch's random state.
        torch.cuda.set_sync_debug_mode("error")
        try:
            work(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self.outputs = work(*inputs)

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        rows, done = len(inputs[0]), torch.cuda.Event(blocking=True)
        with self.lock:
            for own, given in zip(self.inputs, inputs, strict=True):
                own[:rows].copy_(given, non_blocking=True)
            self.graph.replay()
            pinned = [output[:rows].to("cpu", non_blocking=True) for output in self.outputs]
            done.record()
        done.synchronize()
        # NumPy's copy, since torch's would start a team of threads.
        return [torch.from_numpy(output.numpy().copy()) for output in pinned]
