import shutil

import pandas as pd
import pytest

from dicom_builder import write_dicom_slide
from monai_apps.base.digests import WHOLE_BYTES, sampled_digest
from monai_apps.base.errors import UserError
from monai_apps.cohort.entry import SlideEntry
from monai_apps.evaluation.metrics import read_metrics
from monai_apps.training.cohort import TrainingCohort

HELD_OUT = "braf, the other patients"


@pytest.fixture
def judged(melapath, tmp_path):
    """Predict slides, and evaluate against a manifest. Returns what was printed, and the patients of each split."""

    def run(slides, model, manifest, *options):
        assert melapath("predict", *slides, "--model", model, "--out", tmp_path / "out").status == 0
        said = melapath(
            "evaluate", tmp_path / "out/predictions.csv", "--manifest", manifest, "--out", tmp_path, *options
        ).out
        metrics = read_metrics(tmp_path / "metrics.csv").query("level == 'patient' and site == '' and variant == ''")
        return said, metrics.set_index("split").n.to_dict()

    return run


def test_patients_that_the_model_was_fitted_on_stand_apart(judged, braf, edited):
    manifest = edited(lambda table: table.loc[[0, 1, 12, 16, 17]].drop(columns="split"))
    said, patients = judged([manifest], braf, manifest)
    assert patients == {"": 2, "fitted": 3}
    assert said.startswith(HELD_OUT)
    assert said.index("Apart, and no test") < said.index("braf, fitted")


def test_a_bundle_with_no_names_still_knows_its_slides_under_any_name(judged, braf, cohort, tmp_path):
    bare = shutil.copytree(braf, tmp_path / "bare", ignore=shutil.ignore_patterns("eval"))
    for name, slide in zip("ab", sorted(cohort.parent.glob("slides/*")), strict=False):
        shutil.copy(slide, tmp_path / f"{name}{slide.suffix}")
    (tmp_path / "m.csv").write_text("slide,patient,braf\na.svs,x,WT\nb.tif,y,mutant\n")
    said, patients = judged([tmp_path / "m.csv"], bare, tmp_path / "m.csv")
    assert (patients, "No patient here is new to the model" in said) == ({"fitted": 2}, True)
    assert "no test of it" in (tmp_path / "out/a/report.html").read_text()


def test_a_new_slide_of_a_training_patient_is_known_by_the_manifest(judged, braf, case, tmp_path):
    (tmp_path / "m.csv").write_text(f"slide,patient,braf\n{case.slide},p-001,mutant\n")
    assert judged([case.slide], braf, tmp_path / "m.csv")[1] == {"fitted": 1}


def test_another_table_is_checked_against_a_named_bundle_and_else_says_that_it_was_not(
    melapath, braf, edited, tmp_path
):
    (tmp_path / "p.csv").write_text("slide_id,model,probability\nsynthetic-000,braf,0.1\nsynthetic-017,braf,0.9\n")
    words = [tmp_path / "p.csv", "--manifest", edited(lambda table: table.drop(columns="split")), "--out", tmp_path]
    assert melapath("evaluate", *words).out.startswith("Unchecked: nothing here names")
    assert melapath("evaluate", *words, "--model", braf).out.startswith(HELD_OUT)


def test_a_bundle_that_names_no_patient_cannot_vouch_for_one(judged, braf, edited, tmp_path):
    bare, manifest = (
        shutil.copytree(braf, tmp_path / "bare", ignore=shutil.ignore_patterns("eval")),
        edited(lambda table: table[-2:]),
    )
    assert judged([manifest], bare, manifest)[0].startswith("Unchecked: nothing here names")
    assert set(pd.read_csv(tmp_path / "out/predictions.csv").seen) == {"unknown"}


def test_a_tumornets_names_do_not_stand_in_for_the_biomarkers(melapath, untaught, tumornet, edited, tmp_path):
    bare = shutil.copytree(untaught, tmp_path / "bare", ignore=shutil.ignore_patterns("eval"))
    melapath("predict", edited(lambda table: table[-1:]), "--model", tumornet, "--model", bare, "--out", tmp_path)
    assert pd.read_csv(tmp_path / "predictions.csv").seen.tolist() == ["no", "unknown"]


def test_namesakes_can_be_declared_and_another_models_validation_split_is_a_test(judged, braf, edited):
    manifest = edited(lambda table: table[-3:].assign(patient=["P000", "x", "y"], split=["test", "val", "val"]))
    said, patients = judged([manifest], braf, manifest)
    assert (patients, said.startswith("braf, val"), "has seen P000" in said) == ({"fitted": 1, "val": 2}, True, True)
    assert judged([manifest], braf, manifest, "--independent")[1] == {"test": 1, "val": 2}


def with_copy(cohort, tmp_path):
    copy = shutil.copy(next(cohort.parent.glob("slides/synthetic-000*")), tmp_path / "new.svs")
    return lambda table: table.assign(slide=[*table.slide[:-1], copy])


def test_a_copy_of_a_training_slide_is_no_test_slide(melapath, cohort, edited, tumornet, untaught, tmp_path):
    manifest, message = edited(with_copy(cohort, tmp_path)), r"row 25: new\.svs .* is a copy of synthetic-000.* row 2;"
    with pytest.raises(UserError, match=message):
        TrainingCohort("braf", str(manifest))
    for words in (
        ["nuclei", manifest],
        ["evaluate", untaught / "eval/predictions.csv", "--manifest", manifest],
        ["fuse", "--model", untaught, "--manifest", manifest, "--columns", "site"],
    ):
        assert "is a copy of" in melapath(*words, "--out", tmp_path / "out").err
    own, external = edited(lambda table: table[:16], "own.csv"), edited(lambda t: with_copy(cohort, tmp_path)(t)[16:])
    sweep = ["experiment", "braf-external", "--manifest", own, "--external", external, "--out", tmp_path / "out"]
    assert "is a copy of" in melapath(*sweep).err
    # Nor where only TumorNet was trained on the original, and names no patient.
    bare = shutil.copytree(tumornet, tmp_path / "bare", ignore=shutil.ignore_patterns("eval"))
    with pytest.raises(UserError, match="copies of their slides"):
        TrainingCohort(
            "braf", str(edited(lambda t: with_copy(cohort, tmp_path)(t)[1:])), tumornet=str(bare), independent=True
        )


def test_a_patient_spelt_otherwise_is_still_one_that_tumornet_saw(edited, tumornet):
    manifest = edited(lambda table: table[1:].assign(patient=[*table.patient[1:-1], "p000"]))
    with pytest.raises(UserError, match="p000 in row 24"):
        TrainingCohort("braf", str(manifest), tumornet=str(tumornet))


def test_a_large_file_is_sampled_to_its_end_and_a_dicom_series_is_one_scan(pixels, tmp_path):
    for name, last in (("a", b"a"), ("copy", b"a"), ("b", b"b")):
        (tmp_path / name).write_bytes(bytes(3 * WHOLE_BYTES) + last)
    assert sampled_digest(tmp_path / "a") == sampled_digest(tmp_path / "copy") != sampled_digest(tmp_path / "b")
    one, other = (write_dicom_slide(tmp_path / name, pixels[:300, :300], 0.5) for name in ("one", "other"))
    scans = [SlideEntry(slide=slide, slide_id="a").scan for slide in (one, *one.iterdir(), other)]
    assert scans[0] == scans[1] == scans[2] != scans[3]


def test_the_splits_of_a_copy_follow_tumornets(cohort, edited, tumornet, tmp_path):
    manifest = edited(lambda table: with_copy(cohort, tmp_path)(table)[1:].drop(columns="split").replace("P023", "new"))
    cases = TrainingCohort("braf", str(manifest), tumornet=str(tumornet)).entries
    assert cases[-1].split == pd.read_csv(tumornet / "eval/splits.csv").split[0] == "train"
