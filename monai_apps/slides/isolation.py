"""Runs decoders in helper processes, so that one that crashes or hangs costs one slide and no other.

Each thread that is reading borrows one helper. The call and its result are pickled over a socket. Pixels come back
through the helper's outbox, memory that it shares with its parent, which is faster.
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
from io import BufferedIOBase
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from monai_apps.base.errors import SlideError, is_disk_full
from monai_apps.base.parallel import cores

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0
OUTBOX_BYTES = 64 * 2**20
HELPER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # Otherwise glibc gives each block back to the system, and zeroing it again takes a third as long as decoding.
    "MALLOC_MMAP_THRESHOLD_": str(OUTBOX_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(2 * OUTBOX_BYTES),
}


class Reply(NamedTuple):
    """What a helper sends back: the result of a call, or the error that it raised."""

    result: Any = None
    error: SlideError | OSError | None = None


# The parent's side.


def run_isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a module-level function in a helper process, and return a copy of its result."""
    with borrow_result(function, *arguments) as result:
        return copy.deepcopy(result)


@contextmanager
def borrow_result(function: Callable[..., T], *arguments: Any) -> Iterator[T]:
    """Call a module-level function in a helper process, and yield its result without copying it.

    Any `result_pixels` in the result last only as long as the `with` block.
    """
    with helper_slots:
        try:
            helper = idle_helpers.pop()
        except IndexError:
            helper = Helper()
        try:
            reply = helper.call(function, arguments)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            helper.stop()
            fate = f"hung for {TIMEOUT_SECONDS:g} s" if isinstance(error, TimeoutError) else "crashed"
            raise SlideError(f"the decoder {fate}", "the file is probably damaged: copy or scan it again") from error
        try:
            if reply.error is not None:
                raise reply.error
            yield reply.result
        finally:
            idle_helpers.append(helper)


class Helper:
    """A helper process, with the socket and the shared memory that lead to it."""

    def __init__(self) -> None:
        self.socket, helper_socket = socket.socketpair()
        with helper_socket, open_nameless_file() as outbox_file:
            outbox_file.truncate(OUTBOX_BYTES)
            self.outbox = map_outbox(outbox_file.fileno())
            program = f"from {__name__} import serve; serve({helper_socket.fileno()}, {outbox_file.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-c", program],
                pass_fds=[helper_socket.fileno(), outbox_file.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **HELPER_ENVIRONMENT},
            )
        self.stream = self.socket.makefile("rwb")

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Reply:
        """Return the reply to one call. Pixels in it are a view of the outbox, which the next call overwrites."""
        self.socket.settimeout(TIMEOUT_SECONDS)
        pickle.dump((function, arguments), self.stream, protocol=5)
        self.stream.flush()
        sizes_in_outbox = pickle.load(self.stream)
        return pickle.load(self.stream, buffers=[self.outbox[:size] for size in sizes_in_outbox])

    def dismiss(self) -> None:
        """Let an idle helper end by itself, so that it removes its temporary files."""
        self.socket.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()


def open_nameless_file() -> IO[bytes]:
    """Return a file in memory. It is not in /dev/shm, which has only 64 MB in a container."""
    if hasattr(os, "memfd_create"):  # conda's Python lacks it.
        return os.fdopen(os.memfd_create("melapath"), "r+b")
    return tempfile.TemporaryFile()


def map_outbox(descriptor: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def new_helper_slots() -> threading.Semaphore:
    # One more than there are cores, so that a decoder that hangs does not hold up the other slides.
    return threading.Semaphore(cores() + 1)


idle_helpers: list[Helper] = []
helper_slots = new_helper_slots()


def forget_helpers() -> None:
    """Start afresh in a forked process, which must not talk to its parent's helpers."""
    global helper_slots
    idle_helpers.clear()
    helper_slots = new_helper_slots()


os.register_at_fork(after_in_child=forget_helpers)


@atexit.register
def stop_helpers() -> None:
    while idle_helpers:
        idle_helpers.pop().dismiss()


# The helper's side.

outbox: np.ndarray | None = None
"""The memory that this process shares with its parent, if it is a helper."""


def serve(socket_descriptor: int, outbox_descriptor: int) -> None:
    """Answer the parent's calls until it closes the socket. This is a helper's main function."""
    global outbox
    outbox = map_outbox(outbox_descriptor)
    # These are sent to the whole process group, and the parent ends its helpers itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.modules["cupy"] = None  # type: ignore[assignment]  # cuCIM reads without it, and it takes 200 MB.
    with open_nameless_file() as printed, socket.socket(fileno=socket_descriptor).makefile("rwb") as stream:
        os.dup2(printed.fileno(), 1)  # For `bytes_printed`.
        while stream.peek(1):  # type: ignore[attr-defined]
            function, arguments = pickle.load(stream)
            try:
                reply = Reply(result=function(*arguments))
            except SlideError as error:
                reply = Reply(error=error)
            except Exception as error:  # Decoders raise anything on a damaged file, and not all of it pickles.
                unreadable = SlideError(f"cannot be read ({error!r})", "copy or scan it again")
                is_not_the_slides_fault = isinstance(error, OSError) and is_disk_full(error)
                reply = Reply(error=error if is_not_the_slides_fault else unreadable)  # type: ignore[arg-type]
            send_reply(reply, stream)


def send_reply(reply: Reply, stream: BufferedIOBase) -> None:
    """Send a reply to the parent. Of an array that lies in the outbox, only the size is sent."""
    sizes_in_outbox = []

    def must_be_pickled(buffer: pickle.PickleBuffer) -> bool:
        if outbox is None or not np.may_share_memory(np.asarray(buffer.raw()), outbox):
            return True
        sizes_in_outbox.append(buffer.raw().nbytes)
        return False

    pickled = pickle.dumps(reply, protocol=5, buffer_callback=must_be_pickled)
    stream.write(pickle.dumps(sizes_in_outbox) + pickled)
    stream.flush()


def result_pixels(*shape: int) -> np.ndarray:
    """Return an empty uint8 array for the one large result of a call. It lies in the outbox if it fits there."""
    size = math.prod(shape)
    if outbox is None or size > OUTBOX_BYTES:
        return np.empty(shape, np.uint8)
    return outbox[:size].reshape(shape)


def bytes_printed() -> int:
    """Return how much native code has printed in this helper. cuCIM reports a corrupt JPEG tile in no other way."""
    ctypes.CDLL(None).fflush(None)
    return os.fstat(1).st_size
