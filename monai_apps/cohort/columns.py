"""Column names as people write them. One that is taken for clinical data by mistake would change a result unseen."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say

IDENTIFIER = "(id|identifier|no|nr|num|number|code|barcode)"
FILE = "(file|filename|path|filepath|xml|json|geojson)"
# Of a name's letters and digits, less any final s; the likelier first. Each name is also a spelling of itself.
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
# A shorter name is a slip away from real words: site from size, and slide from side.
TYPOS_FROM_LETTERS, TYPO_LIKENESS = 7, 0.87


def letters_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.replace("μ", "u"))


def likelihood(name: str, column: str) -> int:
    """How likely `name` is to mean `column`; 0 if it does not."""
    patterns = [letters_of(column), *SPELLINGS.get(column, [])]
    return next(
        (len(patterns) - n for n, one in enumerate(patterns) if re.fullmatch(f"({one})s?", letters_of(name))), 0
    )


def meant_by(name: str, known: Collection[str]) -> str | None:
    return next((column for column in known if likelihood(name, column)), None)


def is_typo(name: str, column: str) -> bool:
    typed, right = letters_of(name), letters_of(column)
    swaps = [right[:at] + right[at + 1] + right[at] + right[at + 2 :] for at in range(len(right) - 1)]
    if len(right) < TYPOS_FROM_LETTERS:
        return typed in swaps
    alike = difflib.SequenceMatcher(None, typed.removesuffix("id"), right).ratio() >= TYPO_LIKENESS
    return typed in swaps or (alike and abs(len(typed.removesuffix("id")) - len(right)) <= 1)


def with_meant_columns(path: Path, table: pd.DataFrame, known: Collection[str]) -> pd.DataFrame:
    """Add each of `known` that stands under another spelling. That one stays too: a fused model may ask for it."""
    for column in (column for column in known if not any(table.get(column, []))):
        # Beside an empty threshold, threshold_1 is that of a class.
        by_class = f"{column}_" if column in table and "classes" in table else " "
        others = [name for name in table if name not in known and not name.startswith(by_class)]
        found = [
            name for name in others if meant_by(name, known) == column and (column not in table or any(table[name]))
        ]
        found = [name for name in found if likelihood(name, column) == max(likelihood(one, column) for one in found)]
        if rivals := [name for name in found if not table[name].equals(table[found[0]])]:
            raise UserError(f"{path}: '{found[0]}' and '{rivals[0]}' could both be the {column}; name one '{column}'")
        if found:
            say(f"{path}: the column '{found[0]}' is read as '{column}'")
            table = table.assign(**{column: table[found[0]]})
        elif typos := [name for name in others if is_typo(name, column) and not meant_by(name, known)]:
            raise UserError(f"{path}: is the column '{typos[0]}' meant as '{column}'? Name it so, or less alike")
    return table
