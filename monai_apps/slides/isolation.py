"""Decoders run in helper processes, so that one that crashes or hangs costs one slide and no other.

Each thread that is reading borrows one helper.
"""

import atexit
import copy
import ctypes
import math
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

import numpy as np

from monai_apps.base.errors import SlideError
from monai_apps.base.parallel import cores

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0
OUTBOX_BYTES = 64 * 2**20
HELPER_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
# Or glibc gives each block back to the system, and having it zeroed again takes a third as long as decoding.
HELPER_SETTINGS |= {"MALLOC_MMAP_THRESHOLD_": str(OUTBOX_BYTES), "MALLOC_TRIM_THRESHOLD_": str(2 * OUTBOX_BYTES)}
outbox: np.ndarray | None = None
"""In a helper, memory that it shares with its parent. Pixels cross it faster than they do a socket."""


def shared_file() -> IO[bytes]:
    # Not in /dev/shm, which has only 64 MB in a container. conda's Python has no memfd_create.
    return os.fdopen(os.memfd_create("outbox"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


class Helper:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs, shared_file() as file:
            file.truncate(OUTBOX_BYTES)
            self.outbox = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {file.fileno()})"],
                pass_fds=[theirs.fileno(), file.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **HELPER_SETTINGS},
            )
        self.stream = self.socket.makefile("rwb")

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        """Pixels in the result are a view of the outbox, which the next call overwrites."""
        self.socket.settimeout(TIMEOUT_SECONDS)
        pickle.dump((function, arguments), self.stream, protocol=5)
        self.stream.flush()
        shared = pickle.load(self.stream)
        return pickle.load(self.stream, buffers=[self.outbox[:size] for size in shared])

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()


idle: list[Helper] = []
# One more than there are cores, so that a decoder that hangs does not hold up the other slides.
turns = threading.Semaphore(cores() + 1)


def forget_helpers() -> None:
    global turns
    idle.clear()
    turns = threading.Semaphore(cores() + 1)


os.register_at_fork(after_in_child=forget_helpers)


@atexit.register
def stop_helpers() -> None:
    while idle:
        idle.pop().stop()


@contextmanager
def borrowed(function: Callable[..., T], *arguments: Any) -> Iterator[T]:
    """Call a module-level function in a helper process. Any `result_pixels` that it gives last only for the block."""
    with turns:
        try:
            helper = idle.pop()
        except IndexError:
            helper = Helper()
        try:
            result, error = helper.call(function, arguments)
        except (EOFError, OSError, pickle.UnpicklingError) as cause:
            helper.stop()
            what = f"hung for {TIMEOUT_SECONDS:g} s" if isinstance(cause, TimeoutError) else "crashed"
            raise SlideError(f"the decoder {what}", "the file is probably damaged: copy or scan it again") from cause
        try:
            if error is not None:
                raise error
            yield result
        finally:
            idle.append(helper)


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """`borrowed`, with a result to keep."""
    with borrowed(function, *arguments) as result:
        return copy.deepcopy(result)


def bytes_printed() -> int:
    """How much native code has printed in this helper. cuCIM reports a corrupt JPEG tile in no other way."""
    ctypes.CDLL(None).fflush(None)
    return os.fstat(1).st_size


def result_pixels(*shape: int) -> np.ndarray:
    """An empty uint8 array, for the one large result of a call."""
    size = math.prod(shape)
    return np.empty(shape, np.uint8) if outbox is None or size > OUTBOX_BYTES else outbox[:size].reshape(shape)


def send(answer: object, stream: Any) -> None:
    shared = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if outbox is None or not np.may_share_memory(np.asarray(buffer.raw()), outbox):
            return True
        shared.append(buffer.raw().nbytes)
        return False

    pickled = pickle.dumps(answer, protocol=5, buffer_callback=stays_in_band)
    stream.write(pickle.dumps(shared) + pickled)
    stream.flush()


def serve(descriptor: int, shared: int) -> None:
    global outbox
    outbox = np.frombuffer(mmap.mmap(shared, 0), np.uint8)
    for number in (signal.SIGINT, signal.SIGTERM):  # They are sent to the whole group, and the parent ends this one.
        signal.signal(number, signal.SIG_IGN)
    sys.modules["cupy"] = None  # type: ignore[assignment]  # cuCIM reads without it, and it takes 200 MB.
    with tempfile.TemporaryFile() as printed, socket.socket(fileno=descriptor).makefile("rwb") as stream:
        os.dup2(printed.fileno(), 1)
        while stream.peek(1):  # type: ignore[attr-defined]
            function, arguments = pickle.load(stream)
            answer: tuple[Any, Exception | None]
            try:
                answer = function(*arguments), None
            except SlideError as error:
                answer = None, error
            except Exception as error:  # Decoders raise anything on a damaged file, and not all of it pickles.
                answer = None, SlideError(f"cannot be read ({error!r})", "copy or scan it again")
            send(answer, stream)
