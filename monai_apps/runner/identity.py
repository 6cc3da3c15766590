"""Which row of a folder a slide belongs to. A slide is its scan, and its name only points at one."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, SlideError
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import id_as_given, is_same_patient, namesake_id
from monai_apps.cohort.inputs import FEATURE_SUFFIXES
from monai_apps.results.corrections import Corrections
from monai_apps.results.record import Record, ScanPicture
from monai_apps.results.record_folder import RecordFolder
from monai_apps.slides.formats.dicom import is_dicom


class Place(NamedTuple):
    """The row that a slide has in a folder."""

    slide_id: str
    is_rescan: bool = False


def place_of(entry: SlideEntry, folder: RecordFolder) -> Place:
    """Return a slide's row: the one that it has, that of the scan that it replaces, or else a new one."""
    rows = folder.namesakes(entry.slide_id)
    own = [rows[entry.slide_id]] if entry.slide_id in rows else []
    others = [record for record in reversed(rows.values()) if record not in own]
    is_exact = id_as_given(entry.slide_id) != entry.slide_id  # An id with a suffix means that very row.
    groups = [own] if is_exact else [own, others]

    if not os.path.exists(entry.slide):  # noqa: PTH110 (Path.exists raises on a long path)
        if record := row_of_missing(entry, [record for group in groups for record in group]):
            return Place(record.slide_id)
    else:
        for group in groups:
            if record := next((record for record in group if is_same_scan(record, entry, folder)), None):
                return Place(record.slide_id)
            if record := next((record for record in group if is_rescan_of(record, entry)), None):
                return Place(record.slide_id, is_rescan=True)
        if record := row_under_another_name(entry, folder):
            return Place(record.slide_id)

    free_ids = [record.slide_id for group in groups for record in group if is_stale_failure(record, entry)]
    if not any(slide_id.lower() == entry.slide_id.lower() for slide_id in rows):
        free_ids.append(entry.slide_id)
    for slide_id in free_ids:
        if not Corrections(folder.out / slide_id).is_of_another_scan(entry):
            return Place(slide_id)
    return Place(new_namesake_id(entry, taken=list(rows)))


def path_of(entry: SlideEntry) -> str:
    return os.path.realpath(entry.slide)


def may_be_patient_of(record: Record, entry: SlideEntry) -> bool:
    return not entry.patient or is_same_patient(entry.patient, record.patient)


def is_same_scan(record: Record, entry: SlideEntry, folder: RecordFolder) -> bool:
    if record.scan:
        if record.source and "scene" not in entry.stated and entry.scene is None:
            entry = replace(entry, scene=record.source.settings["scene"])
        # Its features may be given without the slide, or the slide added to them.
        has_same_features = (
            not entry.has_pixels and entry.scan is not None and entry.scan == record.inputs.get("features")
        )
        return record.scan in entry.scans or has_same_features
    # The record has no digest: its file was empty or missing, or a release wrote it.
    if record.slide_path:
        return record.slide_path == path_of(entry) and may_be_patient_of(record, entry)
    if record.picture:
        return shows_picture(entry, record.picture)
    return folder.layout.trusts_names and (not record.patient or may_be_patient_of(record, entry))


def shows_picture(entry: SlideEntry, picture: ScanPicture) -> bool:
    """Return whether a slide looks like a result's, at the scale that it is given now or at the file's own."""
    for candidate in (entry, replace(entry, mpp=None)) if entry.mpp else (entry,):
        with suppress(SlideError, NoCall):
            if picture.matches(candidate.survey()):
                return True
    return False


def is_rescan_of(record: Record, entry: SlideEntry) -> bool:
    """Only a manifest that gives the same id and the same patient can say that one scan replaces another."""
    return "slide_id" in entry.stated and bool(entry.patient) and is_same_patient(entry.patient, record.patient)


def row_of_missing(entry: SlideEntry, rows: Sequence[Record]) -> Record | None:
    """Return the row of a slide whose file is gone: the latest that had its path, or else the one with its id."""
    possible = [record for record in rows if may_be_patient_of(record, entry) and may_be_features_of(record, entry)]
    at_same_path = [record for record in possible if record.slide_path == path_of(entry)]
    if at_same_path:
        return max(at_same_path, key=lambda record: record.time)
    return next((record for record in possible if record.slide_id == entry.slide_id), None)


def may_be_features_of(record: Record, entry: SlideEntry) -> bool:
    """Without its file, a slide may still be scored from its features, and so it is known by them."""
    if not entry.scans or is_rescan_of(record, entry):
        return True
    if features := record.inputs.get("features"):
        return features in entry.scans
    return record.slide_path == path_of(entry)


def row_under_another_name(entry: SlideEntry, folder: RecordFolder) -> Record | None:
    """Return the row of a scan that was found in a folder before, and had another id then.

    A DICOM series is named after whichever file came first. And release 0.2.0 had its own suffix for namesakes.
    """
    if entry.stated or not folder.histories:
        return None
    path = Path(path_of(entry))
    for record in folder.results_for_scan(entry.scan):
        if record.source is None or record.source.was_named or Path(record.slide_path).parent != path.parent:
            continue
        if is_dicom(path) or re.fullmatch(rf"{re.escape(entry.slide_id)}-[0-9a-f]{{6}}", record.slide_id):
            return record
    return None


def is_stale_failure(record: Record, entry: SlideEntry) -> bool:
    """Return whether a row holds only the failure of a file that this one has replaced, or that is gone."""
    if record.is_result:
        return False
    was_of_features = Path(record.slide_path).suffix.lower() in FEATURE_SUFFIXES and entry.has_pixels
    if record.slide_path == path_of(entry) or (was_of_features and may_be_patient_of(record, entry)):
        return True
    return not os.path.exists(record.slide_path) and (not record.patient or may_be_patient_of(record, entry))  # noqa: PTH110


def new_namesake_id(entry: SlideEntry, taken: Sequence[str]) -> str:
    distinct = entry.scans[0] if entry.scans else digest(path_of(entry), entry.patient)
    taken_ids = {slide_id.lower() for slide_id in taken}
    while namesake_id(entry.slide_id, distinct).lower() in taken_ids:
        distinct = digest(distinct)
    return namesake_id(entry.slide_id, distinct)
