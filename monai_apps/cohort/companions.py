"""Files that lie among slides and are none to score: melapath's own pictures, masks, thumbnails and IHC."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from monai_apps.output.release_files import written_by_release

PNG_MARK = {"Software": "melapath"}
PLAIN_SUFFIXES = {".png", ".jpg", ".jpeg"}
PICTURE = re.compile(r"(\w*mask|macro|thumb(nail)?|overview|preview|heatmap|segmentation|overlay)s?")
# Other files are named so too, as in label_1/a.svs, so these count only at the end of a picture's name.
LAST_WORD_OF_PICTURE = re.compile(r"(label|seg|annotation|map)s?")
STAIN = re.compile(r"\w*ihc\d*|ve1|sox10|hmb45|melana|mart1|prame|ki67|mib1|pdl1|mitf|phh3")
# These may as well be the study's name, a label or a case number.
PERHAPS_STAIN = re.compile(r"n?bap1|braf|v600e|s100|cd\d+")
HE = re.compile(r"(?<![a-z])(he|h&e|h_e|hne)(?![a-z])")


def words_of(name: str) -> list[str]:
    joined = re.sub(r"(?<![a-z])(sox|hmb|melan|mart|ki|mib|pd|bap)[-_ ](?=\d|a\b|l1)", r"\1", name.casefold())
    return re.findall(r"[^\W_]+", joined)


def folders_of(file: Path, folder: Path) -> list[str]:
    """The words in the names of the folders between the two. One that also says H&E may hold anything."""
    parts = [part for part in file.relative_to(folder).parts[:-1] if not HE.search(part.casefold())]
    return [word for part in parts for word in words_of(part)]


def is_set_aside(file: Path, folder: Path) -> bool:
    """In a folder such as masks or IHC."""
    return any(kind.fullmatch(word) for kind in (PICTURE, STAIN, PERHAPS_STAIN) for word in folders_of(file, folder))


def is_own_picture(file: Path) -> bool:
    if file.suffix.lower() != ".png":
        return False
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["PNG"]) as image:
        return PNG_MARK.items() <= image.info.items() or written_by_release(file)
    return False


def is_named_as_picture(file: Path, folder: Path) -> bool:
    """As a mask or a thumbnail, by its own name or that of a folder below `folder`."""
    if file.suffix.lower() not in {*PLAIN_SUFFIXES, ".tif", ".tiff"}:
        return False
    words = words_of(file.stem)
    anywhere = any(map(PICTURE.fullmatch, words + folders_of(file, folder)))
    return anywhere or any(map(LAST_WORD_OF_PICTURE.fullmatch, words[-1:]))


def stain_words(files: Sequence[Path], folder: Path) -> dict[Path, str]:
    """For each slide that is IHC by its name, the word that says so.

    A word that need not be a stain is one if some case has a slide with it and a slide without: P1_BAP1 beside P1_HE.
    """
    words = {file: words_of(file.stem) for file in files}
    plain = [own for own in words.values() if not any(map(PERHAPS_STAIN.fullmatch, own[1:]))]
    cases = {
        tuple(own[:length])
        for own in plain
        for length in range(1, len(own) + 1)
        if not own[length:][:1] or own[length].isalpha()
    }
    stains = {
        word
        for own in words.values()
        for place, word in enumerate(own)
        if PERHAPS_STAIN.fullmatch(word) and tuple(own[:place]) in cases and re.search(r"\d", own[place - 1])
    }
    in_stain_folder = {file: list(filter(PERHAPS_STAIN.fullmatch, folders_of(file, folder))) for file in files}
    elsewhere = {
        tuple(word for word in own if word != "he") for file, own in words.items() if not in_stain_folder[file]
    }
    stain_folders = {word for file, own in words.items() if tuple(own) in elsewhere for word in in_stain_folder[file]}
    found = {}
    for file, own in words.items():
        marks = [
            *filter(STAIN.fullmatch, own + folders_of(file, folder)),
            *(word for word in own[1:] if word in stains),
        ]
        marks += [word for word in in_stain_folder[file] if word in stain_folders]
        if marks and not HE.search(file.stem.casefold()):
            found[file] = marks[0]
    return found


def pictures_of_scans(files: Sequence[Path]) -> set[Path]:
    """Those that are named after a scan among `files`, and are plain pictures or have no colour."""
    scans = {tuple(words_of(file.stem)): file for file in files if file.suffix.lower() not in PLAIN_SUFFIXES}
    starts = {name[:length] for name in scans for length in range(1, len(name))}
    found = set()
    for file in files:
        own = tuple(words_of(file.stem))
        after_scan = own in starts or any(scans.get(own[:length], file) != file for length in range(1, len(own) + 1))
        if after_scan and (file.suffix.lower() in PLAIN_SUFFIXES or is_colourless(file)):
            found.add(file)
    return found


def is_colourless(file: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["TIFF"]) as image:
        return len(image.getbands()) == 1
    return False
