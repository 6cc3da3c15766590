"""The step that ends a trained bundle's `evaluate.yaml`."""

from dataclasses import dataclass
from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.cohort.manifest import read_manifest
from monai_apps.output.ownership import claim
from monai_apps.pipeline.workflow import SlideEvaluator
from monai_apps.reports.cohort.evaluation import evaluation_files
from monai_apps.reports.cohort.review import review_files
from monai_apps.results.tables import PREDICTIONS
from monai_apps.runtime import ranks
from monai_apps.study.evaluate import evaluate


@dataclass
class Metrics:
    """Runs `evaluator`, and then does what `melapath evaluate` does with its predictions."""

    evaluator: SlideEvaluator
    independent: bool = False

    def run(self) -> int:
        """Return the exit status of the prediction."""
        model = self.evaluator.model
        manifest = self.evaluator.dataset.source
        reading_options = self.evaluator.dataset.options
        out = Path(self.evaluator.output_dir)

        # What would stop the evaluation is refused now, before the slides take hours.
        entries = read_manifest(manifest, tasks=[model.task], **reading_options)
        if not any(entry.has_label(model.task) for entry in entries):
            raise UserError(f"no slide has a label for {model.name}", "fill in that column", manifest)
        with claim(out, [*evaluation_files([model.name]), *review_files([model.name])], [manifest], lock=False):
            status = self.evaluator.run()
        if ranks.is_writer():
            say(evaluate(out / PREDICTIONS, manifest, [model.root], out, self.independent, **reading_options))
        return status
