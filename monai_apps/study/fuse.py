"""`melapath fuse`: clinical data added to a trained bundle, fitted on patients that its network did not train on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from monai_apps.base.cells import column_name
from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError, some
from monai_apps.base.progress import say, track
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.sharing import copy_shareable
from monai_apps.bundle.trained import SEGMENTER_FOLDER, SUMMARY, bundle_parts, caution_of, read_finished, read_summary
from monai_apps.cohort.manifest import SlideEntry, inputs_of, name_key
from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE, Seen, refuse_copies
from monai_apps.cohort.tables import read_table
from monai_apps.evaluation.comparison import RunResults, paired_tests
from monai_apps.evaluation.metrics import describe_auc
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.nuclei.network_segmenter import NucleusFinder
from monai_apps.nuclei.objects import PAPER, Segmenter
from monai_apps.nuclei.slide import ALL_FEATURES, LYMPHOCYTE_SHARE
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import claim, discard
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.cohort.evaluation import Evaluation, write_evaluation
from monai_apps.reports.cohort.model_card import write_summary
from monai_apps.results.prediction import Prediction
from monai_apps.stats.calibration import Calibration
from monai_apps.stats.fusion import IMAGE, NUCLEAR_PREFIX
from monai_apps.study.derived import inherited_settings, refuse_finished, write_derived
from monai_apps.study.fusion_fit import HeldOut, check_columns, fused, score_slide
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training.folder import BUNDLE_FILES
from monai_apps.training.held_out import as_scores, without_outlines, write_answers
from monai_apps.training.leaks import read_source_bundle
from monai_apps.training.record import record_bundle

UNFINISHED = ".fusing"


def wanted_columns(
    columns: Sequence[str], nuclear: Sequence[str], entries: Sequence[SlideEntry], counts_lymphocytes: bool
) -> list[str]:
    available = [name for name in entries[0].facts if any(entry.facts[name] for entry in entries)]
    clinical = list(map(column_name, columns))
    for names, choices, what in (
        (clinical, available, "clinical column"),
        (nuclear, [*ALL_FEATURES, *[LYMPHOCYTE_SHARE] * counts_lymphocytes], "nuclear feature"),
    ):
        if unknown := [name for name in names if name not in choices]:
            raise UserError(
                f"no {what} '{unknown[0]}'; choose from {some(choices, 20) or 'none: add one to the manifest'}"
            )
    if not clinical and not nuclear:
        raise UserError("nothing to add to the image score; give --columns, or --nuclear-features")
    return list(dict.fromkeys([*clinical, *(NUCLEAR_PREFIX + name for name in nuclear)]))


def roles(model: SlideModel, entries: Sequence[SlideEntry], independent: bool) -> list[tuple[SlideEntry, int | None]]:
    """Each usable slide with its split, and the fold that held it out. Patients of the bundle keep their split."""
    donor = read_source_bundle(model.root, independent)
    table = (
        read_table(model.root / SPLITS_FILE, ["patient"]) if donor.splits else pd.DataFrame({"patient": [], "fold": []})
    )
    folds = {name_key(patient): int(fold) for patient, fold in zip(table.patient, table.fold, strict=True) if fold}
    usable: list[tuple[SlideEntry, int | None]] = []
    for entry in (without_outlines(entry, model.finder) for entry in entries if model.name in entry.labels):
        if not entry.patient:
            raise UserError(f"{entry.where}: no patient; fill in the patient column")
        split = donor.split_of(entry) or (entry.split if entry.split in ("test", "calibration") else "val")
        if (fold := folds.get(name_key(entry.patient))) is not None:
            if fold in model.trained.folds:
                usable.append((replace(entry, split="val"), fold))
        elif split != "train" and not (model.trained.folds and donor.seen.by_scan(entry) in FITTED_SPLITS):
            usable.append((replace(entry, split=split), None))
    refuse_copies([entry for entry in entries if model.name in entry.labels])
    donor.refuse_leak([entry for entry, _ in usable])
    return usable


def fuse(
    root: Path,
    entries: Sequence[SlideEntry],
    columns: Sequence[str],
    nuclear: Sequence[str],
    segmenter: Segmenter,
    out: Path,
    independent: bool,
) -> int:
    trained, added = read_finished(root), wanted_columns(columns, nuclear, entries, segmenter.name != PAPER)
    if not isinstance(trained.calibration, Calibration) or trained.fusion:
        raise UserError(f"{root}: cannot be fused; give a biomarker of two classes, as its training left it")
    if trained.model.casefold() in added:
        raise UserError(f"{trained.model} is what this model predicts; leave it out of --columns")
    refuse_finished(out, UNFINISHED)
    if nuclear and any(entry.nuclei for entry in entries):
        say(f"The nuclei column is not used: a fused model finds its own nuclei, with {segmenter.name}")
    model = load_model(root)
    work = roles(model, entries, independent)
    check_columns([entry for entry, _ in work], model.task, added)
    inputs = [*inputs_of(entries), *bundle_parts([root])]
    with claim(out, [*BUNDLE_FILES, UNFINISHED], inputs), Run.start(out.resolve().name) as run:
        slides = [
            score_slide(entry, model.only(fold), added, segmenter) for entry, fold in track(work, len(work), "Scoring")
        ]
        return write_fused(model, slides, added, segmenter, out, run)


def write_fused(
    model: SlideModel, slides: Sequence[HeldOut], added: list[str], segmenter: Segmenter, out: Path, run: Run
) -> int:
    error_rate, entries = model.rule.error_rate, [one.entry for one in slides]
    fusion, answers = fused(slides, [IMAGE, *added], error_rate)
    # On the same slides, so that the three figures can stand side by side.
    images = [one.image if answer.status == "ok" else answer for one, answer in zip(slides, answers, strict=True)]
    variants = {"": answers, "image": images, "clinical": fused(slides, added, error_rate)[1]}
    by_id = {name: {one.slide_id: one for one in own} for name, own in variants.items()}
    write_text(out / UNFINISHED, "")
    scores = [replace(as_scores(entries, own, with_tiles=False)[0], variant=name) for name, own in by_id.items()]
    figures = write_evaluation(out / "eval", scores, entries)
    write_csv(out / "eval" / PAIRED_SCORES, nameless_scores(scores[0]))
    tests = paired_tests([RunResults(one.variant or "fused", figures.metrics, nameless_scores(one)) for one in scores])
    write_csv(out / "eval/paired_tests.csv", tests)
    write_csv(out / SPLITS_FILE, splits := splits_table(model.root, entries))
    values = [(column, *pair) for column, weights in fusion.categories.items() for pair in weights.items()]
    write_csv(out / "eval/categories.csv", pd.DataFrame(values, columns=["column", "value", "weight"]))
    changes = {"fusion": fusion.sealed(), "caution": "", "settings_digest": digest(model.identity, added)}
    if isinstance(segmenter, NucleusFinder):
        copy_shareable(segmenter.root, out / SEGMENTER_FOLDER)
    trained = write_derived(model, out, entries, answers[0].rule, mlflow_run=run.id, **changes)
    settings = {"model": model.name, "tile_um": trained.tile_um, "tile_px": trained.tile_px}
    settings |= inherited_settings(model)
    nuclear = f" (segmenter: {segmenter.name})" * any(name.startswith(NUCLEAR_PREFIX) for name in added)
    settings |= {"fused_with": ", ".join(added) + nuclear, "image_model": model.trained.identity}
    write_summary(out / SUMMARY, model.task, settings, splits, figures)
    cells = {"caution": caution_of(trained, read_summary(out)), "version": trained.version}
    for name, own in by_id.items():
        write_answers(out / "eval" / name, entries, own, Seen.by([out]), **{} if name == "image" else cells)
    run.log(params=settings, tags={"model": model.name})
    record_bundle(out, run, settings, splits, figures)
    run.upload(out / "eval/paired_tests.csv", RESULTS_ARTIFACT)
    discard([out / UNFINISHED])
    report(figures, answers, tests, out)
    return int(figures.metrics.failed.any())


def report(figures: Evaluation, answers: Sequence[Prediction], tests: pd.DataFrame, out: Path) -> None:
    for row in (
        figures.metrics.query("level == 'patient' and site == ''").sort_values("split", kind="stable").itertuples()
    ):
        say(f"{row.split}, {row.variant or 'fused'}: AUC {describe_auc(row)}, {row.n} patients")
    say(f"Slides with no answer: {sum(answer.status != 'ok' for answer in answers)} of {len(answers)}")
    for row in tests[tests["first"] == "fused"].itertuples():
        say(f"{row.split}, fused against {row.second}: " + (row.note if pd.isna(row.p) else f"p = {row.p:.3g}"))
    say("\n".join([*(f"Warning: {warning}" for warning in figures.warnings), f"Trained bundle: {out}"]))


def splits_table(root: Path, entries: Sequence[SlideEntry]) -> pd.DataFrame:
    """The image model's, and the slides that are new here."""
    earlier = read_table(root / SPLITS_FILE, ["patient"]).to_dict("records") if (root / SPLITS_FILE).is_file() else []
    used, fitted = {row["slide_id"] for row in earlier}, {entry.patient for entry in entries if entry.split == "val"}
    blank = dict.fromkeys(("fold", "fitted", "left_out"), "")
    rows = earlier + [
        {"slide_id": entry.slide_id, "patient": entry.patient, "split": entry.split} | blank
        for entry in entries
        if entry.slide_id not in used
    ]
    return pd.DataFrame([row | {"fitted": row["fitted"] == "True" or row["patient"] in fitted} for row in rows])
