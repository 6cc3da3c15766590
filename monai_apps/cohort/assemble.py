"""`melapath manifest`: join a folder of slides to a table of labels."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from monai_apps.cohort.inputs import slides_in
from monai_apps.cohort.labels import BIOMARKERS, MISSING, parse_label
from monai_apps.cohort.manifest import IHC_FILES, TCGA_PATIENT, locate, patient_from_name
from monai_apps.cohort.tables import column_name, read_table
from monai_apps.errors import UserError, some
from monai_apps.files import write_csv

TCGA_SAMPLE = re.compile(
    TCGA_PATIENT.pattern + r"-(?P<type>\d\d)[A-Z]?(-\d\d[A-Z]?-(?P<slide>DX|TS|BS|MS))?", re.IGNORECASE
)
FIRST_NORMAL_SAMPLE = 10
ANY_OTHER = "*"


def label_source(label: str | None) -> tuple[str, str] | None:
    if label is None:
        return None
    biomarker, _, column = label.partition("=")
    if biomarker.casefold() not in BIOMARKERS:
        raise UserError(f"--label {label}: write bap1=COLUMN or braf=COLUMN")
    return biomarker.casefold(), column_name(column or biomarker)


def mapped_labels(path: Path, cells: pd.Series, biomarker: str, rules: Sequence[str]) -> pd.Series:
    """`NA` means "not altered" in some tables and "not tested" in others, so it is never guessed."""
    mapping = {}
    for rule in rules:
        value, equals, name = rule.rpartition("=")
        try:
            if not equals:
                raise ValueError("write VALUE=CLASS")
            mapping[value.strip().casefold()] = parse_label(biomarker, name) or ""
        except ValueError as error:
            raise UserError(f"--map {rule}: {error}") from error
    if unused := sorted(set(mapping) - {ANY_OTHER, *cells.str.casefold()}):
        raise UserError(f"{path}: --map names '{unused[0]}', but the column holds {some(sorted(set(cells)), 8)}")

    def meaning(cell: str) -> str | None:
        if cell.casefold() in mapping or not cell:
            return mapping.get(cell.casefold(), "")
        if MISSING.fullmatch(cell.casefold()):
            return None
        try:
            return parse_label(biomarker, cell)
        except ValueError:
            return mapping.get(ANY_OTHER)

    labels = cells.map(meaning)
    if unclear := [f"'{cell}' ({count})" for cell, count in cells[labels.isna()].value_counts().items()]:
        raise UserError(
            f"{path}: say what {some(unclear, 8)} in the column '{cells.name}' mean, with --map VALUE=CLASS; "
            "VALUE= leaves the label empty, and '*' stands for every other text"
        )
    return labels


def key_column(path: Path, table: pd.DataFrame, key: str | None) -> str:
    if key is not None:
        return column_name(key)
    barcodes = [name for name in table if table[name].map(lambda cell: bool(TCGA_PATIENT.match(cell))).mean() > 0.5]
    if not (found := barcodes or [name for name in ("slide", "slide_id", "patient") if name in table]):
        raise UserError(f"{path}: no column of TCGA barcodes; name the one that the files are named after with --key")
    return "patient" if "patient" in barcodes else found[0]


def names_of(slide: Path, slide_id: str) -> list[str]:
    """What a key may be, the most exact first: the file's name, then ever shorter starts of it that end a word."""
    starts = [slide_id[: found.start()] for found in re.finditer(r"[\W_]", slide_id)][::-1]
    sample = TCGA_SAMPLE.search(slide.name)
    barcodes = [sample.group()[:15] if sample else "", patient_from_name(slide)]
    return [name.casefold() for name in (slide.name, slide_id, *starts, *barcodes) if name]


def assemble(folder: Path, labels: Path, label: str | None, rules: Sequence[str], key: str | None, out: Path) -> str:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; check the path")
    if (out / "cohort.csv").exists():
        raise UserError(f"{out / 'cohort.csv'} exists, and may hold your edits; delete it, or choose another --out")
    source = label_source(label)
    required = [*([source[1]] if source else []), *([column_name(key)] if key else [])]
    table = read_table(labels, required, any_of=() if source else BIOMARKERS)
    sources = dict([source] if source else [(name, name) for name in BIOMARKERS if name in table])
    if rules and len(sources) > 1:
        raise UserError("--map is for one biomarker; choose it with --label")
    keys = table[key_column(labels, table, key)]
    rows = table.drop(columns=["slide", "slide_id", *BIOMARKERS, *sources.values()], errors="ignore")
    for biomarker, column in sources.items():
        rows[biomarker] = mapped_labels(labels, table[column], biomarker, rules)
    for column in {"annotation", *IHC_FILES} & set(rows):
        rows[column] = [
            relative(locate(cell, labels.parent), out) if cell not in ("", "NA") else "" for cell in rows[column]
        ]
    by_key = {name: own.index for name, own in keys.groupby(keys.str.casefold()) if name}
    records, unmatched = [], []
    used: set[int] = set()
    for slide, slide_id in slides_in(folder, out):
        found = next((by_key[name] for name in names_of(slide, slide_id) if name in by_key), None)
        problem = (
            "no row in the table" if found is None else refusal(slide, rows.loc[found].filter([*sources, "patient"]))
        )
        used.update([] if found is None else found)
        if problem or found is None:
            unmatched.append(["slide", relative(slide, folder), problem])
        else:
            records.append(record(slide, slide_id, keys[found[0]], rows.loc[found], out))
    unmatched += [
        ["slide", relative(file, folder), "the download is unfinished"] for file in sorted(folder.rglob("*.partial"))
    ]
    unmatched += [
        ["row", f"row {number}: {name}", "no slide in the folder"]
        for number, name in keys.items()
        if number not in used
    ]
    write_csv(out / "unmatched.csv", pd.DataFrame(unmatched, columns=["kind", "name", "reason"]))
    if not records:
        raise UserError(
            f"no slide matches a row of {labels}; see {out / 'unmatched.csv'}, and choose the column with --key"
        )
    cohort = pd.DataFrame(records).fillna("")
    twins = cohort.slide_id.str.casefold().duplicated(keep=False)
    cohort.loc[twins, "slide_id"] += "-" + (
        cohort[twins].groupby(cohort.slide_id.str.casefold()).cumcount() + 1
    ).astype(str)
    write_csv(out / "cohort.csv", cohort)
    return summary(cohort, list(sources), Counter(f"{kind}s: {reason}" for kind, _, reason in unmatched), out)


def relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, start.resolve())).as_posix()


def refusal(slide: Path, rows: pd.DataFrame) -> str:
    if (sample := TCGA_SAMPLE.search(slide.name)) and int(sample["type"]) >= FIRST_NORMAL_SAMPLE:
        return "normal tissue, by its barcode"
    return "its rows in the table disagree" if len(rows.drop_duplicates()) > 1 else ""


def record(slide: Path, slide_id: str, key: str, rows: pd.DataFrame, out: Path) -> dict[str, str]:
    """Where a patient has several rows, a column is kept only if they agree on it."""
    agreed = {str(name): cells.iloc[0] if cells.nunique() == 1 else "" for name, cells in rows.items()}
    barcode, sample = patient_from_name(slide), TCGA_SAMPLE.search(slide.name)
    patient = barcode or agreed.get("patient") or key
    first = {"slide": relative(slide, out), "slide_id": slide_id, "patient": patient}
    first |= {name: agreed[name] for name in BIOMARKERS if name in agreed}
    first |= {"site": agreed.get("site") or barcode.split("-")[1]} if barcode else {}
    if sample and sample["slide"]:
        first["preparation"] = "diagnostic" if sample["slide"].upper() == "DX" else "frozen"
    return first | {name: cell for name, cell in agreed.items() if name not in first}


def summary(cohort: pd.DataFrame, biomarkers: list[str], unmatched: Counter[str], out: Path) -> str:
    lines = [f"{len(cohort)} slides of {cohort.patient.nunique()} patients: {out / 'cohort.csv'}"]
    for name in biomarkers:
        counts = cohort.drop_duplicates(["patient", name])[name].replace("", "with no label").value_counts()
        lines.append(f"{name}, by patient: " + ", ".join(f"{count} {label}" for label, count in counts.items()))
    if "preparation" in cohort and (frozen := int((cohort.preparation == "frozen").sum())):
        lines.append(
            f"{frozen} slides are frozen sections, which look unlike diagnostic ones; see the preparation column"
        )
    lines += [f"Not matched, {count} {what} ({out / 'unmatched.csv'})" for what, count in unmatched.items()]
    return "\n".join(lines)
