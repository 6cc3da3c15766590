"""The ends of a bundle's `inference.yaml` and `evaluate.yaml`: the slides that go in, and what runs the steps."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.data import Dataset

from monai_apps.base.errors import UserError
from monai_apps.base.progress import never_silent, say
from monai_apps.bundle.config import needed_by, recipe
from monai_apps.bundle.handover import Request, output_folder, refuse_ignored
from monai_apps.bundle.loading import Parts, build, expanded
from monai_apps.bundle.trained import AS_TRAINED, read_config, read_trained
from monai_apps.cohort.inputs import gather_entries
from monai_apps.cohort.manifest import read_manifest
from monai_apps.nuclei.network_segmenter import NucleusFinder
from monai_apps.output.ownership import claim
from monai_apps.pipeline.batch import exit_status, predict
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.cohort.evaluation import evaluation_files
from monai_apps.reports.cohort.review import review_files
from monai_apps.runtime import ranks
from monai_apps.study.evaluate import evaluate


def start(run: str, config: str = "inference.yaml") -> None:
    """Run the component `run`. The running config is laid over the trained bundle's own."""
    request = Request.of_monai(config)
    root = Path(Parts(request.as_meant({}))["bundle_root"] or request.folder.parent)
    trained = read_trained(root)
    stored, untrained = read_config(root, trained), expanded(recipe(trained.recipe, "inference.yaml"))
    given = request.as_meant(untrained)
    if (meta := given.pop("_meta_", None)) and "melapath" not in meta:  # The recipe's: only what was changed counts.
        given = {key: value for key, value in given.items() if key in request.typed or untrained.get(key, ...) != value}
    whole = stored | given
    # A key of the training may be idle, once its step has been taken out.
    as_trained = read_config(root, trained, AS_TRAINED)
    options = request.options([key for key, value in as_trained.items() if given.get(key) == value])
    refuse_ignored(whole, needed_by(whole, [run]), [key for key in options if key in given], config)
    output_folder(Parts(whole))
    with never_silent():
        status = build(root, trained, whole)[run].run()
    if status:
        sys.exit(status)


class SlideDataset(Dataset):
    """The slides of a manifest or, with none, of the folder `dataset_dir`."""

    def __init__(
        self, manifest: str | None, dataset_dir: str | None, mpp: float | None, tumor_label: str | None, skip: str
    ) -> None:
        if not manifest and not dataset_dir:
            raise UserError("no slides are given; add --manifest, or --dataset_dir with a folder of slides")
        self.source = Path(dataset_dir or ".") / (manifest or "")
        self.options: dict[str, Any] = {"mpp": mpp, "tumor_label": tumor_label}
        super().__init__(gather_entries([self.source], skip=Path(skip), **self.options))


@dataclass
class SlideEvaluator:
    """What `melapath predict` does, for one model. `run` returns the exit status."""

    model: SlideModel
    dataset: SlideDataset
    output_dir: str

    def run(self) -> int:
        return exit_status(predict(self.dataset.data, [self.model], Path(self.output_dir)))


@dataclass
class NucleiEvaluator:
    """What `melapath nuclei` does."""

    model: NucleusFinder
    dataset: SlideDataset
    output_dir: str

    def run(self) -> int:
        from monai_apps.nuclei.pathomics import Pathomics  # Its statistics take seconds to import.

        out, slides = Path(self.output_dir), self.dataset
        return Pathomics(out, None, self.model).run(
            gather_entries([slides.source], labelled=True, skip=out, **slides.options), []
        )


@dataclass
class Metrics:
    """What `melapath evaluate` does, after `evaluator` has predicted."""

    evaluator: SlideEvaluator
    independent: bool = False

    def run(self) -> int:
        model, slides, out = self.evaluator.model, self.evaluator.dataset, Path(self.evaluator.output_dir)
        entries = read_manifest(slides.source, tasks=[model.task], **slides.options)
        if not any(entry.has_label(model.task) for entry in entries):
            raise UserError(f"{slides.source}: no slide has a label for {model.name}; fill in that column")
        with claim(out, [*evaluation_files([model.name]), *review_files([model.name])], [slides.source], lock=False):
            status = self.evaluator.run()
        if ranks.is_writer():
            say(evaluate(out / "predictions.csv", slides.source, [model.root], out, self.independent, **slides.options))
        return status
