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
    """A table on disk, to which a run adds its own rows. Its columns include `slide_id`."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.rows = pd.DataFrame(columns=list(columns))
        """The rows of earlier runs that still stand."""
        if not path.is_file():
            return
        as_text = dict.fromkeys(TEXT_COLUMNS, unescape)  # `write_csv` escapes what a spreadsheet would run.
        earlier = pd.read_csv(path, converters=as_text, keep_default_na=False, na_values="")
        if set(earlier.columns) <= set(columns):  # An older release may have written fewer.
            self.rows = earlier.reindex(columns=list(columns))
        else:
            say(f"{path} is another command's table, and is replaced")

    def without_archived(self, entries: Sequence[SlideEntry]) -> list[SlideEntry]:
        """Return the entries to work on, which leaves out the archived ones: finished slides whose file is gone.

        Those cannot be done again, so their rows stay. The caller counts them as failed in its exit status.
        """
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
            write_csv(self.path, with_plain_types(self.rows))

    def joined(self, new_rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that still stand, followed by the new ones."""
        # As objects, or a column that is empty in one part would turn the other's whole numbers into decimals.
        return with_plain_types(pd.concat([self.rows.astype(object), new_rows.astype(object)], ignore_index=True))

    def write(self, new_rows: pd.DataFrame) -> None:
        """Write the table with all of this run's rows. A later call replaces the rows of an earlier one."""
        write_csv(self.path, self.joined(new_rows))


def with_plain_types(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with the narrowest type for each column, so that 3 is not written as 3.0."""
    return table.astype(object).infer_objects().convert_dtypes()
