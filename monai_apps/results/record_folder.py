"""The records of an output folder, in which several runs may be at work, on several machines.

    .records/<slide_id>/0001-<process>.json     what one run added for that slide; it is never written again
    .records/<slide_id>/<digest>/<outline>      a copy of an outline that the slide was given
    .records/.<command>.json                    the order of the command's rows, and the digest of its table

Slides that were given the same id share a folder there, and with it a lock.
"""

import json
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from monai_apps.base.digests import DIGEST_LENGTH, file_digest, file_version, sampled_digest
from monai_apps.base.errors import UserError
from monai_apps.cohort.identity import id_as_given
from monai_apps.output.ownership import locked
from monai_apps.output.partials import has_other_runs, process_name, writing_whole
from monai_apps.results.history import History
from monai_apps.results.record import Record

RECORDS = ".records"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What one command keeps in an output folder, besides the records."""

    command: str
    table: str
    """Its main table, which has a row for each slide."""
    convert: Callable[[Path, Container[str]], list[Record]]
    """Returns records for the slides that a release stored in a folder, but for those with the given ids."""
    slide_places: tuple[str, ...] = ("{}",)
    """Where a slide's files may lie, with {} for its id."""
    trusts_names: bool = True
    """Whether a release's row that does not say which scan it is of counts as that of any slide with its id."""


def key_of(slide_id: str) -> str:
    """Return the name of a slide's folder of records. Ids that differ only in case would share their files on macOS."""
    return id_as_given(slide_id).lower()


class RecordFolder:
    """The records in memory, as one command sees them. Reading a folder changes nothing in it."""

    def __init__(self, out: Path, layout: Layout) -> None:
        self.out = out
        self.root = out / RECORDS
        self.layout = layout
        self.lock = threading.RLock()
        self.files: dict[str, dict[str, list[Record]]] = {}
        """The records in each file, by the folder's key and the file's name."""
        self.histories: dict[str, dict[tuple[str, str], History]] = {}
        """By the folder's key, and by the command and the slide's id."""
        self.listed: dict[str, History] = {}
        """This command's slides, in the order of its tables."""
        self.ids_by_scan: dict[str, set[str]] = defaultdict(set)
        self.converted: dict[str, list[Record]] = {}
        """A release's results that have yet to be saved as records, by the folder's key."""
        self.deleted: list[str] = []
        self.version: object = None
        self.read()

    # Reading.

    def read(self) -> None:
        """Take in all that has changed on disk."""
        with self.lock:
            self.version = self.version_on_disk()
            order, table_digest = self.read_order()
            self.converted = {}
            for key in {*self.histories, *visible_names(self.root)}:
                self.read_key(key)
            # A table that melapath did not write last is a release's, or an earlier one that has been put back.
            if table_digest is None or table_digest != self.table_digest():
                for record in self.layout.convert(self.out, self.listed):
                    self.converted.setdefault(key_of(record.slide_id), []).append(record)
                    order.append(record.slide_id)
                for key in self.converted:
                    self.index(key)
            self.put_in_order(order)
            self.hide_deleted()

    def read_if_changed(self) -> None:
        """Read the folder again if another run has written its tables, or a person has removed them."""
        if self.version != self.version_on_disk():
            self.read()

    def read_slide(self, slide_id: str) -> None:
        """Take in what has changed for one slide and its namesakes."""
        with self.lock:
            self.read_key(key_of(slide_id))

    def read_key(self, key: str) -> None:
        folder = self.root / key
        known = self.files.get(key, {})
        names = sorted(name for name in visible_names(folder) if name.endswith(".json"))
        self.files[key] = {name: known.get(name) or read_records(folder / name) for name in names}
        self.index(key)

    def index(self, key: str) -> None:
        """Sort a folder's records into histories. One that has not changed stays the same object."""
        records = defaultdict(list)
        for file in self.files.get(key, {}).values():
            for record in file:
                records[record.command, record.slide_id].append(record)
        stored = set(records)
        for record in self.converted.get(key, []):
            if (record.command, record.slide_id) not in stored:
                records[record.command, record.slide_id].append(record)

        before = self.histories.get(key, {})
        histories = self.histories[key] = {}
        for (command, slide_id), slide_records in records.items():
            history = before.get((command, slide_id))
            if history is None or history.records != tuple(slide_records):
                history = History(slide_id, slide_records)
            histories[command, slide_id] = history
            if command == self.layout.command:
                self.listed[slide_id] = history
            if history.latest and history.latest.scan:
                self.ids_by_scan[history.latest.scan].add(slide_id)
        for command, slide_id in before.keys() - histories.keys():
            if command == self.layout.command:
                self.listed.pop(slide_id, None)

    def hide_deleted(self) -> None:
        """Leave out the slides that a person has deleted: their files are gone, and so is the table."""
        self.deleted = []
        if (self.out / self.layout.table).exists() or has_other_runs(self.out):
            return
        for slide_id in list(self.listed):
            if not any((self.out / place.format(slide_id)).exists() for place in self.layout.slide_places):
                self.deleted.append(slide_id)
                del self.listed[slide_id]
                del self.histories[key_of(slide_id)][self.layout.command, slide_id]

    # The order of the rows.

    @property
    def order_file(self) -> Path:
        return self.root / f".{self.layout.command}.json"

    def version_on_disk(self) -> object:
        return file_version(self.order_file), file_version(self.out / self.layout.table)

    def table_digest(self) -> str | None:
        table = self.out / self.layout.table
        return sampled_digest(table) if table.is_file() else None

    def read_order(self) -> tuple[list[str], str | None]:
        """Return the slides' ids as the table last had them, and that table's digest."""
        with suppress(FileNotFoundError, ValueError):
            stored = json.loads(self.order_file.read_bytes())
            return stored["slides"], stored["table"]
        return [], None

    def put_in_order(self, slide_ids: Iterable[str]) -> None:
        """List these slides first, and then any others by their age."""
        ordered = {slide_id: self.listed[slide_id] for slide_id in slide_ids if slide_id in self.listed}
        self.in_table = list(ordered)
        others = [self.listed[slide_id] for slide_id in self.listed.keys() - ordered.keys()]
        others.sort(key=lambda history: (history.records[0].time, history.slide_id))
        self.listed = ordered | {history.slide_id: history for history in others}

    # Looking a slide up.

    def history(self, slide_id: str) -> History:
        return self.listed.get(slide_id) or History(slide_id)

    def of_all_commands(self, slide_id: str) -> list[History]:
        histories = self.histories.get(key_of(slide_id), {})
        return [history for history in histories.values() if history.slide_id == slide_id]

    def namesakes(self, slide_id: str) -> dict[str, Record]:
        """Return each slide that was given this id, with the record that tells which scan it is.

        Several commands may share a folder. A result counts before a failure, and this command's before another's.
        """
        ranked = []
        for (command, _), history in self.histories.get(key_of(slide_id), {}).items():
            if record := history.latest:
                ranked.append(((record.is_result, command == self.layout.command, record.time), record))
        return {record.slide_id: record for _, record in sorted(ranked, key=lambda pair: pair[0])}

    def results_for_scan(self, scan: str | None) -> list[Record]:
        """Return the latest result of each slide that is this scan, under any id, from the oldest to the newest."""
        with self.lock:
            slide_ids = self.ids_by_scan.get(scan or "", ())
            latest = [history.latest for slide_id in slide_ids for history in self.of_all_commands(slide_id)]
        results = [record for record in latest if record and record.is_result and record.scan == scan]
        return sorted(results, key=lambda record: (record.time, record.slide_id))

    # Writing.

    def slide_lock(self, slide_id: str) -> AbstractContextManager[None]:
        """Return the lock on a slide and its namesakes. It raises `Busy` if another run is working on one of them."""
        return locked(self.root / key_of(slide_id))

    def tables_lock(self) -> AbstractContextManager[None]:
        return locked(self.root, wait=True)

    @contextmanager
    def adding(self, records: Sequence[Record]) -> Iterator[None]:
        """Write one slide's records. They come into force together, at the end of the block."""
        key = key_of(records[0].slide_id)
        number = 1 + max((int(name.partition("-")[0]) for name in self.files.get(key, {})), default=0)
        with writing_whole(self.root / key / f"{number:06}-{process_name()}.json") as partial:
            with partial.open("w", encoding="utf-8") as file:
                file.write(json.dumps([record.to_stored() for record in records]))
                file.flush()
                os.fsync(file.fileno())
            yield
        self.read_slide(records[0].slide_id)

    def add(self, records: Sequence[Record]) -> None:
        """Write one slide's records, where no other file has to change together with them."""
        with self.adding(records):
            pass

    def keep_outline(self, slide_id: str, outline: Path) -> str:
        """Keep a copy of an outline beside a slide's records, and return its path within the output folder."""
        copy = self.root / key_of(slide_id) / file_digest(outline)[:DIGEST_LENGTH] / outline.name
        if not copy.is_file():
            with writing_whole(copy) as partial:
                shutil.copyfile(outline, partial)
        return copy.relative_to(self.out).as_posix()

    def remove(self, slide_id: str) -> None:
        """Remove this command's records of a slide that has only failed, or that a person has deleted."""
        key = key_of(slide_id)
        for name, records in self.files.get(key, {}).items():
            if (records[0].command, records[0].slide_id) == (self.layout.command, slide_id):
                (self.root / key / name).unlink(missing_ok=True)
        self.read_slide(slide_id)
        if not self.files[key]:
            for copies in (self.root / key).glob("*/"):
                shutil.rmtree(copies, ignore_errors=True)

    def save_what_was_found(self) -> None:
        """Save a release's results as records, and remove the records of the slides that a person has deleted."""
        if not self.converted and not self.deleted:
            return
        with self.tables_lock():
            while self.deleted:
                self.remove(self.deleted.pop())
            for key in list(self.converted):
                by_slide = defaultdict(list)
                for record in self.converted.pop(key):
                    by_slide[record.slide_id].append(record)
                self.read_key(key)  # Another run may have saved them since they were read.
                for slide_id, records in by_slide.items():
                    if slide_id not in self.listed:
                        self.add(records)

    @contextmanager
    def writing_tables(self, slide_ids: Iterable[str]) -> Iterator[None]:
        """Bring `listed` up to date, for the block to write the tables from. New slides follow in the given order."""
        with self.tables_lock():
            self.read_if_changed()
            self.put_in_order([*self.in_table, *slide_ids])
            yield
            self.in_table = list(self.listed)
            with writing_whole(self.order_file) as partial:
                partial.write_text(json.dumps({"slides": self.in_table, "table": self.table_digest()}))
            self.version = self.version_on_disk()


def visible_names(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208 (there are thousands)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_records(path: Path) -> list[Record]:
    try:
        return [Record.from_stored(stored) for stored in json.loads(path.read_bytes())]
    except FileNotFoundError:  # Another run has just removed it.
        return []
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged", "delete that file, and run the command on its slide again") from error
