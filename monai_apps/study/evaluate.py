"""`melapath evaluate`: a table of predictions against a manifest, with the patients that the model saw set apart."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_apps.base.errors import UserError, some
from monai_apps.bundle.trained import bundle_parts, read_trained
from monai_apps.cohort.manifest import SlideEntry, inputs_of, read_manifest
from monai_apps.cohort.seen import SEEN_SPLITS, Seen, refuse_copies
from monai_apps.evaluation.review import Questions
from monai_apps.evaluation.score_tables import PredictionsFile
from monai_apps.evaluation.scores import Scores
from monai_apps.output.ownership import claim
from monai_apps.reports.cohort.evaluation import evaluation_files, refuse_study, write_evaluation
from monai_apps.reports.cohort.review import review_files, survival_lines, write_review
from monai_apps.results.folder import model_folders

FITTED = "fitted"
UNCHECKED = (
    "Unchecked: nothing here names the patients that {} was fitted on, and any of them would flatter these figures. "
    "Give --model a bundle with its eval folder, or --independent if there are none"
)


def bundles_behind(predictions: Path, versions: set[str], given: Sequence[Path]) -> dict[str, list[Path]]:
    """For each model, the bundles that were given, or that wrote these rows and still lie where they did."""
    groups = [[root] for root in given]
    for version, folders in model_folders(predictions.parent).items():
        with suppress(UserError):
            if version in versions and version.startswith(read_trained(Path(folders[0])).version):
                groups.append([Path(folder) for folder in folders])
    bundles: dict[str, list[Path]] = {}
    for roots in groups:
        bundles.setdefault(read_trained(roots[0]).model, []).extend(roots)
    return bundles


def fitted_patients(scores: Scores, entries: Sequence[SlideEntry], seen: Seen, by_rows: bool) -> set[str]:
    """One slide that the model saw stands for all of its patient's, whether it was predicted or not."""
    slides, known = scores.slides, [entry for entry in entries if seen.split_of(entry)]
    own = (slides.seen & by_rows) | slides.slide_id.isin([entry.slide_id for entry in known])
    return {*slides.patient[own], *(entry.patient for entry in known)} & set(slides.patient[slides.status != "missing"])


def evaluate(
    predictions: Path,
    manifest: Path,
    models: Sequence[Path],
    out: Path,
    independent: bool,
    time: str | None = None,
    event: str | None = None,
    by: Sequence[str] = (),
    **reading: Any,
) -> str:
    """`independent` declares that patients with the names of the model's own are other people."""
    refuse_study(out)
    file = PredictionsFile.read(predictions)
    entries = read_manifest(manifest, tasks=file.tasks.values(), **reading)
    refuse_copies(entries)
    all_scores, table = file.scores(entries), file.table
    questions = Questions.read(entries, time, event, by, makes_calls=not all(one.task.outlined for one in all_scores))
    bundles = bundles_behind(predictions, set(table.get("model_version", [])), models)
    marked = table[table.slide_id.isin([entry.slide_id for entry in entries])].get("seen", ["unknown"])
    seen_by = {model: Seen.by(bundles.get(model, [])) for model in {scores.model for scores in all_scores}}
    vouched_for = independent or "unknown" not in set(marked)
    unchecked = sorted(model for model, seen in seen_by.items() if not (vouched_for or seen.has_names))
    apart, everyone = {FITTED}, set[str]()
    for place, scores in enumerate(all_scores):
        seen, slides = seen_by[scores.model], scores.slides
        patients = fitted_patients(scores, entries, Seen(seen.scans) if independent else seen, not independent)
        fitted, everyone = slides.patient.isin(patients), everyone | patients
        apart |= set(SEEN_SPLITS) & set(slides.split if scores.model in unchecked else slides.split[fitted])
        splits = slides.split.mask(fitted & ~slides.split.isin(SEEN_SPLITS), FITTED)
        all_scores[place] = replace(scores, slides=slides.assign(split=splits))
    inputs = [predictions, *inputs_of(entries), *bundle_parts(models)]
    with claim(out, [*evaluation_files(seen_by), *review_files(seen_by)], inputs):
        tables = write_review(out, all_scores, questions)
        lines = [write_evaluation(out, all_scores, entries).summary(apart), *survival_lines(tables, apart)]
    if everyone:
        lines.append(f"The model has seen {some(sorted(everyone))}. If these are namesakes, give --independent")
    if unchecked:
        lines.insert(0, UNCHECKED.format(some(unchecked)))
    return "\n".join(lines)
