"""The manifest: one row a slide."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from monai_apps.base.cells import as_number
from monai_apps.base.digests import digest, stamp
from monai_apps.base.errors import NoCall, NoSlides, SlideError, UserError, listed, some
from monai_apps.base.progress import say
from monai_apps.cohort.tables import MAX_ROWS, read_table
from monai_apps.slides.formats.dicom import is_dicom
from monai_apps.slides.reader import open_slide, scan_digest
from monai_apps.slides.slide import file_stamps
from monai_apps.tasks.task import BIOMARKERS, SPLIT, Task, column_of
from monai_apps.tiling.survey import Survey

FURTHER_FILES = ("ihc_slide", "ihc_annotation", "nuclei")
SOURCES = ("slide", "features")
KNOWN_COLUMNS = (
    *SOURCES,
    "slide_id",
    "patient",
    "annotation",
    "mpp",
    "scene",
    "split",
    "site",
    *BIOMARKERS,
    *FURTHER_FILES,
)
TCGA_PATIENT = re.compile(r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)
# An id names a folder among the batch's own files.
UNSAFE_ID = re.compile(r"^\.|[/\\\x00-\x1f]|\.(csv|html|json)$", re.IGNORECASE)
MAX_ID_BYTES = 200
BLANKS = ("", "na", "n/a", "nan")
NPY_HEADER_BYTES = 128


@dataclass(frozen=True, kw_only=True)
class SlideEntry:
    """One slide, with what is known about it."""

    slide: Path
    """With no slide, the file of its features."""
    slide_id: str
    features: Path | None = None
    patient: str = ""
    annotation: Path | None = None
    tumor_label: str | None = None
    mpp: float | None = None
    """The manifest's, which overrides the file."""
    fallback_mpp: float | None = None
    """The command's, for a file with no usable scale."""
    scene: int | None = None
    """Which of a file's scenes, from 1."""
    split: str = ""
    site: str = ""
    ihc_slide: Path | None = None
    ihc_annotation: Path | None = None
    nuclei: Path | None = None
    labels: dict[str, str] = field(default_factory=dict)
    covariates: dict[str, str] = field(default_factory=dict)
    row: int | None = None
    manifest: Path | None = field(default=None, compare=False)
    set_aside: str = ""
    """Why a file that was found in a folder is not scored."""

    @property
    def where(self) -> str:
        return str(self.slide) if self.row is None else f"row {self.row}"

    @property
    def patient_or_slide(self) -> str:
        """In statistics, a slide with no patient is a patient of its own."""
        return self.patient or f"slide {self.slide_id}"

    @property
    def facts(self) -> dict[str, str]:
        """The clinical columns, which a fused model may use."""
        return self.covariates | {"site": self.site}

    def has_label(self, task: Task) -> bool:
        return self.annotation is not None if task.outlined else task.name in self.labels

    def label(self, task: Task) -> int:
        return task.classes.index(self.labels[task.name])

    @property
    def has_pixels(self) -> bool:
        return self.slide != self.features

    @property
    def files(self) -> list[Path]:
        return [file for file in dict.fromkeys([self.slide, self.features, self.annotation]) if file]

    @property
    def scan(self) -> str | None:
        """The same for a copy of the slide under any name."""
        scan = known_scan(self.slide, stamp(self.slide))
        return digest(scan, self.scene) if scan and (self.scene or 1) > 1 else scan

    @property
    def scans(self) -> list[str]:
        """That of the slide, and that of its features."""
        both = [self.scan, self.features and known_scan(self.features, stamp(self.features))]
        return [scan for scan in dict.fromkeys(both) if isinstance(scan, str)]

    @property
    def given_mpp(self) -> float | None:
        """The scale that is used in place of the file's, if any is."""
        if (
            self.mpp is None
            and self.fallback_mpp is not None
            and not has_scale(self.slide, self.scene, stamp(self.slide))
        ):
            return self.fallback_mpp
        return self.mpp

    @property
    def stain_in_annotation(self) -> bool:
        return self.annotation is not None and self.annotation == self.ihc_annotation

    def fingerprint(self) -> str:
        """Changes with anything about this slide that could change its result."""
        outline = self.annotation and stamp(self.annotation)
        rare = filter(None, [self.features and stamp(self.features), self.scene, self.stain_in_annotation])
        return digest(file_stamps(self.slide), outline, self.given_mpp, self.tumor_label, self.set_aside, *rare)

    def survey(self) -> Survey:
        if self.set_aside:
            raise NoCall(self.set_aside)
        if not self.has_pixels:
            raise SlideError("only features are given, and this needs the slide itself; fill in the slide column")
        slide = open_slide(self.slide, self.mpp, self.fallback_mpp, self.scene)
        return Survey(slide, self.annotation, self.tumor_label, self.stain_in_annotation)


@lru_cache(maxsize=MAX_ROWS)
def known_scan(slide: Path, version: object) -> str | None:
    """Two arrays with no rows are alike without being copies."""
    scan = scan_digest(slide)
    return None if scan and slide.suffix == ".npy" and slide.stat().st_size <= NPY_HEADER_BYTES else scan


@lru_cache(maxsize=MAX_ROWS)
def has_scale(slide: Path, scene: int | None, version: object) -> bool:
    try:
        return bool(open_slide(slide, scene=scene))
    except SlideError:
        return False


def inputs_of(entries: Iterable[SlideEntry]) -> list[Path]:
    """What a command on these slides must leave as it is. Results may lie beside a DICOM series, in its folder."""
    named = (
        file
        for entry in entries
        for file in (entry.manifest, *entry.files, *(getattr(entry, name) for name in FURTHER_FILES))
    )
    return [file for file in dict.fromkeys(named) if file and os.path.isfile(file)]  # noqa: PTH113 (never raises)


def require_patients(entries: Sequence[SlideEntry]) -> None:
    if nameless := [f"{entry.where}: no patient; fill in that column" for entry in entries if not entry.patient]:
        raise UserError(f"{entries[0].manifest}: {listed(nameless)}")


def name_key(name: str) -> str:
    """The same for UM01, um01 and UM-01. 007 stays apart from 7, and 1-11 from 11-1."""
    words = re.findall(r"\d+|[^\W\d_]+|[^\w\s.-]", unicodedata.normalize("NFKC", name).casefold())
    return " ".join(words)


def default_id(slide: Path) -> str:
    """What follows the last dot of a DICOM file that is named by its UID is no suffix."""
    return slide.name if slide.suffix[1:].isdigit() and is_dicom(slide) else slide.stem


def patient_from_name(slide: Path) -> str:
    barcode = TCGA_PATIENT.search(slide.name)
    return barcode.group().upper() if barcode else ""


def read_manifest(
    path: Path,
    *,
    labelled: bool = True,
    tasks: Iterable[Task] = (),
    mpp: float | None = None,
    tumor_label: str | None = None,
) -> list[SlideEntry]:
    """Read a manifest, or list all that is wrong with it.

    `mpp` serves slides with no usable scale. Without `labelled`, labels and splits are not read, so that they cannot
    stand in the way of a prediction. `targets` are read as well as the built-in biomarkers.
    """
    unread = () if labelled else (*BIOMARKERS, "split")
    table = read_table(path, [], SOURCES, [column for column in KNOWN_COLUMNS if column not in unread])
    if "site" in table:  # Or one hospital could be on both sides of a split by site.
        table["site"] = table.site.groupby(table.site.map(name_key)).transform("first")
    wanted = (BIOMARKERS | {one.name: one for one in (*tasks, SPLIT) if not one.outlined}).values()
    columns = {column: one for one in wanted if labelled and (column := column_of(one.name, list(table)))}
    entries, problems = [], []
    for number, cells in table.to_dict("index").items():
        entry, wrong = parse_row(number, cells, path.absolute().parent, columns)
        problems += [f"row {number}: {problem}" for problem in wrong]
        if cells.get("slide") or entry.features:
            entries.append(replace(entry, fallback_mpp=mpp, tumor_label=tumor_label, manifest=path))
    problems += identity_problems(entries) + patient_conflicts(entries)
    if problems:
        raise UserError(f"{path}: {listed(problems)}")
    if not entries:
        raise NoSlides(f"{path}: no slides; add one row for each")
    if labelled and 0 < len(nameless := [entry.where for entry in entries if not entry.patient]) < len(entries):
        say(f"{path}: no patient in {some(nameless)}, as where cells were merged; each is taken for one of its own")
    return entries


def values_in(path: Path, name: str) -> str:
    """What a column holds, in words, for a target whose classes are not given."""
    table = read_table(path, [], SOURCES)
    if (column := column_of(name, list(table))) is None:
        raise UserError(f"{path}: no column '{name}'; choose the target from {some(list(table), 20)}")
    counts = table[column][table[column] != ""].value_counts()
    return some([f"{value} ({count})" for value, count in counts.items()], 20) or "nothing"


def parse_row(number: int, cells: dict[str, str], folder: Path, tasks: dict[str, Task]) -> tuple[SlideEntry, list[str]]:
    def optional_file(column: str) -> Path | None:
        return None if cells.get(column, "") in ("", "NA", "N/A") else locate(cells[column], folder)

    features = optional_file("features")
    slide = optional_file("slide") or features or locate(cells.get("slide", ""), folder)
    problems = [] if cells.get("slide") or features else ["no slide is named; fill in the path or remove the row"]
    parsed = {}
    for column, task in tasks.items():
        try:
            if label := task.parse(cells[column]):
                parsed[task.name] = label
        except ValueError as error:
            problems.append(str(error))
    mpp = None if cells.get("mpp", "").casefold() in BLANKS else as_number(cells["mpp"])
    if mpp is not None and not mpp > 0:
        problems.append(f"mpp '{cells['mpp']}' is not a positive number; write µm per pixel, such as 0.25")
    scene = None if cells.get("scene", "").casefold() in BLANKS else as_number(cells["scene"])
    if scene is not None and not (scene >= 1 and scene.is_integer()):
        problems.append(f"scene '{cells['scene']}' is not a whole number from 1; write which scene of the file to read")
        scene = None
    entry = SlideEntry(
        slide=slide,
        features=features,
        slide_id=cells.get("slide_id") or default_id(slide),
        # macOS spells an accented letter in two code points, which must not make a second patient.
        patient=unicodedata.normalize("NFC", cells.get("patient") or patient_from_name(slide)),
        annotation=optional_file("annotation"),
        ihc_slide=optional_file("ihc_slide"),
        ihc_annotation=optional_file("ihc_annotation"),
        nuclei=optional_file("nuclei"),
        mpp=mpp,
        scene=int(scene) if scene else None,
        split=parsed.pop("split", ""),
        site=unicodedata.normalize("NFC", cells.get("site", "")),
        labels=parsed,
        covariates={column: cell for column, cell in cells.items() if column not in (*KNOWN_COLUMNS, *tasks)},
        row=number,
    )
    return entry, problems


def locate(cell: str, folder: Path) -> Path:
    return folder / cell.strip('"').replace("\\", "/").replace("\0", "")


def identity_problems(entries: Sequence[SlideEntry]) -> list[str]:
    problems = []
    # Ids that differ only in case would share a folder on Windows and macOS.
    by_id: dict[str, SlideEntry] = {}
    by_file: dict[tuple[Path, int], SlideEntry] = {}
    by_patient: dict[str, SlideEntry] = {}
    for entry in entries:
        if (namesake := by_patient.setdefault(name_key(entry.patient), entry)).patient != entry.patient:
            problems.append(
                f"{entry.where}: the patient '{entry.patient}' is written '{namesake.patient}' in {namesake.where}; "
                "spell one patient one way, and give two patients different names"
            )
        if not entry.slide_id or UNSAFE_ID.search(entry.slide_id) or len(entry.slide_id.encode()) > MAX_ID_BYTES:
            problems.append(f"{entry.where}: the slide_id {entry.slide_id!r} cannot name a folder; give another")
        first = by_id.setdefault(entry.slide_id.casefold(), entry)
        twin = by_file.setdefault((entry.slide.resolve(), entry.scene or 1), entry)
        if first is not entry:
            problems.append(
                f"{entry.where}: the slide_id '{entry.slide_id}' is also that of {first.where}; "
                "give each slide its own in a manifest's slide_id column"
            )
        elif twin.patient != entry.patient:
            problems.append(
                f"{entry.where}: {entry.slide.name} is under patient '{entry.patient}' here and '{twin.patient}' "
                f"in {twin.where}; correct one"
            )
    return problems


def patient_conflicts(entries: Sequence[SlideEntry]) -> list[str]:
    seen: dict[tuple[str, str], dict[str, SlideEntry]] = defaultdict(dict)
    for entry in entries:
        for column, value in (entry.labels | {"split": entry.split}).items():
            if entry.patient and value:
                seen[entry.patient, column].setdefault(value, entry)
    return [
        f"patient '{patient}' has {column} "
        + " and ".join(f"'{value}' in {entry.where}" for value, entry in values.items())
        + f"; a patient has one {column}"
        for (patient, column), values in seen.items()
        if len(values) > 1
    ]
