"""The classes of each model, and how people spell them."""

import re

CLASSES = {"tumornet": ("other", "tumor"), "bap1": ("retained", "lost"), "braf": ("wildtype", "mutant")}
"""The second class is the one whose probability a model gives."""
BIOMARKERS = ("bap1", "braf")
CALL_THRESHOLD = 0.5
INDETERMINATE = "indeterminate"
TUMORNET_COVER = 0.5
"""A tile that is at least this much outlined is tumour to TumorNet."""

MISSING = re.compile(r"|n/?a|#n/a|nan|null|unknown|not (tested|done|available)|\?")
SPELLINGS = {
    "bap1": {
        "retained": r"(n?bap1 )?(retained|intact|preserved)",
        "lost": r"(n?bap1 )?(lost|loss)",
    },
    "braf": {
        "wildtype": r"(braf ?)?(wild ?type|wt|negative|neg|not detected|0|no|false)",
        # V600V is a silent change, and so no mutation.
        "mutant": r"(braf ?)?(mutant|mutated|mutation|mut|positive|pos|detected|1|yes|true"
        r"|(p\.)?(v600[ekdrmg]?|k601e|val600(glu|lys|asp|arg))( (mutant|mutated|mutation|positive))?)",
    },
    "split": {
        "train": r"train(ing)?",
        "val": r"val(id(ation)?)?",
        "calibration": r"calibration",
        "test": r"test(ing)?",
    },
}
AMBIGUOUS_BAP1 = re.compile(r"(n?bap1)? ?(pos(itive)?|neg(ative)?|[-+01]|[01]\.0|yes|no|true|false)")


def parse_label(column: str, cell: str) -> str | None:
    """The standard spelling, or None for an empty label. Raises ValueError with a message for the user."""
    text = re.sub(r"(?<=\w)[-_\s]+(?=\w)", " ", cell.strip().casefold())
    if MISSING.fullmatch(text):
        return None
    for name, pattern in SPELLINGS[column].items():
        if re.fullmatch(pattern, text):
            return name
    choices = " or ".join(SPELLINGS[column])
    if column == "bap1" and AMBIGUOUS_BAP1.fullmatch(text):
        raise ValueError(f"bap1 '{cell}' is ambiguous, since labs use it both ways; write {choices}")
    raise ValueError(f"{column} '{cell}' is not understood; write {choices}, or leave it empty")
