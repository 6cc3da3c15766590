import contextlib
from dataclasses import replace

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from builders import tissue, write_slide
from monai_apps.base.errors import UserError
from monai_apps.cohort.inputs import gather_entries
from monai_apps.cohort.manifest import read_manifest
from monai_apps.cohort.tables import read_table
from monai_apps.output.files import write_csv
from monai_apps.tasks.catalog import BAP1, BRAF

CLEAN = "slide,slide_id,patient,mpp,braf\nscans/a.svs,007,Zoë,0.25,mutant\nscans/b.svs,7,NA,0.5,wildtype\n"


def read(folder, text, name="m.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [replace(case, row=None) for case in read_manifest(folder / name)]


def test_identifiers_are_text(tmp_path):
    cases = read(tmp_path, "slide,patient\n" + "".join(f"{n}.svs,{n}\n" for n in ("007", "7", "1e5", "NA")))
    assert [case.patient for case in cases] == [case.slide_id for case in cases] == ["007", "7", "1e5", "NA"]


def test_an_id_is_the_name_less_its_last_suffix_and_is_unique(tmp_path):
    for name in ("a.1.svs", "a.2.svs"):
        (tmp_path / name).touch()
    assert [case.slide_id for case in gather_entries([tmp_path])] == ["a.1", "a.2"]
    (tmp_path / "a.1.tif").touch()
    with pytest.raises(UserError, match=r"a\.1\.tif: the slide_id 'a\.1' is also that of .*a\.1\.svs"):
        gather_entries([tmp_path])


def test_a_tcga_barcode_supplies_the_patient(tmp_path):
    assert read(tmp_path, "slide\nx/TCGA-V4-A9E5-01Z-00-DX1.7A5C.svs\n")[0].patient == "TCGA-V4-A9E5"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r\n").replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode("mac-roman"),
        CLEAN + "Total,2,,,\n",
        CLEAN.replace("mutant\n", "mutant\nSubtotal,1,,,\n"),
        CLEAN + ",,TOTAL:,,1 mutant\nMean,,,0.375,\n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.", "0,"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("slide,slide_id,patient", " Slide ,Slide ID,PATIENT"),
        "Cohort of 2026, second export\n\n" + CLEAN,
        "Slides,,,,\n" + CLEAN,
        CLEAN.replace("\n", "\n,,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("mutant", "V600E").replace("wildtype", " WT"),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, CLEAN)


def test_xlsx_reads_as_excel_shows_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Cohort"], CLEAN.split()[0].split(","), ["scans/a.svs", 7, "Zoë", 0.25, "mutant"], []):
        sheet.append(row)
    sheet.append(["scans/b.svs", 7, "NA", 0.5, "wildtype"])
    sheet["B3"].number_format = "000"
    book.save(tmp_path / "m.xlsx")
    assert [replace(case, row=None) for case in read_manifest(tmp_path / "m.xlsx")] == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide,anotation\na.svs,a.xml\n", "'anotation' meant as 'annotation'"),
        ("slide,Pateint\na.svs,1\n", "'pateint' meant as 'patient'"),
        ("slide,spilt\na.svs,test\n", "'spilt' meant as 'split'"),
        ("slide,Patient No,Patient ID\na.svs,1,2\n", "'patient_no' and 'patient_id' could both"),
        ("slide,patient\na.svs,UM01\nb.svs,um01\n", "row 3: the patient 'um01' is written 'UM01' in row 2"),
        ("slide,patient\na.svs,UM01\nb.svs,UM-01\n", "is written 'UM01'"),
        ("file,patient\na.svs,1\n", "no header row with 'slide'"),
        ("slide,Patient,patient\na.svs,1,2\n", "'patient' stands twice"),
        ("slide,mpp\na.svs,0,25\n", "row 2 has more cells"),
        ("slide\n", "no slides"),
        ('slide,note\na.svs,"open\nb.svs,x\n', "cannot be read"),
        *[
            (f"slide,slide_id\na.svs,{name}\n", "cannot name a folder")
            for name in ("../up", "/etc", "..", "slides.csv")
        ],
    ],
)
def test_an_unusable_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_a_near_miss_is_read_as_meant_and_clinical_columns_are_left_alone(tmp_path):
    row = "a.svs,P1,a.xml,0.25,test,left,12,Ann,2,total\n"
    clinical = ",side,size,parent,patient age,resection\n"
    (clean,) = read(tmp_path, "slide,patient,annotation,mpp,split" + clinical + row)
    assert list(clean.covariates) == ["side", "size", "parent", "patient_age", "resection"]
    for header in ("slide,Patient ID,annotations,MPP (um/px),splits", "Slide path,case_id,Outline,µm/px,data-split"):
        (case,) = read(tmp_path, header + clinical + row)
        assert replace(case, covariates=clean.covariates) == clean


def test_the_likeliest_filled_column_is_the_patient_and_a_name_never_is(tmp_path):
    (case,) = read(tmp_path, "slide,patient,Case No,Patient ID,Patient Name,Scale (µm/px)\na.svs,,c1,p1,Ann,0.5\n")
    assert (case.patient, case.mpp) == ("p1", 0.5)
    (case,) = read(tmp_path, "slide,Patient Name,Patient (age),BRAF (%)\na.svs,Ann,61,\n")
    assert case.patient == ""


def test_a_last_row_that_only_starts_like_a_total_is_a_slide(tmp_path):
    for text in ("resection,slide\npartial,a.svs\ntotal,12.svs\n", "slide,patient\na.svs,1\ntotal.svs,2\n"):
        assert len(read(tmp_path, text)) == 2


def test_one_site_in_two_spellings_is_one_and_similar_patients_stay_apart(tmp_path):
    cases = read(tmp_path, "slide,patient,site\na,1-11,Leeds\nb,11-1,LEEDS\nc,111,\nd,0111,York\n")
    assert [case.site for case in cases] == ["Leeds", "Leeds", "", "York"]


def workbook(path, *sheets, merged=(), hidden=()):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"S{number}")
        sheet.sheet_state = "hidden" if number in hidden else "visible"
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(path)
    return path


def test_merged_cells_read_as_they_look_or_are_named(tmp_path):
    rows = [
        ["Cohort"],
        ["slide", "patient", "braf"],
        ["a.svs", "P1", "V600E"],
        ["b.svs"],
        ["c.svs", "P2", "WT"],
        ["Total", None, 3],
    ]
    cases = read_manifest(workbook(tmp_path / "m.xlsx", rows, merged=["A1:C1", "B3:B4", "C3:C4", "A6:B6"]))
    assert [(case.patient, case.labels["braf"]) for case in cases] == [("P1", "mutant")] * 2 + [("P2", "wildtype")]
    with pytest.raises(UserError, match="row 5 has a cell merged across columns"):
        read_manifest(workbook(tmp_path / "m.xlsx", rows, merged=["B5:C5"]))


def test_a_hidden_sheet_is_not_read_and_two_visible_ones_are_not_guessed_between(tmp_path):
    old, new = ([["slide", "braf"], ["a.svs", label]] for label in ("WT", "V600E"))
    assert read_manifest(workbook(tmp_path / "m.xlsx", old, new, hidden=[0]))[0].labels == {"braf": "mutant"}
    with pytest.raises(UserError, match="'S0' and 'S1' could both be meant"):
        read_manifest(workbook(tmp_path / "m.xlsx", old, new))


def test_in_a_folder_masks_are_named_and_ihc_gets_a_row_with_no_call(melapath, tmp_path):
    for name in ("P1.svs", "P1_mask.tif", "P1_Ki-67.svs"):
        write_slide(tmp_path / name, tissue(300, 300))
    Image.fromarray(tissue(300, 300)).save(tmp_path / "P1_small.jpg")
    assert "P1_mask.tif" in melapath("tiles", tmp_path, "--mpp", 0.5, "--out", tmp_path / "out").err
    assert pd.read_csv(tmp_path / "out/slides.csv").status.tolist() == ["ok", "no_call", "no_call"]
    assert melapath("tiles", tmp_path / "P1_Ki-67.svs", "--out", tmp_path / "out").out.startswith("1 ok")


def test_problems_are_listed_together_by_row(tmp_path):
    rows = ["a.svs,a,1,train,lost,", "b.svs,b,1,test,retained,", "a.svs,c,2,val,+,", "d.svs,d,3,val,,-1"]
    with pytest.raises(UserError) as error:
        read(tmp_path, "slide,slide_id,patient,split,bap1,mpp\n" + "\n".join(rows))
    for expected in (
        "5 problems",
        "row 4: bap1 '+' is ambiguous",
        "row 5: mpp '-1'",
        "row 4: a.svs is under patient '2' here and '1' in row 2",
        "split 'train' in row 2 and 'test' in row 3",
        "bap1 'lost' in row 2 and 'retained' in row 3",
    ):
        assert expected in str(error.value)


@pytest.mark.parametrize("cell", ["positive", "+", "1", "yes", "Negative", "-", "0", "BAP1+", "nBAP1-"])
def test_ambiguous_bap1_labels_are_refused(cell):
    with pytest.raises(ValueError, match="ambiguous"):
        BAP1.parse(cell)


def test_braf_spellings():
    assert {BRAF.parse(cell) for cell in ("WT", "Wild-type", "wild type", "BRAF WT")} == {"wildtype"}
    assert {BRAF.parse(cell) for cell in ("V600E", "p.V600K", "BRAF_V600E", "Mutated")} == {"mutant"}
    for cell in ("not mutant", "V600E negative", "NRAS"):
        with pytest.raises(ValueError, match="not understood"):
            BRAF.parse(cell)


def test_too_many_rows_are_refused(tmp_path):
    with pytest.raises(UserError, match="more than 100,000 rows"):
        read(tmp_path, "slide\n" + "a\n" * 100_001)


@given(st.text(st.sampled_from("=+-@'a1,\""), min_size=1))
def test_written_text_is_no_formula_and_reads_back(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_csv(path, pd.DataFrame({"name": [text], "number": [-1.5]}))
    assert pd.read_csv(path, dtype=str).iloc[0].tolist()[0][0] not in "=+-@"
    assert read_table(path, ["name"]).iloc[0].tolist() == [text, "-1.5"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*',;\t\n\r"\\/.\0 ', "slide", "mpp", "bap1", "slide_id", "a", "1", "é" * 200])))
def test_any_text_gives_safe_cases_or_a_message(tmp_path_factory, pieces):
    with contextlib.suppress(UserError):
        for case in read(tmp_path_factory.getbasetemp(), "slide," + "".join(pieces), "fuzz.csv"):
            assert case.slide_id and "/" not in case.slide_id and not case.slide_id.startswith(".")
