"""`status.json` of a watched folder: what the service is doing, and which slides have failed."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TypedDict

from monai_apps.base.errors import Status
from monai_apps.tasks.answer import Answer

HEARTBEAT_SECONDS = 2.0


class Failure(TypedDict):
    """An item of the list `failures`. A slide that was refused before any model ran has no `model`."""

    slide_id: str
    model: str
    reason: str


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def failures_in(answers: Sequence[Answer]) -> list[Failure]:
    """Return the slides that failed, and those whose results could not all be written."""
    return [
        Failure(slide_id=answer.slide_id, model=answer.model, reason=answer.reason)
        for answer in answers
        if answer.status == Status.FAILED or answer.has_unwritten_files
    ]


def count_statuses(answers: Sequence[Answer]) -> dict[str, int]:
    return dict(Counter(answer.status for answer in answers))


@contextmanager
def heartbeat(report: Callable[[], None]) -> Iterator[None]:
    """Call `report` at once, and then every few seconds on a thread of its own while the block lasts."""
    has_ended = threading.Event()

    def beat() -> None:
        while not has_ended.wait(HEARTBEAT_SECONDS):
            report()

    report()
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
