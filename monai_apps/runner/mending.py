"""What a person has said of a scan stays with it, until a manifest says otherwise."""

from dataclasses import replace
from pathlib import Path

from monai_apps.cohort.entry import SlideEntry
from monai_apps.results.record import Record
from monai_apps.results.record_folder import RecordFolder
from monai_apps.results.source import Source


def last_result_for(entry: SlideEntry, folder: RecordFolder) -> Record | None:
    """Return the slide's latest result or, if its row has none, that of the same scan under another id."""
    record = folder.namesakes(entry.slide_id).get(entry.slide_id)
    if record and record.is_result:
        return record
    elsewhere = folder.results_for_scan(entry.scan) if folder.ids_by_scan else []
    return elsewhere[-1] if elsewhere else None


def as_mended(entry: SlideEntry, record: Record, out: Path) -> SlideEntry:
    """Return the entry with the patient, scale, scene, outline and clinical values that its scan was given before."""
    entry = replace(entry, patient=entry.patient or record.patient)
    if record.source is None:
        return entry
    before = record.source.entry(entry.slide_id, entry.patient, out)
    if "mpp" not in entry.stated:
        entry = replace(entry, mpp=entry.mpp or before.mpp)
    if "scene" not in entry.stated:
        entry = replace(entry, scene=entry.scene or before.scene)
    if "site" not in entry.stated:
        entry = replace(entry, site=entry.site or before.site)
    if "annotation" not in entry.stated and entry.annotation is None:
        entry = with_outline_of(entry, record.source, out)
    if record.source.was_named:  # Then it is an H&E slide, whatever its name suggests.
        entry = replace(entry, set_aside=None, stated=entry.stated | {"slide"})
    covariates = before.covariates | entry.covariates
    return replace(entry, fallback_mpp=entry.fallback_mpp or before.fallback_mpp, covariates=covariates)


def with_outline_of(entry: SlideEntry, source: Source, out: Path) -> SlideEntry:
    """Return the entry with the outline that it had then."""
    before = source.entry(entry.slide_id, entry.patient, out)
    if before.annotation is None:
        return replace(entry, annotation=None)
    return replace(
        entry,
        annotation=before.annotation,
        tumor_label=entry.tumor_label or before.tumor_label,
        ihc_annotation=before.annotation if before.stain_in_annotation else entry.ihc_annotation,
    )
