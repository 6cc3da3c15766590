"""Recognises melapath's columns under the names that people give them.

A column that was taken for clinical data by mistake would change a result unseen. So another usual spelling is read
as the column that it means, and a likely typing error is refused.
"""

import difflib
import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say

IDENTIFIER = "(id|identifier|no|nr|num|number|code|barcode)"
FILE = "(file|filename|path|filepath|xml|json|geojson)"
SPELLINGS = {
    "slide": ["slide(file|path|filepath)"],
    "features": ["(feature|feat)s?(file|filename|path|filepath)?"],
    "patient": [f"(bcr|id)?(patient|subject|participant){IDENTIFIER}?|(pat|pt|p)id", f"case{IDENTIFIER}?"],
    "annotation": [f"(tumou?r)?(annotation|outline)s?{FILE}?"],
    "ihc_annotation": [f"ihc(annotation|outline)s?{FILE}?"],
    "ihc_slide": [f"ihcslides?{FILE}"],
    "mpp": ["(slide)?mpp(?!y).*|.*(um|microns?)(per)?(px|pixel)|pixel(size|spacing)(um)?"],
    "split": ["(data|dataset)?split(name|set)?|(split)?train(val(idation)?)?test(split)?"],
    "site": [f"site(name|{IDENTIFIER})"],
}
"""Patterns for each column, with the likelier first. They match a name's letters and digits, less any final s."""
# A shorter name is a slip away from real words: site from size, and slide from side.
MIN_LETTERS_FOR_TYPOS = 7
MIN_TYPO_SIMILARITY = 0.87


def with_meant_columns(path: Path, table: pd.DataFrame, known: Collection[str]) -> pd.DataFrame:
    """Add each of the `known` columns that is absent or empty, but stands under another spelling.

    The column stays under that spelling too, since a fused model may ask for it.
    """
    for column in known:
        if column in table and any(table[column]):
            continue
        others = unknown_columns(table, column, known)
        spellings = likeliest_spellings(table, others, column, known)
        if not spellings:
            refuse_typos(path, others, column, known)
            continue
        first, *rivals = spellings
        for rival in rivals:
            if not table[rival].equals(table[first]):
                raise UserError(f"'{first}' and '{rival}' could both be the {column}", f"name one '{column}'", path)
        say(f"{path}: the column '{first}' is read as '{column}'")
        table = table.assign(**{column: table[first]})
    return table


def unknown_columns(table: pd.DataFrame, column: str, known: Collection[str]) -> list[str]:
    """Return the names in the table that might stand for `column`."""
    names = [name for name in table.columns if name not in known]
    if column in table and "classes" in table:
        # Beside an empty threshold, threshold_1 is that of a class.
        return [name for name in names if not name.startswith(f"{column}_")]
    return names


def likeliest_spellings(table: pd.DataFrame, names: list[str], column: str, known: Collection[str]) -> list[str]:
    """Return those of the names that are the likeliest to mean `column`. There are several only if they tie."""
    spellings = [name for name in names if meant_by(name, known) == column]
    if column in table:  # It is empty, and another empty column would add nothing.
        spellings = [name for name in spellings if any(table[name])]
    best = max((likelihood(name, column) for name in spellings), default=0)
    return [name for name in spellings if likelihood(name, column) == best]


def refuse_typos(path: Path, names: list[str], column: str, known: Collection[str]) -> None:
    for name in names:
        if is_typo(name, column) and not meant_by(name, known):
            raise UserError(f"is the column '{name}' meant as '{column}'? Name it so, or less alike", path=path)


def meant_by(name: str, known: Collection[str]) -> str | None:
    """Return the first of the `known` columns that `name` is a spelling of."""
    for column in known:
        if likelihood(name, column):
            return column
    return None


def likelihood(name: str, column: str) -> int:
    """Return a rank for how likely `name` is to mean `column`: highest for its own letters, and 0 if it does not."""
    patterns = [letters_and_digits(column), *SPELLINGS.get(column, [])]
    for position, pattern in enumerate(patterns):
        if re.fullmatch(f"({pattern})s?", letters_and_digits(name)):
            return len(patterns) - position
    return 0


def is_typo(name: str, column: str) -> bool:
    """Return whether `name` is `column` with two neighbouring letters swapped or, if it is long, with one slip."""
    typed = letters_and_digits(name)
    correct = letters_and_digits(column)
    swaps = [correct[:at] + correct[at + 1] + correct[at] + correct[at + 2 :] for at in range(len(correct) - 1)]
    if typed in swaps:
        return True
    if len(correct) < MIN_LETTERS_FOR_TYPOS:
        return False
    stem = typed.removesuffix("id")
    similarity = difflib.SequenceMatcher(None, stem, correct).ratio()
    return similarity >= MIN_TYPO_SIMILARITY and abs(len(stem) - len(correct)) <= 1


def letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]", "", name.replace("μ", "u"))
