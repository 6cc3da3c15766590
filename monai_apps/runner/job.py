"""What a command tells the runner: how to do one slide, and how to show the results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_apps.base.errors import NoCall, SlideError, Status
from monai_apps.base.progress import say
from monai_apps.cohort.entry import SlideEntry
from monai_apps.results.history import History
from monai_apps.results.prediction import Prediction
from monai_apps.results.record import Record
from monai_apps.results.record_folder import Layout, RecordFolder
from monai_apps.tiling.survey import Survey


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What the work with one model came to. The runner makes a `Record` of it."""

    status: Status
    content: dict[str, Any]
    mpp: float | None = None
    rests_on_outline: bool = False
    is_complete: bool = True
    """An outcome whose files could not all be written stands, but the next run tries again."""


@dataclass(kw_only=True, eq=False)
class Work:
    """One slide on its way through the runner. The dictionaries are by the models' names."""

    entry: SlideEntry
    """The slide under the id of its row, with what earlier runs were told of it and any tumour that a person drew."""
    entry_before_correction: SlideEntry
    history: History
    to_do: list[str]
    """The models that have no result which still holds."""
    is_rescan: bool = False
    is_archived: bool = False
    """Whether a file of the slide is gone."""
    needs_views: bool = True
    """Whether the slide's page is to be written, as it must be for a new result or another patient."""
    out: Path | None = None
    staging: Path = Path()
    """Where the job writes, as if into the output folder. The runner moves the files if it accepts the outcome."""

    # What the job adds.
    survey: Survey | None = None
    unreadable: SlideError | NoCall | None = None
    """Why there is no survey."""
    predictions: dict[str, Prediction] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @property
    def slide_folder(self) -> Path:
        return self.staging / self.entry.slide_id


class Job(ABC):
    """A command's work. While one slide is computed, the next is prepared and the previous one written."""

    layout: Layout
    activity: str
    """What the progress display calls it."""
    folder_files: Sequence[str]
    """Glob patterns of the files that it writes for the whole folder."""
    models: Sequence[str] = ("",)
    """A slide gets a result for each. A command with no models has one, with no name."""
    reads: Sequence[str] = ("slide", "annotation")
    """The fields of an entry whose files shape a result."""
    other_inputs: Sequence[Path] = ()
    """The files and folders that it reads besides the slides', and so must not write into."""
    clinical_columns: Sequence[str] = ()
    page: str | None = None
    """The file in a slide's folder that shows the results of all models."""

    @abstractmethod
    def settings(self, entry: SlideEntry, model: str) -> dict[str, Any]:
        """Return all that shapes a result besides the slide. A change under the key `code` redoes no archived slide."""

    @abstractmethod
    def slide_files(self, slide_id: str, model: str) -> list[str]:
        """Return glob patterns of the files that belong to one result."""

    @abstractmethod
    def compute(self, work: Work, model: str) -> Outcome:
        """Do the work. This may raise `SlideError` or `NoCall`, and any files that it wrote are then dropped."""

    @abstractmethod
    def write_tables(self, folder: RecordFolder) -> None:
        """Write the files of the whole folder from its records."""

    # A job need not have any of the following.

    def view_files(self, slide_id: str) -> list[str]:
        """Return glob patterns of the files that `write_views` may write."""
        return []

    def corrected(self, entry: SlideEntry, out: Path) -> SlideEntry:
        """Return the slide as it is to be worked on."""
        return entry

    def holds_since_release(self, record: Record, entry: SlideEntry) -> bool:
        """Return whether a result that a release stored was made from these inputs, so that it need not be redone."""
        return False

    def restated(self, record: Record, entry: SlideEntry) -> dict[str, Any]:
        """Return the content of a result that still holds, with what the manifest now says of its slide."""
        return record.content

    def prepare(self, work: Work) -> None:  # noqa: B027
        """Read ahead, on another thread."""

    def declined(self, work: Work, model: str, error: SlideError | NoCall) -> Outcome:
        """Return the outcome of a slide that failed, or that gives no honest result."""
        say(f"{', '.join(filter(None, [work.entry.slide_id, model]))}: {error.status}: {error}")
        return Outcome(status=error.status, content={"row": {"reason": str(error)}})

    def write(self, work: Work) -> None:  # noqa: B027
        """Write the files that `compute` has left for another thread."""

    def write_views(self, work: Work, history: History) -> None:  # noqa: B027
        """Write the files that show a slide's history, as it is about to be."""

    def review(self, folder: RecordFolder) -> None:  # noqa: B027
        """Restate results in the light of the whole batch, before the tables are written."""

    def finished(self, work: Work) -> None:  # noqa: B027
        """Do what is left once the slide's records are in force."""
