import pandas as pd
import pytest

from monai_apps.cohort.inputs import gather_entries
from monai_apps.cohort.manifest import read_manifest
from monai_apps.output.files import write_text

UVM_LABELS = ["--label", "bap1=BAP1", "--map", "NA=retained", "--map", "*=lost"]


def download(reference, project, folder):
    """Empty files, laid out as gdc-client does."""
    listing = pd.read_csv(reference / f"tcga/gdc_manifest.2018-06-26_diagnostic_TCGA-{project}.txt", sep="\t")
    for file in listing.itertuples():
        (folder / file.id / "logs").mkdir(parents=True)
        (folder / file.id / file.filename).touch()
        (folder / file.id / "logs" / f"{file.filename}.parcel").touch()
    return folder


def test_35_of_the_80_uveal_patients_are_lost(melapath, reference, tmp_path):
    slides, table = download(reference, "UVM", tmp_path / "gdc"), reference / "tcga/tcga_uvm_patients.csv"
    unmapped = melapath("manifest", slides, "--labels", table, "--out", tmp_path / "out", "--map", "*=lost")
    assert (unmapped.status, "say what 'NA' (45)" in unmapped.err) == (2, True)
    assert melapath("manifest", slides, "--labels", table, "--out", tmp_path / "out", *UVM_LABELS).status == 0
    cases = read_manifest(tmp_path / "out/cohort.csv")
    assert len({case.patient for case in cases}) == 80
    assert len({case.patient for case in cases if case.labels["bap1"] == "lost"}) == 35
    assert all(case.slide.is_file() and case.site == case.patient[5:7] for case in cases)


def test_skin_patients_keep_the_tables_label(melapath, reference, tmp_path):
    slides, table = download(reference, "SKCM", tmp_path / "gdc"), reference / "tcga/tcga_skcm_patients.csv"
    mapping = ["--label", "braf=BRAF_driver", "--map", "DRIVER=mutant", "--map", "NODRIVER=wildtype"]
    assert melapath("manifest", slides, "--labels", table, "--out", tmp_path, *mapping).status == 0
    theirs = pd.read_csv(table).set_index("PATIENT").BRAF_driver.map({"DRIVER": "mutant", "NODRIVER": "wildtype"})
    cases = read_manifest(tmp_path / "cohort.csv")
    assert all(case.labels.get("braf", "") == theirs.fillna("")[case.patient] for case in cases)
    unmatched = pd.read_csv(tmp_path / "unmatched.csv")
    assert len(cases) + (unmatched.kind == "slide").sum() == len(list(slides.glob("*/*.svs")))


@pytest.fixture
def joined(melapath, tmp_path):
    def run(files, table, *options):
        (tmp_path / "slides").mkdir()
        for name in files:
            write_text(tmp_path / "slides" / name, "")
        (tmp_path / "labels.csv").write_text(table)
        return melapath(
            "manifest", tmp_path / "slides", "--labels", tmp_path / "labels.csv", "--out", tmp_path, *options
        )

    return run


def test_a_key_column_matches_whole_words_and_the_rest_is_listed(joined, tmp_path):
    files = ["007_a.svs", "007_b.svs", "7.svs", "70.svs", "8.svs", "9.svs.partial"]
    table = "Our cases\n\nCase No;BRAF\n007;V600E\n7;WT\n8;WT\n8;V600E\n10;WT\n"
    assert joined(files, table, "--key", "case no").status == 0
    found = [(case.slide_id, case.patient, case.labels["braf"]) for case in read_manifest(tmp_path / "cohort.csv")]
    assert found == [("007_a", "007", "mutant"), ("007_b", "007", "mutant"), ("7", "7", "wildtype")]
    assert pd.read_csv(tmp_path / "unmatched.csv").name.tolist() == ["70.svs", "8.svs", "9.svs.partial", "row 8: 10"]


def test_normal_tissue_does_not_take_its_patients_label(joined, tmp_path):
    joined(["TCGA-AA-0001-01Z-00-DX1.x.svs", "TCGA-AA-0001-11A-01-TS1.y.svs"], "patient,braf\nTCGA-AA-0001,mutant\n")
    assert len(read_manifest(tmp_path / "cohort.csv")) == 1
    assert pd.read_csv(tmp_path / "unmatched.csv").reason.tolist() == ["normal tissue, by its barcode"]


def test_a_mistyped_map_is_refused(joined):
    result = joined(["a.svs"], "patient,bap1\na,normal\n", "--map", "nromal=retained", "--map", "*=lost")
    assert (result.status, "nromal" in result.err) == (2, True)


def matched(folder):
    return {case.slide_id: (case.patient, case.labels["braf"]) for case in read_manifest(folder / "cohort.csv")}


def test_clams_case_id_is_the_patient(joined, tmp_path):
    joined(["s0.svs", "s1.svs"], "case_id,slide_id,label\np,s0,mutant\np,s1,mutant\n", "--label", "braf=label")
    assert matched(tmp_path) == {"s0": ("p", "mutant"), "s1": ("p", "mutant")}


def test_stamps_two_tables_are_joined_by_patient(joined, tmp_path):
    (tmp_path / "slide.csv").write_text("PATIENT;FILENAME\nP1;a.1.h5\nP1;feats/b.h5\nP2;c.h5\n")
    joined(["a.1.svs", "b.svs", "c.svs"], "PATIENT,BRAF\nP1,mutant\nP2,WT\nP3,WT\n", "--labels", tmp_path / "slide.csv")
    assert matched(tmp_path) == {"a.1": ("P1", "mutant"), "b": ("P1", "mutant"), "c": ("P2", "wildtype")}
    assert pd.read_csv(tmp_path / "unmatched.csv").name.tolist() == ["row 4 of labels.csv: "]


def test_a_longer_number_is_another_case_and_every_loose_match_is_named(joined, tmp_path):
    result = joined(["21-1003.svs", "21_1004A.svs", "21_HE.svs", "007-2.svs"], "patient,braf\n21,mutant\n007,WT\n")
    assert matched(tmp_path) == {"007-2": ("007", "wildtype"), "21_HE": ("21", "mutant")}
    assert pd.read_csv(tmp_path / "unmatched.csv").reason.str.contains("another case").tolist() == [True, True]
    assert "007-2.svs as 007, 21_HE.svs as 21" in result.out


def test_a_date_or_a_magnification_is_no_case_number_and_a_failed_run_keeps_the_manifest(joined, melapath, tmp_path):
    joined(["P1_20230105.svs", "P1 - 2023-01-05 10.22.11.ndpi", "7_40x.svs"], "patient,braf\nP1,mutant\n7,WT\n")
    again = melapath(
        "manifest", tmp_path / "slides", "--labels", tmp_path / "labels.csv", "--key", "braf", "--out", tmp_path
    )
    assert (again.status, len(matched(tmp_path))) == (2, 3)


def test_a_short_number_is_another_case_where_the_table_has_such_keys(joined, tmp_path):
    joined(["21-3.svs", "21-4.svs"], "patient,braf\n21,mutant\n21-4,WT\n")
    assert matched(tmp_path) == {"21-4": ("21-4", "wildtype")}


def test_masks_thumbnails_and_ihc_are_listed_and_get_no_label(joined, tmp_path):
    others = ["P1_mask.tif", "P1_macro.jpg", "P1.png", "P1_tumour.png", "masks/P2.tif", "P1_BAP1.svs", "P3_BAP1.svs"]
    others += ["P2_Melan-A.ndpi", "IHC/P2.svs", "P2.jpg", "IHC slides/P3.svs", "P1-IHC1.svs", "BAP1/P2.svs"]
    joined(["P1.svs", "P2_HE.svs", "P4.png", *others], "patient,braf\nP1,mutant\nP2,WT\nP3,WT\nP4,WT\n")
    assert list(matched(tmp_path)) == ["P1", "P2_HE", "P4"]
    assert set(pd.read_csv(tmp_path / "unmatched.csv").query("kind == 'slide'").name) == set(others)


def test_a_studys_name_or_a_case_number_is_no_stain(joined, tmp_path):
    names = ["BAP1_01", "UM1_BAP1_lost", "UM2_BAP1_retained", "21_S99", "21_S100", "CD12"]
    joined([f"{name}.svs" for name in names], "patient,braf\n" + "".join(f"{name},WT\n" for name in names))
    assert set(matched(tmp_path)) == set(names)
    assert [case.set_aside for case in gather_entries([tmp_path / "slides"])] == [None] * 6


def test_a_row_that_lost_its_patient_to_a_merged_cell_is_no_patient_of_its_own(joined, tmp_path):
    joined(["a.svs", "b.svs"], "patient,slide,braf\nP1,a.svs,WT\n,b.svs,WT\n")
    assert list(matched(tmp_path)) == ["a"]
    assert "merged" in pd.read_csv(tmp_path / "unmatched.csv").reason.item()
