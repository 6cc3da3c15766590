"""Messages and progress on standard error: a bar on a terminal, and an occasional line in a log."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 20
LONGEST_SILENCE = 25
"""In seconds. It is longer than the pause between a training's own lines, so that it adds none to them."""


@dataclass(eq=False)
class Activity:
    """Something that is being done. One with no description shows its own progress, or is waiting."""

    description: str


activities: list[Activity] = []
"""What is being done now, with the innermost last."""
last_message_time = time.monotonic()


def say(message: str) -> None:
    """Print a message on standard error, which leaves standard output to the results."""
    global last_message_time
    last_message_time = time.monotonic()
    print(message, file=sys.stderr, flush=True)


@contextmanager
def doing(*description: str) -> Iterator[Activity]:
    """Name the work of a block, for `never_silent` to print. With no description, the block may stay silent."""
    activity = Activity(": ".join(description))
    activities.append(activity)
    try:
        yield activity
    finally:
        activities.remove(activity)


@contextmanager
def never_silent() -> Iterator[None]:
    """Break each long silence in the block with a line that says what is being done."""
    finished = threading.Event()
    start = time.monotonic()

    def watch() -> None:
        last_waiting_time = start
        while not finished.wait(min(1, LONGEST_SILENCE / 10)):
            description = current_description()
            now = time.monotonic()
            if not description:
                last_waiting_time = now
                continue
            silence = now - max(last_message_time, last_waiting_time)
            if silence > LONGEST_SILENCE and os.environ.get("RANK", "0") == "0":
                say(f"{description} (after {(now - start) / 60:.1f} minutes)")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def current_description() -> str:
    try:
        return activities[-1].description
    except IndexError:  # Another thread may end the last activity at any moment, so asking first would not do.
        return "Working"


def track(items: Iterable[Item], total: int, what: str) -> Iterator[Item]:
    """Yield the items, with a progress bar on a terminal. Elsewhere, `never_silent` tells how many are done."""
    from rich.console import Console  # `--help` needs none of it.
    from rich.progress import track as rich_track

    console = Console(stderr=True)
    if console.is_terminal:
        with doing():
            yield from rich_track(items, what, total, console=console, transient=True)
        return
    with doing(f"{what}: 0 of {total}") as activity:
        for done, item in enumerate(items, 1):
            yield item
            activity.description = f"{what}: {done} of {total}"
