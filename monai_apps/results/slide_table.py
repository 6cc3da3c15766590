"""A table of slides that grows from run to run, as those of `tiles`, `nuclei`, `explain` and `overlap` do."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.base.errors import Status
from monai_apps.base.progress import say
from monai_apps.cohort.entry import SlideEntry
from monai_apps.output.files import unescape, write_csv

TEXT_COLUMNS = ("slide_id", "patient", "model", "reason", "scan", "call")


class SlideTable:
    """A table on disk, to which a run adds its own rows."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.rows = pd.DataFrame(columns=list(columns))
        """The rows of earlier runs that still stand."""
        if not path.is_file():
            return
        as_text = dict.fromkeys(TEXT_COLUMNS, unescape)
        earlier = pd.read_csv(path, converters=as_text, keep_default_na=False, na_values="")
        if set(earlier) <= set(columns):
            self.rows = earlier.reindex(columns=list(columns))
        else:
            say(f"{path} is another command's table, and is replaced")

    def without_archived(self, entries: Sequence[SlideEntry]) -> list[SlideEntry]:
        """Return the entries to work on. A finished slide whose file is gone cannot be done again, so its rows stay."""
        finished = set(self.rows.slide_id[self.rows.status != Status.FAILED])
        present = []
        for entry in entries:
            if entry.slide_id in finished and not entry.slide.exists():
                say(f"{entry.slide_id}: failed: {entry.slide}: no such file; check the path. Its earlier results stay")
            else:
                present.append(entry)
        return present

    def withdraw(self, is_outdated: pd.Series | np.ndarray) -> None:
        """Remove rows before their files change, so that a killed run leaves no row that contradicts its files."""
        if is_outdated.any():
            self.rows = self.rows[~is_outdated]
            self.write(self.rows[:0])

    def joined(self, new_rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that still stand, followed by the new ones."""
        parts = [self.rows.astype(object), new_rows.astype(object)]
        return pd.concat(parts, ignore_index=True).infer_objects().convert_dtypes()

    def write(self, new_rows: pd.DataFrame) -> None:
        write_csv(self.path, self.joined(new_rows))
