"""A command changes only what melapath wrote, and none of its own inputs.

Each command claims its output folder, and names what it may write there. Each write and removal then goes through
`replacing` or `discard`, which keep the folder's ledger. This needs only the standard library until it locks, so that
the packaged app can report a broken install.
"""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from monai_apps.base.digests import digest, sampled_digest
from monai_apps.base.errors import Busy, UserError, listed
from monai_apps.output.release_files import written_by_release

LOCK_NAME = ".melapath.lock"
LEDGER_NAME = ".melapath.written"
PARTIAL_PREFIX = ".partial-"


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a link inside the folder must stay inside it)


class Output:
    """A folder that is being written. `inputs` are files, or folders that count with all that they hold."""

    def __init__(self, folder: Path, inputs: Iterable[Path]) -> None:
        self.folder = folder
        self.root = absolute(folder)
        self.given_inputs = list(inputs)
        self.adopted: list[Path] = []
        self.ledger = self.read_ledger()

    @cached_property
    def inputs(self) -> set[Path]:
        return {path.resolve() for path in self.given_inputs}

    def read_ledger(self) -> dict[str, set[str]]:
        """The contents that melapath has put at each place. Both are digests, since places name slides."""
        ledger = defaultdict(set)
        for file in self.root.glob(f"{LEDGER_NAME}*"):
            for line in file.read_text(encoding="ascii", errors="replace").splitlines():
                place, _, content = line.partition(" ")
                ledger[place].add(content)
        return ledger

    def place(self, path: Path) -> str:
        return digest(absolute(path).relative_to(self.root).as_posix())

    def record(self, path: Path, source: Path) -> None:
        place, content = self.place(path), sampled_digest(source)
        if content not in self.ledger[place]:
            self.ledger[place].add(content)
            # One for each of torchrun's ranks, since appending is not atomic on a shared disk.
            with (self.root / f"{LEDGER_NAME}{os.environ.get('RANK', '')}").open("a", encoding="ascii") as file:
                file.write(f"\n{place} {content}")

    def lists(self, path: Path) -> bool:
        return bool(self.ledger.get(self.place(path)))

    def objection(self, path: Path) -> str:
        """Why `path` may not be replaced or removed, if there is a reason."""
        if not os.path.lexists(path):
            return ""
        real = path.resolve()
        if not self.inputs.isdisjoint([real, *real.parents]):
            return "this command reads it"
        if not path.is_file():
            return "it is a folder, or a broken link"
        if contents := self.ledger.get(self.place(path)):
            return "" if sampled_digest(path) in contents else "it has been changed since melapath wrote it"
        return "" if written_by_release(path, self.lists) else "melapath did not write it"

    def existing(self, patterns: Iterable[str]) -> Iterator[Path]:
        """What the patterns name, and any file that stands where they need a folder."""
        by_folder = defaultdict(list)
        for pattern in patterns:
            by_folder[pattern.rpartition("/")[0]].append(pattern)
        for folder, own in by_folder.items():
            if folder and not self.glob(f"{folder}/"):
                steps = [Path(folder), *Path(folder).parents[:-1]]
                yield from (path for step in steps for path in self.glob(step.as_posix()) if not path.is_dir())
                continue
            for pattern in own:
                yield from (path for path in self.glob(pattern) if not (pattern.endswith("**") and path.is_dir()))

    def glob(self, pattern: str) -> list[Path]:
        """Unlike `Path.glob`, without hidden files. Python's own bytecode is passed over too."""
        names = glob.glob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207
        return [self.folder / name for name in sorted(names) if "__pycache__/" not in name]

    def check(self, patterns: Iterable[str]) -> None:
        problems = []
        for path in dict.fromkeys(self.existing(patterns)):
            if objection := self.objection(path):
                problems.append(refusal(path, objection))
            elif not self.lists(path):
                self.adopted.append(path)
        if problems:
            raise UserError(listed(problems))

    def reserve(self, patterns: Iterable[str]) -> None:
        """Refuse now if any file that the patterns name is not this command's to replace."""
        self.check(patterns)
        self.adopt()

    def adopt(self) -> None:
        """Enter a release's files in the ledger. One may be known only by a neighbour that this run will replace."""
        while self.adopted:
            self.record(path := self.adopted.pop(), path)


def refusal(path: Path, objection: str) -> str:
    return f"{path} would be overwritten, and {objection}; move it away, or choose another output folder"


open_outputs: list[Output] = []


def output_of(path: Path) -> Output | None:
    """The innermost: an experiment's folder holds those of its trainings."""
    place = absolute(path)
    holding = [output for output in open_outputs if place.is_relative_to(output.root)]
    return max(reversed(holding), key=lambda output: len(output.root.parts), default=None)


def require_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *absolute(folder).parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, and the output needs a folder; choose another output folder")


@contextmanager
def locked(folder: Path, name: str = LOCK_NAME) -> Iterator[None]:
    """The system drops the lock if this process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / name, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise Busy(f"{folder}: another run is writing here; wait for it, or choose another folder") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claim(folder: Path, writes: Iterable[str] = (), inputs: Iterable[Path] = (), lock: bool = True) -> Iterator[Output]:
    """Refuse before any work if a file that `writes` names, as glob patterns, must stay; then keep other runs out."""
    require_folder(folder)
    outer = [path for output in open_outputs for path in output.given_inputs]
    output = Output(folder, [*outer, *inputs])
    output.check(writes)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if lock:
                stack.enter_context(locked(folder))
        except OSError as error:
            raise UserError(f"{folder}: cannot write here ({error.strerror}); choose another folder") from error
        output.adopt()
        open_outputs.append(output)
        stack.callback(open_outputs.remove, output)
        yield output


def in_folders(folders: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """For `claim`: the patterns in each folder. A folder's name is a user's text, and no pattern."""
    patterns = list(patterns)
    return [f"{glob.escape(folder)}/{pattern}" for folder in folders for pattern in patterns]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` only if the block ends well."""
    output = output_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield partial
        if output:
            if objection := output.objection(path):  # It has appeared, or been edited, since the claim.
                raise UserError(refusal(path, objection))
            output.record(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def discard(paths: Iterable[Path]) -> None:
    """Remove those that are melapath's and no input, and the folders that this leaves empty."""
    owned = [(path, output) for path in paths if path.is_file() and (output := output_of(path))]
    for path, output in [(path, output) for path, output in owned if not output.objection(path)]:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in absolute(path).relative_to(output.root).parents[:-1]:
                (output.root / folder).rmdir()


def discard_matching(folder: Path, patterns: Iterable[str]) -> None:
    discard([path for pattern in patterns for path in folder.glob(pattern)])
