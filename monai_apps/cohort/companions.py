"""Files that lie among slides and are not to be scored: melapath's own pictures, masks, thumbnails and IHC."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from monai_apps.output.conversion import is_old_picture

Words = tuple[str, ...]

PNG_MARK = {"Software": "melapath"}
PLAIN_SUFFIXES = {".png", ".jpg", ".jpeg"}
PICTURE = re.compile(r"(\w*mask|macro|thumb(nail)?|overview|preview|heatmap|segmentation|overlay)s?")
# Other files are named so too, as in label_1/a.svs, so these count only at the end of a picture's name.
LAST_WORD_OF_PICTURE = re.compile(r"(label|seg|annotation|map)s?")
STAIN = re.compile(r"\w*ihc\d*|ve1|sox10|hmb45|melana|mart1|prame|ki67|mib1|pdl1|mitf|phh3")
# These may as well be the study's name, a label or a case number.
PERHAPS_STAIN = re.compile(r"n?bap1|braf|v600e|s100|cd\d+")
# This is the gap in a name such as Ki-67, Melan A or PD-L1.
GAP_IN_STAIN = re.compile(r"(?<![a-z])(sox|hmb|melan|mart|ki|mib|pd|bap)[-_ ](?=\d|a\b|l1)")
HE = re.compile(r"(?<![a-z])(he|h&e|h_e|hne)(?![a-z])")


def is_melapath_picture(file: Path) -> bool:
    """Return whether melapath drew this picture."""
    if file.suffix.lower() != ".png":
        return False
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["PNG"]) as image:
        is_marked = PNG_MARK.items() <= image.info.items()
        return is_marked or is_old_picture(file)
    return False


def is_set_aside(file: Path, folder: Path) -> bool:
    """Return whether the file lies in a folder such as `masks` or `IHC`, below `folder`."""
    words = folder_words(file, folder)
    return any(matching(pattern, words) for pattern in (PICTURE, STAIN, PERHAPS_STAIN))


def is_named_as_picture(file: Path, folder: Path) -> bool:
    """Return whether an image is a mask or a thumbnail, by its own name or that of a folder below `folder`."""
    if file.suffix.lower() not in {*PLAIN_SUFFIXES, ".tif", ".tiff"}:
        return False
    words = words_of(file.stem)
    if matching(PICTURE, words + folder_words(file, folder)):
        return True
    return bool(matching(LAST_WORD_OF_PICTURE, words[-1:]))


def pictures_of_scans(files: Sequence[Path]) -> set[Path]:
    """Return the files that are named after a scan among `files`, and are plain pictures or have no colour."""
    scans = {words_of(file.stem): file for file in files if file.suffix.lower() not in PLAIN_SUFFIXES}
    shortened_names = {start for name in scans for start in starts_of(name)[:-1]}
    pictures = set()
    for file in files:
        name = words_of(file.stem)
        starts_with_scan = any(start in scans and scans[start] != file for start in starts_of(name))
        if not starts_with_scan and name not in shortened_names:
            continue
        if file.suffix.lower() in PLAIN_SUFFIXES or is_colourless(file):
            pictures.add(file)
    return pictures


def is_colourless(file: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["TIFF"]) as image:
        return len(image.getbands()) == 1
    return False


def stain_words(files: Sequence[Path], folder: Path) -> dict[Path, str]:
    """Return, for each slide that is IHC by its name or its folder's, the word that says so."""
    names = {file: words_of(file.stem) for file in files}
    folders = {file: folder_words(file, folder) for file in files}
    name_stains = stains_in_names(list(names.values()))
    folder_stains = stains_in_folders(names, folders)

    stain_of = {}
    for file, name in names.items():
        stains = matching(STAIN, name + folders[file])
        stains += [word for word in name[1:] if word in name_stains]
        stains += [word for word in folders[file] if word in folder_stains]
        if stains and not HE.search(file.stem.casefold()):
            stain_of[file] = stains[0]
    return stain_of


def stains_in_names(names: Sequence[Words]) -> set[str]:
    """Return the doubtful words that are stains here, since a case has a slide with one and a slide without.

    An example is P1_BAP1 beside P1_HE.
    """
    cases = set()
    for name in names:
        if matching(PERHAPS_STAIN, name[1:]):
            continue
        for start in starts_of(name):
            # A case's name is the whole name, or ends before a word of letters.
            if start == name or name[len(start)].isalpha():
                cases.add(start)

    stains = set()
    for name in names:
        for place, word in enumerate(name):
            case = name[:place]
            if PERHAPS_STAIN.fullmatch(word) and case in cases and re.search(r"\d", case[-1]):
                stains.add(word)
    return stains


def stains_in_folders(names: dict[Path, Words], folders: dict[Path, Words]) -> set[str]:
    """Return the doubtful words that are stains here, since a slide in a folder of that name has a namesake outside.

    An example is BAP1/P1 beside P1_HE.
    """
    doubtful_words = {file: matching(PERHAPS_STAIN, words) for file, words in folders.items()}
    names_outside = set()
    for file, name in names.items():
        if not doubtful_words[file]:
            names_outside.add(tuple(word for word in name if word != "he"))

    stains = set()
    for file, name in names.items():
        if name in names_outside:
            stains.update(doubtful_words[file])
    return stains


def words_of(name: str) -> Words:
    """Split a name into words in lower case. The name of a stain stays one word."""
    without_gaps = GAP_IN_STAIN.sub(r"\1", name.casefold())
    return tuple(re.findall(r"[^\W_]+", without_gaps))


def folder_words(file: Path, folder: Path) -> Words:
    """Return the words in the names of the folders between the two. One that also says H&E may hold anything."""
    words: Words = ()
    for name in file.relative_to(folder).parts[:-1]:
        if not HE.search(name.casefold()):
            words += words_of(name)
    return words


def starts_of(words: Words) -> list[Words]:
    """Return the first word, the first two, and so on up to all of them."""
    return [words[:length] for length in range(1, len(words) + 1)]


def matching(pattern: re.Pattern[str], words: Words) -> list[str]:
    return [word for word in words if pattern.fullmatch(word)]
