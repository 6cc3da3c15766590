"""`--watch`: the models stay loaded, and each slide is scored once it has arrived."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from monai_apps.base.errors import Busy, NoCall, SlideError, Status, UserError, explain
from monai_apps.base.parallel import stopped_by_signals
from monai_apps.base.progress import doing, say
from monai_apps.cohort.arrivals import Arrival, Arrivals
from monai_apps.cohort.entry import SlideEntry
from monai_apps.output.ownership import locked
from monai_apps.output.status import read_status, write_status
from monai_apps.pipeline.batch import Batch
from monai_apps.pipeline.service_status import Failure, count_statuses, failures_in, heartbeat, now
from monai_apps.reports.slide.summary import answer_line
from monai_apps.results.folder import ResultsFolder, refuse_study
from monai_apps.results.record import Record
from monai_apps.runtime import ranks
from monai_apps.slides.formats.dicom import is_dicom

WATCH_LOCK = ".melapath.watching"
SETTLE_SECONDS = 2.0
SHORTEST_PAUSE_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 10
RETRY_SECONDS = 60
GROUP_SIZE = 4
"""While one slide of a group is scored, the next is surveyed. The tables are written after each group."""
MAX_LISTED = 100
GIVEN_UP = "the service ended twice while it scored this slide; run melapath predict on it to see why"


class ReadySlide(NamedTuple):
    """A slide that has arrived whole, and the entry under which it is to be scored."""

    arrival: Arrival
    entry: SlideEntry


class Watcher:
    """The service. `sources` returns the folders or manifests to watch, and `options` are for reading them."""

    def __init__(
        self, batch: Batch, sources: Callable[[], Sequence[Path]], out: Path, settle: float | None, **options: Any
    ) -> None:
        if ranks.launched_count() > 1:
            raise UserError(
                "--watch runs in one process", "start one for each GPU, with --device and folders of its own"
            )
        refuse_study(out)
        self.batch = batch
        self.sources = sources
        self.out = out
        self.settle = SETTLE_SECONDS if settle is None else settle
        folder = ResultsFolder(out)
        self.arrivals = Arrivals(sources, out, recorded_scans(folder), **options)

        # What status.json shows.
        self.answers = folder.listed_answers
        self.queue: list[str] = []
        self.scoring: list[str] = []
        self.quiet_since = now()
        self.refused: dict[str, str] = {}
        self.trouble = ""
        self.status_lock = threading.Lock()

        # A slide that was being scored when the last run died may have killed it. It waits for the others, and goes
        # alone. If the service then dies on it again, it is given up.
        last_status = read_status(out)
        interrupted = set(last_status.get("scoring", []))
        suspected_before = set(last_status.get("suspects", []))
        self.suspects = suspected_before | interrupted
        self.given_up = set(last_status.get("given_up", [])) | (suspected_before & interrupted)

    def run(self) -> int:
        """Score slides until a signal stops the service, and return the exit status."""
        self.out.mkdir(parents=True, exist_ok=True)
        with locked(self.out, WATCH_LOCK):
            try:
                with stopped_by_signals(), heartbeat(self.report), doing():
                    say(f"Watching {self.source_names}. Results and status.json are in {self.out}")
                    self.loop()
            except Exception as error:
                message, exit_status = explain(error) or (f"error: {error!r}", 1)
                with suppress(OSError, UserError):
                    self.report("failed", exit_status, message)
                raise
            self.scoring = []
            self.report("stopped", 0, "stopped on request; start it again to go on")
        return 0

    def loop(self) -> None:
        while True:
            start = time.monotonic()
            if not self.step():
                # A large folder takes longer to look through, and is looked at less often.
                pause = 4 * (time.monotonic() - start)
                time.sleep(max(SHORTEST_PAUSE_SECONDS, min(pause, LONGEST_PAUSE_SECONDS)))

    def step(self) -> bool:
        """Look for new slides, and score one group of them. Return whether there was any work."""
        try:
            self.arrivals.look()
            whole = [ReadySlide(*pair) for pair in self.arrivals.ready(self.settle)]
            ready = self.without_finished(whole)
        except (UserError, OSError) as error:
            self.note_trouble(str(error))
            return False
        self.note_trouble("")

        ready.sort(key=lambda slide: slide.entry.slide_id in self.suspects)
        trusted = [slide for slide in ready[:GROUP_SIZE] if slide.entry.slide_id not in self.suspects]
        group = trusted or ready[:1]
        self.queue = [slide.entry.slide_id for slide in ready[len(group) :]]
        return bool(group) and self.score(group)

    def note_trouble(self, trouble: str) -> None:
        """Show why the folder cannot be read, and say it only when it changes."""
        if trouble and trouble != self.trouble:
            say(trouble)
        self.trouble = trouble

    def without_finished(self, ready: list[ReadySlide]) -> list[ReadySlide]:
        """Return the slides that need scoring, and mark the others as taken. After a restart, those are nearly all."""
        new = [slide for slide in ready if slide.entry.slide_id not in self.queue]
        if new and self.answers:
            recorder = self.batch.recorder_for(self.out)
            for arrival, entry in new:
                if entry.slide_id in recorder.folder.listed:
                    work = recorder.plan(entry)
                    arrival.taken = work.is_up_to_date or is_remnant(arrival, work.earlier.values())
        for arrival, entry in new:
            if entry.slide_id in self.given_up:
                arrival.taken = True
                self.refused[entry.slide_id] = GIVEN_UP
        return [slide for slide in ready if not slide.arrival.taken]

    def score(self, group: list[ReadySlide]) -> bool:
        """Score a group of slides. Return False if the results folder is in use, so that they must wait."""
        self.start_on([slide.entry.slide_id for slide in group])
        try:
            self.predict([slide.entry for slide in group])
        except Busy:  # The viewer is saving a correction.
            self.scoring = []
            return False
        except UserError as error:
            if len(group) > 1:  # One slide's refusal must not hold up the others.
                had_turns = [self.score([slide]) for slide in group]
                return any(had_turns)
            self.refuse(group[0], error)
        else:
            for slide in group:
                slide.arrival.taken = True
        self.suspects = self.suspects - set(self.scoring)
        self.start_on([])
        return True

    def start_on(self, slide_ids: list[str]) -> None:
        self.scoring = slide_ids
        self.quiet_since = now()
        self.report()

    def predict(self, entries: Sequence[SlideEntry]) -> None:
        scans = {entry.slide_id: entry.scan for entry in entries}
        with self.batch.writing(entries, self.out):
            for answer in self.batch.answers(entries):
                self.refused.pop(answer.slide_id, None)
                if answer.status != Status.FAILED:
                    self.arrivals.scans[answer.slide_id.casefold()] = scans[answer.slide_id]
                say(answer_line(answer))
        self.answers = self.batch.listed_answers

    def refuse(self, slide: ReadySlide, error: UserError) -> None:
        slide_id = slide.entry.slide_id
        if self.refused.get(slide_id) != str(error):
            say(f"{slide_id}: not scored, and tried again each minute: {error}")
        self.refused[slide_id] = str(error)
        slide.arrival.quiet_since = time.monotonic() + RETRY_SECONDS

    @property
    def source_names(self) -> str:
        return ", ".join(map(str, self.sources()))

    def report(self, status: str = "running", exit_status: int | None = None, message: str = "") -> None:
        """Write status.json. The heartbeat's thread calls this too, so it copies what the service may be changing."""
        with self.status_lock:
            untaken = [arrival.entry.slide_id for arrival in list(self.arrivals.known.values()) if not arrival.taken]
            accounted_for = {*self.queue, *self.scoring, *self.refused, *(answer.slide_id for answer in self.answers)}
            failures = failures_in(self.answers)
            for slide_id, reason in list(self.refused.items()):
                failures.append(Failure(slide_id=slide_id, model="", reason=reason))
            write_status(
                self.out,
                status,
                exit_status,
                message or self.trouble or f"watching {self.source_names}",
                heartbeat=now(),
                scoring=self.scoring,
                since=self.quiet_since,
                queued=len(self.queue),
                queue=self.queue[:MAX_LISTED],
                arriving=[slide_id for slide_id in untaken if slide_id not in accounted_for][:MAX_LISTED],
                rows=count_statuses(self.answers),
                failed=len({failure["slide_id"] for failure in failures}),
                failures=failures[-MAX_LISTED:],
                suspects=sorted(self.suspects),
                given_up=sorted(self.given_up),
                engines=self.batch.engines,
            )


def recorded_scans(folder: ResultsFolder) -> dict[str, tuple[str, str | None]]:
    """Return the path and the scan of each slide that has results. A slide that failed has no scan."""
    scans = {}
    for slide_id in dict.fromkeys([*folder.listed, *folder.recorded_slide_ids]):
        if record := next(iter(folder.records(slide_id).values()), None):
            scans[slide_id] = (record.slide_path, None if record.answer.status == Status.FAILED else record.scan)
    return scans


def is_remnant(arrival: Arrival, earlier: Iterable[Record]) -> bool:
    """Return whether this is what is left of a scored DICOM series, whose files are being cleared away."""
    entry = arrival.entry
    records = list(earlier)
    if entry.mpp or not is_dicom(entry.slide):
        return False
    scales = [record.answer.mpp for record in records if record.answer.status != Status.FAILED and record.answer.mpp]
    if not scales or all(record.scan != entry.scan for record in records):
        return False
    if arrival.unfinished:
        return True
    try:
        has_lost_finest_level = entry.survey().slide.mpp > 1.1 * min(scales)
    except (SlideError, NoCall):
        return True
    return has_lost_finest_level
