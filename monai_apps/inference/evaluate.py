"""`melapath evaluate`: a table of predictions against a manifest, with the patients that the model saw set apart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_apps.cohort.manifest import Case, inputs_of
from monai_apps.cohort.seen import SEEN_SPLITS, Seen
from monai_apps.cohort.tables import read_table
from monai_apps.errors import UserError
from monai_apps.inference.stored import bundle_parts, read_trained
from monai_apps.ownership import claim
from monai_apps.reports.evaluation import EVALUATION_FILES, write_evaluation
from monai_apps.reports.folder import model_folders
from monai_apps.stats.scores import Scores, read_scores

FITTED = "fitted"
UNKNOWN = "Note: nothing here says whom the model was fitted on. If it is a melapath bundle, name it with --model"


def bundles_behind(predictions: Path, versions: set[str], given: Sequence[Path]) -> dict[str, list[Path]]:
    """For each model, the bundles that were given, or that wrote these rows and still lie where they did."""
    groups = [[root] for root in given]
    for version, folders in model_folders(predictions.parent).items():
        with suppress(UserError):
            if version in versions and read_trained(Path(folders[0])).version == version:
                groups.append([Path(folder) for folder in folders])
    bundles: dict[str, list[Path]] = {}
    for roots in groups:
        bundles.setdefault(read_trained(roots[0]).model, []).extend(roots)
    return bundles


def set_apart(scores: Scores, cases: Sequence[Case], seen: Seen) -> Scores:
    """One slide that the model saw takes all of its patient's slides with it, whether it was predicted or not."""
    slides, known = scores.slides, [case for case in cases if seen.split_of(case)]
    own = slides.seen | slides.slide_id.isin([case.slide_id for case in known])
    fitted = slides.patient.isin({*slides.patient[own], *(case.patient for case in known)})
    return replace(
        scores, slides=slides.assign(split=slides.split.mask(fitted & ~slides.split.isin(SEEN_SPLITS), FITTED))
    )


def evaluate(predictions: Path, cases: Sequence[Case], models: Sequence[Path], out: Path) -> str:
    all_scores, table = read_scores(predictions, cases), read_table(predictions, ["probability"])
    bundles = bundles_behind(predictions, set(table.get("model_version", [])), models)
    seen = {scores.model: Seen.by(bundles.get(scores.model, [])) for scores in all_scores}
    inputs = [predictions, *inputs_of(cases), *(part for root in models for part in bundle_parts(root))]
    with claim(out, EVALUATION_FILES, inputs):
        figures = write_evaluation(out, [set_apart(one, cases, seen[one.model]) for one in all_scores], cases)
    is_known = all(table.get("seen", [""])) or seen.keys() <= bundles.keys()
    return "\n".join([figures.summary(apart=(*SEEN_SPLITS, FITTED)), *([] if is_known else [UNKNOWN])])
