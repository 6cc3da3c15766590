"""The files in one slide's folder: its report, and those that each model writes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_apps.base.errors import Problem, Status
from monai_apps.results.prediction import Prediction
from monai_apps.tasks.answer import Answer
from monai_apps.tiling.survey import Survey

REPORT = "report.html"
EARLIER_TABLE = "earlier.csv"

Writer = Callable[[Prediction, Survey, "SlideFiles"], str | None]
"""A writer puts files into a slide's folder. If it could not, it returns the reason, and the next run tries again."""


def stored_report(path: Path) -> str:
    """Return a report that was written earlier. It is empty if there is none that can be read."""
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


class SlideFiles:
    """The paths of one model's files for one slide."""

    def __init__(self, out: Path, slide_id: str, model: str) -> None:
        self.folder = out / slide_id
        self.tiles = self.folder / f"{model}_tiles.csv"
        self.heatmap = self.folder / f"{model}.png"
        self.attention = self.folder / f"{model}_attention.png"
        self.geojson = self.folder / f"{model}.geojson"
        self.left_out = self.folder / f"{model}_left_out.csv"
        self.tumor = self.folder / f"{model}_tumor.geojson"
        self.dicom = {kind: self.folder / f"{model}_{kind}.dcm" for kind in ("seg", "map", "sr")}

    @property
    def files(self) -> list[Path]:
        return [self.tiles, self.heatmap, self.attention, self.geojson, self.left_out, self.tumor, *self.dicom.values()]

    def write(self, prediction: Prediction, survey: Survey | None, writers: Sequence[Writer]) -> Answer:
        """Write a prediction's files. Return its answer, with any writer's failure added."""
        answer = prediction.answer
        has_unmapped_tiles = answer.tiles > 0 and prediction.tiles.empty
        if survey is None or answer.status == Status.FAILED or has_unmapped_tiles:
            return answer

        self.folder.mkdir(parents=True, exist_ok=True)
        failures = []
        for write in writers:
            if failure := write(prediction, survey, self):
                failures.append(Problem(failure))
        if failures:
            return replace(answer.with_problems(*failures), has_unwritten_files=True)
        return answer
