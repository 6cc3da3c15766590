"""One slide on its way through a batch."""

from dataclasses import dataclass, field

from monai_apps.cohort.entry import SlideEntry
from monai_apps.results.prediction import Prediction
from monai_apps.results.record import Record, Source
from monai_apps.tasks.answer import Answer
from monai_apps.tiling.survey import Survey


@dataclass(kw_only=True)
class Work:
    """What each stage of a batch hands to the next. The dictionaries are by the models' names."""

    entry: SlideEntry
    """The slide as it is scored, with any tumour that a person drew."""
    patient: str
    """The entry's patient or, if it names none, the one that an earlier run named for this scan."""

    # What the results folder knows. Without a folder, these stay empty.
    entry_before_correction: SlideEntry | None = None
    source: Source | None = None
    earlier: dict[str, Record] = field(default_factory=dict)
    inputs_digests: dict[str, str] = field(default_factory=dict)
    """A digest of everything that each model's answer depends on."""
    finished: dict[str, Answer] = field(default_factory=dict)
    """The answers of earlier runs that had the same inputs."""
    is_up_to_date: bool = False
    """Whether the slide's files are to be left as they are."""

    # What the stages add.
    survey: Survey | None = None
    predictions: list[Prediction] = field(default_factory=list)
