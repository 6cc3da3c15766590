"""Messages and progress on standard error: a bar on a terminal, an occasional line in a log."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 20
LONGEST_SILENCE = 25
last_said = time.monotonic()
steps: list[list[str]] = []
"""What is being done, the innermost last. An empty one shows itself, or is waiting."""


def say(message: str) -> None:
    global last_said
    last_said = time.monotonic()
    print(message, file=sys.stderr, flush=True)


@contextmanager
def doing(*what: str) -> Iterator[list[str]]:
    """Within it, a long silence is broken with these words. With none, it is left alone."""
    steps.append(step := list(what))
    try:
        yield step
    finally:
        steps[:] = [other for other in steps if other is not step]


@contextmanager
def never_silent() -> Iterator[None]:
    done, start = threading.Event(), time.monotonic()

    def watch() -> None:
        waited = start
        while not done.wait(min(1, LONGEST_SILENCE / 10)):
            step, now = (steps[-1:] or [["Working"]])[0], time.monotonic()
            if not step:
                waited = now
            elif now - max(last_said, waited) > LONGEST_SILENCE and os.environ.get("RANK", "0") == "0":
                say(f"{': '.join(step)} (after {(now - start) / 60:.1f} minutes)")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def track(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    from rich.console import Console  # `--help` needs none of it.
    from rich.progress import track as rich_track

    console = Console(stderr=True)
    if console.is_terminal:
        with doing():
            yield from rich_track(items, what, total, console=console, transient=True)
        return
    with doing(what, f"0 of {total}") as step:
        for done, item in enumerate(items, 1):
            yield item
            step[1] = f"{done} of {total}"
