"""INPUT of a command: a manifest, slide files or folders."""

import errno
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from monai_apps.base.errors import NoSlides, UserError, listed, some
from monai_apps.base.progress import say
from monai_apps.cohort.companions import is_named_as_picture, is_own_picture, pictures_of_scans, stain_words
from monai_apps.cohort.manifest import SlideEntry, default_id, identity_problems, patient_from_name, read_manifest
from monai_apps.slides.formats.containers import UNREAD
from monai_apps.slides.formats.dicom import is_dicom, is_dicom_image, series_in

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xlsm"}
FEATURE_SUFFIXES = {".h5", ".hdf5", ".pt", ".pth", ".npy"}
SLIDE_SUFFIXES = {
    *(".svs", ".tif", ".tiff", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".svslide", ".bif", ".czi", ".avs"),
    *(".qptiff", ".btf", ".tf2", ".tf8", ".dcm", ".png", ".jpg", ".jpeg"),
    # These do not open, but a row that says so is better than a slide passed over in silence.
    *UNREAD,
}


def gather_entries(
    inputs: Sequence[Path],
    *,
    labelled: bool = False,
    mpp: float | None = None,
    tumor_label: str | None = None,
    skip: Path | None = None,
    watched: bool = False,
) -> list[SlideEntry]:
    """`skip` is the output folder, whose pictures are not slides even if it lies in an input folder.

    A `watched` folder is read again and again, so nothing is said of it, and its ids may clash.
    """
    entries = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder; check the path")
        if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
            entries += read_manifest(path, labelled=labelled, mpp=mpp, tumor_label=tumor_label)
            continue
        found = scans_in(path, skip, watched) if path.is_dir() else [SlideEntry(slide=path, slide_id=default_id(path))]
        for entry in found:
            features = entry.slide if entry.slide.suffix.lower() in FEATURE_SUFFIXES else None
            entries.append(replace(entry, features=features, patient=patient_from_name(entry.slide), fallback_mpp=mpp))
    if watched:
        return entries
    if problems := identity_problems(entries):
        raise UserError(listed(problems))
    if mpp is not None:
        served = sum(entry.mpp is None and entry.given_mpp is not None for entry in entries)
        if served < len(entries):
            say(f"--mpp serves {served} of {len(entries)} slides; a manifest's mpp column overrides a file's own scale")
    return entries


def as_text(name: str) -> str:
    return name.encode(errors="replace").decode()


def is_loop(file: Path) -> bool:
    """A link that leads back to itself."""
    try:
        file.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def scans_in(folder: Path, skip: Path | None, watched: bool = False) -> list[SlideEntry]:
    """A mask is no slide, and is named. What may be one gets a row."""
    slides, root = dict(slides_in(folder, skip)), folder.resolve()
    if watched:  # Its series are many, though only one may have come.
        slides |= {file: default_id(file) for file in slides if file.parent == root and is_dicom(file)}
    pictures = [file for file in slides if is_named_as_picture(file, root)]
    if len(pictures) == len(slides):
        raise NoSlides(f"{folder}: by their names, only masks or thumbnails; if they are slides, name the files")
    if pictures and not watched:
        names = some([file.name for file in pictures])
        say(f"{folder}: passed over as masks or thumbnails, by their names: {names}. To use one, name the file")
    scans = sorted(slides.keys() - pictures)
    doubts = dict.fromkeys(pictures_of_scans(scans), "named after a scan beside it, as a thumbnail or a mask is")
    doubts |= {file: f"not H&E, by '{word}' in its name" for file, word in stain_words(scans, root).items()}
    reasons = {
        file: f"{doubt}; to score it, name the file itself, or list it in a manifest" for file, doubt in doubts.items()
    }
    for file in (file for file in scans if as_text(str(file)) != str(file)):
        slides[file], reasons[file] = as_text(slides[file]), "its path is not UTF-8 text; give it another name"
    return [SlideEntry(slide=file, slide_id=slides[file], set_aside=reasons.get(file, "")) for file in scans]


def slides_in(folder: Path, skip: Path | None = None) -> list[tuple[Path, str]]:
    """Every slide at any depth, with its default id. In a folder with none, every file of features."""
    folder = folder.resolve()
    skip = skip.resolve() if skip and skip.resolve() != folder and skip.resolve().is_relative_to(folder) else None
    found = [
        file
        for file in sorted(folder.rglob("*"))
        if (is_dicom_image(file) if is_dicom(file) else file.suffix.lower() in SLIDE_SUFFIXES | FEATURE_SUFFIXES)
        and not file.is_dir()
        and not is_loop(file)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not (skip and file.is_relative_to(skip))
        and not is_own_picture(file)
    ]
    files = [file for file in found if file.suffix.lower() not in FEATURE_SUFFIXES] or found
    dicom = set(filter(is_dicom, files))
    slides = [(file, file.stem) for file in files if file not in dicom] + series_ids(sorted(dicom), folder)
    if not slides:
        raise NoSlides(f"{folder}: no slides in this folder; name slide files, a folder of them or a manifest")
    return sorted(slides)


def series_ids(files: list[Path], root: Path) -> list[tuple[Path, str]]:
    """A PACS calls every patient's folders and files the same, so namesakes with no suffix get their whole path."""
    series = series_in(files)
    folders = Counter(levels[0].parent for levels in series)
    named = {first: first.parent if others and folders[first.parent] == 1 else first for first, *others in series}
    ids = {first: default_id(first) if place == first else place.name for first, place in named.items()}
    counts = Counter(name.casefold() for name in ids.values())
    twins = {first for first, name in ids.items() if counts[name.casefold()] > 1 and first.suffix.lower() != ".dcm"}
    return [(first, "_".join(named[first].relative_to(root).parts) if first in twins else ids[first]) for first in ids]
