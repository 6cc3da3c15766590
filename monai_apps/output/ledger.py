"""The ledger: the list, in an output folder, of the files that melapath wrote there."""

import os
import threading
from collections import defaultdict
from pathlib import Path

from monai_apps.base.digests import digest, sampled_digest
from monai_apps.output.conversion import files_of_old_folder

LEDGER_NAME = ".melapath.written"
COMPLETE = "complete"
"""The line which says that the folder has been converted, so that any file which is not listed is a stranger's."""


def absolute(path: Path) -> Path:
    """Return the absolute path without following links, since a link inside the folder must stay inside it."""
    return Path(os.path.abspath(path))  # noqa: PTH100


class Ledger:
    """The contents that melapath has put at each place in a folder.

    Each line holds a place and a content. Both are digests, since a place may name a slide. Lines are only ever added.
    """

    def __init__(self, folder: Path) -> None:
        self.root = absolute(folder)
        self.contents: dict[str, set[str]] = defaultdict(set)
        self.unsaved_lines: list[str] = []
        self.saving = threading.Lock()
        self.read()
        if COMPLETE not in self.contents:
            self.convert()

    def read(self) -> None:
        """Take in the lines that are on disk, including those that another process has added since the last call."""
        for file in self.root.glob(f"{LEDGER_NAME}*"):
            for line in file.read_text(encoding="ascii", errors="replace").splitlines():
                place, _, content = line.partition(" ")
                self.contents[place].add(content)

    def convert(self) -> None:
        """Enter the files that a release wrote here without listing them.

        They are saved with the first change to the folder, so that a refused command changes nothing.
        """
        for path in files_of_old_folder(self.root, is_listed=self.lists):
            self.enter(path, source=path)
        self.unsaved_lines.append(COMPLETE)

    def place_of(self, path: Path) -> str:
        return digest(absolute(path).relative_to(self.root).as_posix())

    def lists(self, path: Path) -> bool:
        """Return whether melapath has ever written a file at this path."""
        return self.place_of(path) in self.contents

    def is_unchanged(self, path: Path) -> bool:
        """Return whether the file holds something that melapath wrote there."""
        return self.lists(path) and sampled_digest(path) in self.contents[self.place_of(path)]

    def enter(self, path: Path, source: Path) -> None:
        """Note that `path` holds, or is about to hold, the content of `source`."""
        place = self.place_of(path)
        content = sampled_digest(source)
        with self.saving:
            if content not in self.contents[place]:
                self.contents[place].add(content)
                self.unsaved_lines.append(f"{place} {content}")

    def save(self) -> None:
        """Append the new lines to the ledger's file."""
        with self.saving:
            if not self.unsaved_lines:
                return
            # Each of torchrun's ranks has a file, since appending is not atomic on a shared disk.
            rank = os.environ.get("RANK", "")
            with (self.root / f"{LEDGER_NAME}{rank}").open("a", encoding="ascii") as file:
                file.write("".join(f"\n{line}" for line in self.unsaved_lines))
            self.unsaved_lines.clear()
