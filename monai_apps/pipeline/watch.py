"""`--watch`: the models stay loaded, and each slide is scored once it has arrived."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from monai_apps.base.errors import Busy, NoCall, SlideError, UserError, explain
from monai_apps.base.parallel import stopped_by_signals
from monai_apps.base.progress import doing, say
from monai_apps.cohort.arrivals import Arrival, Arrivals
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.output.ownership import locked
from monai_apps.output.status import read_status, write_status
from monai_apps.pipeline.batch import Batch
from monai_apps.reports.cohort.evaluation import refuse_study
from monai_apps.reports.slide.writers import NO_DICOM
from monai_apps.results.folder import Answer, ResultsFolder
from monai_apps.results.prediction import Row, in_words
from monai_apps.runtime import ranks
from monai_apps.slides.formats.dicom import is_dicom

WATCH_LOCK = ".melapath.watching"
SETTLE_SECONDS, LOOK_SECONDS, HEARTBEAT_SECONDS = 2.0, 0.2, 2.0
# While one slide of a group is scored, the next is surveyed. The tables are written after each group.
GROUP = 4
LISTED = 100
RETRY_SECONDS = 60
FATAL = "the service ended twice while it scored this slide; run melapath predict on it to see why"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def failures_in(rows: Sequence[Row]) -> list[dict[str, str]]:
    failed = [row for row in rows if row["status"] == SlideError.status or NO_DICOM in row["reason"]]
    return [{key: row[key] for key in ("slide_id", "model", "reason")} for row in failed]


def is_remnant(arrival: Arrival, answers: Mapping[str, Answer]) -> bool:
    """What is left of a scored series that is being cleared away."""
    entry, scales = (
        arrival.entry,
        [one.row["mpp"] for one in answers.values() if one.row["status"] != SlideError.status],
    )
    if (
        entry.mpp
        or not is_dicom(entry.slide)
        or not any(scales)
        or all(one.scan != entry.scan for one in answers.values())
    ):
        return False
    with suppress(SlideError, NoCall):
        return bool(arrival.unfinished or entry.survey().slide.mpp > 1.1 * min(filter(None, scales)))
    return True


class Watcher:
    def __init__(
        self, batch: Batch, sources: Callable[[], Sequence[Path]], out: Path, settle: float | None, **options: Any
    ) -> None:
        if ranks.launched() > 1:
            raise UserError("--watch runs in one process; start one for each GPU, with --device and folders of its own")
        refuse_study(out)
        self.batch, self.sources, self.out = batch, sources, out
        self.settle = SETTLE_SECONDS if settle is None else settle
        folder = ResultsFolder(out)
        answers = {name: next(iter(folder.answers(name).values()), None) for name in folder.slide_ids}
        earlier = {
            name: (one.slide, one.scan if one.row["status"] != SlideError.status else None)
            for name, one in answers.items()
            if one
        }
        self.arrivals = Arrivals(sources, out, earlier, **options)
        self.rows = [row for own in folder.listed.values() for row in own]
        self.refused: dict[str, str] = {}
        self.queue: list[str] = []
        self.scoring: list[str] = []
        self.since, self.trouble = now(), ""
        self.reporting, last = threading.Lock(), read_status(out)
        # One of these may be what killed the last run, so they wait for the others, and go alone.
        interrupted, suspected = set(last.get("scoring", [])), set(last.get("suspects", []))
        self.suspects, self.fatal = suspected | interrupted, set(last.get("given_up", [])) | (suspected & interrupted)

    def report(self, status: str = "running", exit_status: int | None = None, message: str = "") -> None:
        with self.reporting:
            self.write_status(status, exit_status, message)

    def write_status(self, status: str, exit_status: int | None, message: str) -> None:
        waiting = [one.entry.slide_id for one in list(self.arrivals.known.values()) if not one.taken]
        settled = {*self.queue, *self.scoring, *self.refused, *(row["slide_id"] for row in self.rows)}
        waiting = [name for name in waiting if name not in settled]
        refusals = [{"slide_id": name, "model": "", "reason": why} for name, why in list(self.refused.items())]
        failures = failures_in(self.rows) + refusals
        write_status(
            self.out,
            status,
            exit_status,
            message or self.trouble or f"watching {', '.join(map(str, self.sources()))}",
            heartbeat=now(),
            scoring=self.scoring,
            since=self.since,
            queued=len(self.queue),
            queue=self.queue[:LISTED],
            arriving=waiting[:LISTED],
            rows=Counter(row["status"] for row in self.rows),
            failed=len({one["slide_id"] for one in failures}),
            failures=failures[-LISTED:],
            suspects=sorted(self.suspects),
            given_up=sorted(self.fatal),
            engines=self.batch.engines,
        )

    @contextmanager
    def beating(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
                with suppress(OSError):  # A heartbeat that stops says as much.
                    self.report()

        self.report()
        (thread := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def run(self) -> int:
        self.out.mkdir(parents=True, exist_ok=True)
        with locked(self.out, WATCH_LOCK):
            try:
                with stopped_by_signals(), self.beating(), doing():
                    say(f"Watching {', '.join(map(str, self.sources()))}. Results and status.json are in {self.out}")
                    while True:
                        start = time.monotonic()
                        if not self.step():  # A large folder is looked at less often.
                            time.sleep(max(LOOK_SECONDS, min(4 * (time.monotonic() - start), 10)))
            except Exception as error:
                message, exit_status = explain(error) or (f"error: {error!r}", 1)
                with suppress(OSError, UserError):
                    self.report("failed", exit_status, message)
                raise
            self.scoring = []
            self.report("stopped", 0, "stopped on request; start it again to go on")
        return 0

    def step(self) -> bool:
        """Look, and score one group. Whether there was any."""
        try:
            self.arrivals.look()
            ready = self.without_finished(self.arrivals.whole(self.settle))
            self.tell("")
        except (UserError, OSError) as error:
            self.tell(str(error))
            return False
        ready.sort(key=lambda pair: pair[1].slide_id in self.suspects)
        group = [pair for pair in ready[:GROUP] if pair[1].slide_id not in self.suspects] or ready[:1]
        self.queue = [entry.slide_id for _, entry in ready[len(group) :]]
        return bool(group) and self.score(group)

    def tell(self, trouble: str) -> None:
        if trouble and trouble != self.trouble:
            say(trouble)
        self.trouble = trouble

    def without_finished(self, ready: list[tuple[Arrival, SlideEntry]]) -> list[tuple[Arrival, SlideEntry]]:
        """After a restart, these are nearly all."""
        new = [(arrival, entry) for arrival, entry in ready if entry.slide_id not in self.queue]
        if new and self.rows:
            self.batch.folder = folder = ResultsFolder(self.out)
            for arrival, entry in new:
                arrival.taken = entry.slide_id in folder.listed and (
                    self.batch.plan(entry).stays or is_remnant(arrival, folder.answers(entry.slide_id))
                )
        for arrival, entry in new:
            if entry.slide_id in self.fatal:
                arrival.taken, self.refused[entry.slide_id] = True, FATAL
        return [(arrival, entry) for arrival, entry in ready if not arrival.taken]

    def score(self, group: list[tuple[Arrival, SlideEntry]]) -> bool:
        entries = [entry for _, entry in group]
        self.scoring, self.since = [entry.slide_id for entry in entries], now()
        self.report()
        scans = {entry.slide_id: entry.scan for entry in entries}
        try:
            with self.batch.writing(entries, self.out):
                for row in self.batch.rows(entries):
                    self.refused.pop(name := row["slide_id"], None)
                    if row["status"] != SlideError.status:
                        self.arrivals.scans[name.casefold()] = scans[name]
                    say(f"{row['slide_id']}, {row['model']}: {in_words(row)}")
            self.rows = self.batch.all_rows
        except Busy:  # The viewer is saving a correction.
            self.scoring = []
            return False
        except UserError as error:
            if len(group) > 1:
                return any([self.score([pair]) for pair in group])  # noqa: C419 (each must have its turn)
            if self.refused.get(name := entries[0].slide_id) != str(error):
                say(f"{name}: not scored, and tried again each minute: {error}")
            self.refused[name], group[0][0].since = str(error), time.monotonic() + RETRY_SECONDS
        else:
            for arrival, _ in group:
                arrival.taken = True
        self.suspects = self.suspects - set(self.scoring)
        self.scoring, self.since = [], now()
        self.report()
        return True
