"""A table of slides that grows from run to run, as those of `tiles`, `nuclei`, `explain` and `overlap` do."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.files import unescape, write_csv

TEXT = ("slide_id", "patient", "model", "reason", "scan", "call")


class SlideTable:
    """`rows` are those of earlier runs that still stand."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.rows = pd.DataFrame(columns=list(columns))
        if path.is_file():
            earlier = pd.read_csv(path, converters=dict.fromkeys(TEXT, unescape), keep_default_na=False, na_values="")
            if set(earlier) <= set(columns):  # Otherwise it is another command's table of this name.
                self.rows = earlier.reindex(columns=list(columns))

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
