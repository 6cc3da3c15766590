import pandas as pd
import pytest

from monai_apps.cohort.manifest import read_manifest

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
            (tmp_path / "slides" / name).touch()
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
