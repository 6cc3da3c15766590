"""The files that one model writes into one slide's folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from monai_apps.base.errors import Problem, Status
from monai_apps.output.ownership import discard
from monai_apps.output.receipt import Receipt
from monai_apps.results.prediction import Prediction
from monai_apps.results.stored_answers import answer_from_stored, answer_to_stored
from monai_apps.tasks.answer import Answer
from monai_apps.tiling.survey import Survey

Writer = Callable[[Prediction, Survey, "SlideFiles"], str | None]
"""A writer puts files into a slide's folder. If it could not, it returns the reason, and the next run tries again."""


class SlideFiles:
    """The paths of one model's files for one slide. A receipt says what they were made from."""

    def __init__(self, out: Path, slide_id: str, model: str) -> None:
        self.folder = out / slide_id
        self.receipt = Receipt(self.folder / f".{model}.json")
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

    @property
    def files_and_receipt(self) -> list[Path]:
        return [self.receipt.path, *self.files]

    def finished_answer(self, inputs_digest: str) -> Answer | None:
        """Return the answer of an earlier run, if it had these inputs and its files are still whole."""
        stored = self.receipt.read(inputs_digest)
        return answer_from_stored(stored) if stored else None

    def write(
        self, prediction: Prediction, survey: Survey | None, inputs_digest: str, writers: Sequence[Writer]
    ) -> Answer:
        """Replace the files with those of a new prediction. Return its answer, with any writer's failure added."""
        discard(self.files_and_receipt)  # An earlier heat map must not outlive the answer that it showed.
        answer = prediction.answer
        has_unmapped_tiles = answer.tiles > 0 and prediction.tiles.empty
        if survey is None or answer.status == Status.FAILED or has_unmapped_tiles:
            return answer

        failures = []
        for write in writers:
            if failure := write(prediction, survey, self):
                failures.append(Problem(failure))
        if failures:
            return replace(answer.with_problems(*failures), has_unwritten_files=True)
        self.receipt.write(inputs_digest, answer_to_stored(answer), self.files)
        return answer
