"""`--watch`: the models stay loaded, and each slide is scored once it has arrived."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai_apps.base.errors import Status, UserError, explain, is_disk_full, user_error_in
from monai_apps.base.parallel import stopped_by_signals
from monai_apps.base.progress import say, waiting
from monai_apps.cohort.arrivals import Arrival, Arrivals
from monai_apps.output.ownership import locked
from monai_apps.output.partials import running_in
from monai_apps.output.status import read_status, write_status
from monai_apps.pipeline.batch import Batch, answers_in
from monai_apps.pipeline.service_status import Failure, count_statuses, failures_in, heartbeat, now
from monai_apps.reports.slide.summary import answer_line
from monai_apps.results.folder import listed_answers
from monai_apps.runtime import ranks

WATCH_LOCK = ".melapath.watching"
SETTLE_SECONDS = 2.0
SHORTEST_PAUSE_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 10
RETRY_SECONDS = 60
DISK_RETRY_SECONDS = 5
CATCHING_UP_SECONDS = 1
"""After a restart, finished slides are checked for this long at a time, so that new ones need not wait for them all."""
GROUP_SIZE = 4
"""While one slide of a group is scored, the next is surveyed. The tables are written after each group."""
MAX_LISTED = 100
GIVEN_UP = "the service ended twice while it scored this slide; run melapath predict on it to see why"
DISK_FULL = "the disk is full. Make room, and the waiting slides are scored"


class Watcher:
    """The service. `sources` returns the folders or manifests to watch, and `options` are for reading them."""

    def __init__(
        self, batch: Batch, sources: Callable[[], Sequence[Path]], out: Path, settle: float | None, **options: Any
    ) -> None:
        if ranks.launched_count() > 1:
            raise UserError(
                "--watch runs in one process", "start one for each GPU, with --device and folders of its own"
            )
        self.batch = batch
        self.runner = batch.runner_for(out)
        self.sources = sources
        self.out = out
        self.settle = SETTLE_SECONDS if settle is None else settle
        latest = [history.latest for history in self.runner.folder.listed.values()]
        self.arrivals = Arrivals(sources, out, [Path(record.slide_path) for record in latest if record], **options)
        self.tables_may_lag = bool(latest)
        """Whether a kill or a full disk may have kept recorded slides out of the tables."""
        self.paused_until = 0.0

        # What status.json shows.
        self.queue: list[str] = []
        self.scoring: list[str] = []
        self.scoring_scans: list[str] = []
        self.quiet_since = now()
        self.unlisted_failures: dict[str, list[Failure]] = {}
        """By the slides' ids: refusals, and failures that left an earlier answer in the tables."""
        self.trouble = ""
        self.cannot_write = ""
        self.status_lock = threading.Lock()
        self.count_rows()

        # A slide that was being scored when the last run died may have killed it. It waits for the others, and goes
        # alone. If the service then dies on it again, it is given up.
        last_status = read_status(out)
        interrupted = set(last_status.get("scoring_scans", []))
        suspected_before = set(last_status.get("suspects", []))
        self.suspects = suspected_before | interrupted
        self.given_up = set(last_status.get("given_up", [])) | (suspected_before & interrupted)

    def run(self) -> int:
        """Score slides until a signal stops the service, and return the exit status."""
        self.out.mkdir(parents=True, exist_ok=True)
        with locked(self.out, WATCH_LOCK), running_in(self.out):
            try:
                with stopped_by_signals(), heartbeat(self.report), waiting():
                    say(f"Watching {self.source_names}. Results and status.json are in {self.out}")
                    self.loop()
            except Exception as error:
                message, exit_status = explain(error) or (f"error: {error!r}", 1)
                with suppress(UserError):
                    self.report("failed", exit_status, message)
                raise
            self.scoring = []
            self.scoring_scans = []
            self.report("stopped", 0, "stopped on request; start it again to go on")
        return 0

    def loop(self) -> None:
        while True:
            start = time.monotonic()
            if not self.step():
                # A slow disk takes longer to look through, and is looked at less often.
                pause = 4 * (time.monotonic() - start)
                time.sleep(max(SHORTEST_PAUSE_SECONDS, min(pause, LONGEST_PAUSE_SECONDS)))

    def step(self) -> bool:
        """Look for new slides, and score one group of them. Return whether there was any work."""
        try:
            self.arrivals.look()
            group = self.next_group()
        except (UserError, OSError) as error:
            self.trouble = said_once(DISK_FULL if is_disk_full(error) else str(error), self.trouble)
            return False
        self.trouble = ""
        if time.monotonic() < self.paused_until:
            self.queue = [*ids_of(group), *self.queue]
            return False
        if group or self.tables_may_lag:
            return self.score(group)
        return bool(self.queue)

    def next_group(self) -> list[Arrival]:
        """Return the slides to score next. Those that are finished already are taken on the way."""
        settled = self.arrivals.settled(self.settle)
        folder = self.runner.folder
        if settled:
            folder.read_if_changed()
        settled.sort(key=lambda slide: (self.is_suspect(slide), slide.entry.slide_id in folder.listed))
        deadline = time.monotonic() + CATCHING_UP_SECONDS
        group: list[Arrival] = []
        self.queue = []
        for place, arrival in enumerate(settled):
            slide_id = arrival.entry.slide_id
            must_go_alone = any(map(self.is_suspect, [arrival, *group]))
            if len(group) == GROUP_SIZE or (group and must_go_alone) or time.monotonic() > deadline:
                self.queue = ids_of(settled[place:])
                break
            if self.runner.is_up_to_date(arrival.entry):
                self.arrivals.take(arrival)
                self.suspects = self.suspects - {scan_name(arrival)}
            elif scan_name(arrival) in self.given_up:
                self.arrivals.take(arrival)
                self.unlisted_failures[slide_id] = [Failure(slide_id=slide_id, model="", reason=GIVEN_UP)]
            elif arrival.is_whole():
                group.append(arrival)
        return group

    def score(self, group: list[Arrival]) -> bool:
        """Score a group of slides. Return False if the results cannot be written, so that they must wait."""
        self.start_on(group)
        try:
            self.predict(group)
        except (OSError, UserError) as error:
            if isinstance(error, OSError) or is_disk_full(error) or not group:
                self.wait_for_disk(error, group)
                return False
            if len(group) > 1:  # One slide's refusal must not hold up the others.
                return all(self.score([arrival]) for arrival in group)
            self.refuse(group[0], error)
        self.suspects = self.suspects - set(self.scoring_scans)
        self.start_on([])
        return True

    def is_suspect(self, arrival: Arrival) -> bool:
        return bool(self.suspects) and scan_name(arrival) in self.suspects

    def start_on(self, group: Sequence[Arrival]) -> None:
        self.scoring = ids_of(group)
        self.scoring_scans = [scan_name(arrival) for arrival in group]
        self.quiet_since = now()
        self.report()

    def predict(self, group: Sequence[Arrival]) -> None:
        slides = self.runner.run([arrival.entry for arrival in group])
        self.tables_may_lag = False
        self.cannot_write = ""
        for arrival, records in zip(group, slides, strict=True):
            self.arrivals.take(arrival)
            history = self.runner.folder.history(records[0].slide_id)
            failed = [
                record for record in records if record.status == Status.FAILED and history.result_of(record.model)
            ]
            self.unlisted_failures.pop(arrival.entry.slide_id, None)
            if failed:
                self.unlisted_failures[arrival.entry.slide_id] = failures_in(answers_in([failed]))
        for answer in answers_in(slides):
            say(answer_line(answer))
        self.count_rows()

    def count_rows(self) -> None:
        answers = listed_answers(self.runner.folder)
        self.rows = count_statuses(answers)
        self.listed_failures = failures_in(answers)

    def wait_for_disk(self, error: Exception, group: list[Arrival]) -> None:
        """No slide is to blame if the results cannot be written. They all wait, and are tried again."""
        reason = DISK_FULL if is_disk_full(error) else f"the results cannot be written: {user_error_in(error) or error}"
        self.cannot_write = said_once(reason, self.cannot_write)
        self.tables_may_lag = True
        self.paused_until = time.monotonic() + DISK_RETRY_SECONDS
        self.queue = [*ids_of(group), *self.queue]
        self.start_on([])

    def refuse(self, arrival: Arrival, error: UserError) -> None:
        slide_id = arrival.entry.slide_id
        failures = [Failure(slide_id=slide_id, model="", reason=str(error))]
        if self.unlisted_failures.get(slide_id) != failures:
            say(f"{slide_id}: not scored, and tried again each minute: {error}")
        self.unlisted_failures[slide_id] = failures
        arrival.quiet_since = time.monotonic() + RETRY_SECONDS

    @property
    def source_names(self) -> str:
        return ", ".join(map(str, self.sources()))

    def report(self, status: str = "running", exit_status: int | None = None, message: str = "") -> None:
        """Write status.json. The heartbeat's thread calls this too, so it copies what the service may be changing."""
        with self.status_lock, suppress(OSError):  # A heartbeat that stops says as much.
            unlisted = dict(self.unlisted_failures)
            failures = [*self.listed_failures, *(failure for slide in unlisted.values() for failure in slide)]
            accounted_for = {*self.queue, *self.scoring, *unlisted}
            untaken = ids_of(list(self.arrivals.untaken))
            write_status(
                self.out,
                status,
                exit_status,
                message or self.cannot_write or self.trouble or f"watching {self.source_names}",
                heartbeat=now(),
                waiting=bool(self.cannot_write or self.trouble),
                scoring=self.scoring,
                scoring_scans=self.scoring_scans,
                since=self.quiet_since,
                queued=len(self.queue),
                queue=self.queue[:MAX_LISTED],
                arriving=[slide_id for slide_id in untaken if slide_id not in accounted_for][:MAX_LISTED],
                rows=self.rows,
                failed=len({failure["slide_id"] for failure in failures}),
                failures=failures[-MAX_LISTED:],
                suspects=sorted(self.suspects),
                given_up=sorted(self.given_up),
                engines=self.batch.engines,
            )


def ids_of(arrivals: Sequence[Arrival]) -> list[str]:
    return [arrival.entry.slide_id for arrival in arrivals]


def scan_name(arrival: Arrival) -> str:
    """Return what stands for a suspect. Its id alone would not do, since a later scan may have the same."""
    return f"{arrival.entry.slide_id} {arrival.entry.scan}"


def said_once(trouble: str, last_trouble: str) -> str:
    """Say what holds the service up, unless it was said last time, and return it."""
    if trouble != last_trouble:
        say(trouble)
    return trouble
