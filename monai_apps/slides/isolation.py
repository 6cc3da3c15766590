"""Decoders run in helper processes, so that one that crashes or hangs costs one slide and no other.

Each thread that is reading borrows one helper. Run as a module, this file is the helper.
"""

import atexit
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from monai_apps.errors import SlideError

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0


class Helper:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            )
        self.stream = self.socket.makefile("rwb")

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        self.socket.settimeout(TIMEOUT_SECONDS)
        pickle.dump((function, arguments), self.stream, protocol=5)
        self.stream.flush()
        return pickle.load(self.stream)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()


idle: list[Helper] = []
os.register_at_fork(after_in_child=idle.clear)


@atexit.register
def stop_helpers() -> None:
    while idle:
        idle.pop().stop()


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a module-level function in a helper process."""
    try:
        helper = idle.pop()
    except IndexError:
        helper = Helper()
    try:
        result, error = helper.call(function, arguments)
    except (EOFError, OSError, pickle.UnpicklingError) as cause:
        helper.stop()
        what = f"hung for {TIMEOUT_SECONDS:g} s" if isinstance(cause, TimeoutError) else "crashed"
        raise SlideError(f"the decoder {what}; the file is probably damaged: copy or scan it again") from cause
    idle.append(helper)
    if error is not None:
        raise error
    return result


def bytes_printed() -> int:
    """How much native code has printed in this helper. cuCIM reports a corrupt JPEG tile in no other way."""
    ctypes.CDLL(None).fflush(None)
    return os.fstat(1).st_size


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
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
                answer = None, SlideError(f"cannot be read ({error!r}); copy or scan it again")
            pickle.dump(answer, stream, protocol=5)
            stream.flush()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
