"""A table of slides that grows from run to run, as those of `tiles`, `nuclei`, `explain` and `overlap` do."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.base.errors import SlideError
from monai_apps.base.progress import say
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.output.files import unescape, write_csv

TEXT = ("slide_id", "patient", "model", "reason", "scan", "call")


class SlideTable:
    """`rows` are those of earlier runs that still stand."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.rows = pd.DataFrame(columns=list(columns))
        if path.is_file():
            earlier = pd.read_csv(path, converters=dict.fromkeys(TEXT, unescape), keep_default_na=False, na_values="")
            if set(earlier) <= set(columns):
                self.rows = earlier.reindex(columns=list(columns))
            else:
                say(f"{path} is another command's table, and is replaced")

    def without_archived(self, entries: Sequence[SlideEntry]) -> list[SlideEntry]:
        """A slide whose file is gone cannot be done again, so what it has stays."""
        done = set(self.rows.slide_id[self.rows.status != SlideError.status])
        archived = {entry.slide_id for entry in entries if entry.slide_id in done and not entry.slide.exists()}
        for entry in (entry for entry in entries if entry.slide_id in archived):
            say(f"{entry.slide_id}: failed: {entry.slide}: no such file; check the path. Its earlier results stay")
        return [entry for entry in entries if entry.slide_id not in archived]

    def withdraw(self, outdated: pd.Series | np.ndarray) -> None:
        """Before their files change, so that a killed run leaves no row that contradicts them."""
        if outdated.any():
            self.rows = self.rows[~outdated]
            self.write(self.rows[:0])

    def joined(self, new: pd.DataFrame) -> pd.DataFrame:
        parts = [part.astype(object) for part in (self.rows, new)]
        return pd.concat(parts, ignore_index=True).infer_objects().convert_dtypes()

    def write(self, new: pd.DataFrame) -> None:
        write_csv(self.path, self.joined(new))
