"""Messages and progress on standard error: one display on a terminal, and a plain line now and then in a log."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 30


@dataclass(eq=False)
class Activity:
    """Something that is being done. One with no description is waiting, and so is not shown."""

    description: str
    total: int | None = None
    done: int = 0
    skipped: int = 0
    """How many of those that are done took no work, and so say nothing of the time left."""
    start: float = field(default_factory=time.monotonic)
    last_advance: float = field(default_factory=time.monotonic)

    def advance(self) -> None:
        self.done += 1
        self.last_advance = time.monotonic()

    def skip(self, count: int = 1) -> None:
        """Count items that an earlier run has finished."""
        if self.done == self.skipped:
            self.start = time.monotonic()
        self.done += count
        self.skipped += count

    @property
    def seconds_left(self) -> float | None:
        """The estimate from the pace so far. There is none until an item has been worked through."""
        worked = self.done - self.skipped
        if self.total is None or worked == 0:
            return None
        seconds_each = (self.last_advance - self.start) / worked
        into_current = min(seconds_each, time.monotonic() - self.last_advance)
        return max(0, seconds_each * (self.total - self.done) - into_current)

    @property
    def count(self) -> str:
        """Such as "3 of 40, about 12 min left". It is empty for work that is not counted."""
        if self.total is None:
            return ""
        seconds = self.seconds_left
        time_left = "" if seconds is None else f", about {duration(seconds)} left"
        return f"{self.done} of {self.total}{time_left}"

    def __str__(self) -> str:
        return f"{self.description}: {self.count}" if self.count else self.description


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Display:
    """A process's one display. It shows every activity that is under way, from the outermost to the innermost."""

    def __init__(self) -> None:
        self.activities: list[Activity] = []
        self.lock = threading.RLock()
        self.bars: Progress | None = None
        """They are drawn only on a terminal, and only while there is an activity to show."""
        self.last_message_time = time.monotonic()
        self.is_timed = False
        self.is_silenced = False

    def say(self, message: str) -> None:
        if self.is_silenced:
            return
        with self.lock:
            self.last_message_time = time.monotonic()
            if self.bars:
                self.bars.console.out(message, highlight=False)  # This goes above the bars.
            else:
                print(message, file=sys.stderr, flush=True)

    @contextmanager
    def showing(self, activity: Activity) -> Iterator[None]:
        with self.lock:
            self.activities.append(activity)
            task = None
            if activity.description and is_first_rank() and sys.stderr.isatty():
                self.bars = self.bars or start_bars()
                task = self.bars.add_task(activity.description, total=activity.total, activity=activity)
        try:
            yield
        finally:
            with self.lock:
                self.activities.remove(activity)
                if self.bars and task is not None:
                    self.bars.remove_task(task)
                    if not self.bars.tasks:
                        self.bars.stop()
                        self.bars = None

    def write_lines_until(self, finished: threading.Event) -> None:
        """Say now and then how far the counted work is. Other work is named only after a long silence."""
        start = last_line_time = time.monotonic()
        while not finished.wait(min(1, SECONDS_BETWEEN_LINES / 10)):
            now = time.monotonic()
            with self.lock:
                is_waiting = self.activities and not self.activities[-1].description
                if is_waiting or self.bars:
                    last_line_time = now
                    continue
                is_counted = any(activity.total for activity in self.activities)
                quiet_since = last_line_time if is_counted else max(last_line_time, self.last_message_time)
                if now - quiet_since > SECONDS_BETWEEN_LINES:
                    line = "; ".join(str(activity) for activity in self.activities if activity.description)
                    self.say(line if is_counted else f"{line or 'Working'} (after {duration(now - start)})")
                    last_line_time = now


display = Display()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def start_bars() -> "Progress":
    from rich.console import Console  # `--help` needs none of it.
    from rich.progress import BarColumn, Progress, Task, TextColumn
    from rich.progress_bar import ProgressBar

    class ActivityBar(BarColumn):
        def render(self, task: Task) -> ProgressBar:
            task.completed = task.fields["activity"].done
            return super().render(task)

    bars = Progress(
        TextColumn("{task.description}", markup=False),
        ActivityBar(),
        TextColumn("{task.fields[activity].count}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
    )
    bars.start()
    return bars


def say(message: str) -> None:
    """Print a message on standard error, which leaves standard output to the results."""
    display.say(message)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop the messages of a block, whose work will be done again."""
    display.is_silenced = True
    try:
        yield
    finally:
        display.is_silenced = False


@contextmanager
def never_silent() -> Iterator[None]:
    """Write a line of progress now and then while the block lasts. Inside another such block, this adds nothing."""
    if display.is_timed or not is_first_rank():
        yield
        return
    finished = threading.Event()
    display.is_timed = True
    threading.Thread(target=display.write_lines_until, args=[finished], daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        display.is_timed = False


@contextmanager
def doing(description: str, total: int | None = None) -> Iterator[Activity]:
    """Show the work of a block. With a `total`, the block counts its items, and the time left is shown too."""
    activity = Activity(description, total)
    with never_silent(), display.showing(activity):
        yield activity


@contextmanager
def waiting() -> Iterator[None]:
    """Let a block stay silent, as a server does between its jobs."""
    with display.showing(Activity("")):
        yield


def track(items: Iterable[Item], total: int, what: str) -> Iterator[Item]:
    """Yield the items, and show how many are done and the time left."""
    with doing(what, total) as activity:
        for item in items:
            yield item
            activity.advance()
