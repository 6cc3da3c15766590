"""What a model predicts, and how people spell its classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from monai_apps.base.cells import MISSING, column_name
from monai_apps.base.errors import UserError

CALL_THRESHOLD = 0.5
INDETERMINATE = "indeterminate"
TUMORNET_COVER = 0.5
"""A tile that is at least this much outlined is tumour to TumorNet."""
MAX_NAME, MAX_CLASSES = 40, 20

AMBIGUOUS_BAP1 = re.compile(r"(n?bap1)? ?(pos(itive)?|neg(ative)?|[-+01]|[01]\.0|yes|no|true|false)")
# These would name the same files or columns as melapath's own.
TAKEN_NAMES = {"answers", "nuclei", "overlap", "overlays", "overview", "report"}
TAKEN_NAMES |= {"slide", "features", "slide_id", "patient", "annotation", "mpp", "split"}
UNUSABLE_CLASS = re.compile(rf"^[@%]|[$|]|^({INDETERMINATE}|independent|fold\d.*)?$", re.IGNORECASE)


def plain(cell: str) -> str:
    return re.sub(r"(?<=\w)[-_\s]+(?=\w)", " ", cell.strip().casefold())


def class_key(cell: str) -> str:
    """A spreadsheet turns 1 into 1.0, and YAML turns yes into true."""
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain(cell))
    return {"true": "yes", "false": "no"}.get(text, text)


@dataclass(frozen=True)
class Task:
    """A column of the manifest, and its classes. Of two, the second is the finding."""

    name: str
    classes: tuple[str, ...]
    title: str
    spellings: tuple[str, ...] = ()
    """For each class, a pattern. Without any, a class is written by its name."""
    phrases: tuple[str, ...] = ()
    outlined: bool = False
    """Whether outlines label each tile. Such a model finds an area, and makes no call."""

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2

    def phrase(self, number: int) -> str:
        return self.phrases[number] if self.phrases else f"{self.title} {self.classes[number]}"

    def columns(self, stem: str = "probability") -> list[str]:
        """In a table: one column for two classes, which is the finding's, and else one for each."""
        return [stem] if self.is_binary else [f"{stem}_{name}" for name in self.classes]

    def parse(self, cell: str) -> str | None:
        """The class, or None for an empty label. Raises ValueError with a message for the user."""
        for number, name in enumerate(self.classes):
            if (
                re.fullmatch(self.spellings[number], plain(cell))
                if self.spellings
                else class_key(name) == class_key(cell)
            ):
                return name
        if MISSING.fullmatch(plain(cell)):
            return None
        choices = " or ".join(self.classes)
        if self == BAP1 and AMBIGUOUS_BAP1.fullmatch(plain(cell)):
            raise ValueError(f"bap1 '{cell}' is ambiguous, since labs use it both ways; write {choices}")
        raise ValueError(f"{self.name} '{cell}' is not understood; write {choices}, or leave it empty")


TUMOR = Task("tumornet", ("other", "tumor"), "Tumour", phrases=("other tissue", "tumour"), outlined=True)
BAP1 = Task("bap1", ("retained", "lost"), "BAP1", (r"(n?bap1 )?(retained|intact|preserved)", r"(n?bap1 )?(lost|loss)"))
BRAF = Task(
    "braf",
    ("wildtype", "mutant"),
    "BRAF",
    (
        r"(braf ?)?(wild ?type|wt|negative|neg|not detected|0|no|false)",
        # V600V is a silent change, and so no mutation.
        r"(braf ?)?(mutant|mutated|mutation|mut|positive|pos|detected|1|yes|true"
        r"|(p\.)?(v600[ekdrmg]?|k601e|val600(glu|lys|asp|arg))( (mutant|mutated|mutation|positive))?)",
    ),
    ("BRAF wild type", "BRAF mutant"),
)
SPLIT = Task(
    "split",
    ("train", "val", "calibration", "test"),
    "",
    ("train(ing)?", "val(id(ation)?)?", "calibration", "test(ing)?"),
)
BIOMARKERS = {task.name: task for task in (BAP1, BRAF)}
"""Their columns are read in every manifest."""
BUILT_IN = {TUMOR.name: TUMOR} | BIOMARKERS


def name_for(column: str) -> str:
    """A column's name as a model's, which names files."""
    name = re.sub(r"[^\w-]+", "_", column).strip("_-")
    return name.casefold() if name.casefold() in BUILT_IN else name


def task_named(column: str, classes: Sequence[str] | None = None) -> Task:
    name, own = name_for(column), BUILT_IN.get(name_for(column))
    if own and tuple(map(class_key, classes or own.classes)) == own.classes:
        return own
    if not 0 < len(name) <= MAX_NAME or name.casefold() in TAKEN_NAMES or own == TUMOR:
        raise UserError(f"'{column}' cannot be a target; give its column another name, of up to {MAX_NAME} characters")
    if not classes or not 2 <= len({*map(class_key, classes)}) == len(classes) <= MAX_CLASSES:
        raise UserError(f"{name} has the classes {list(classes or [])}; give 2 to {MAX_CLASSES} different ones")
    if unusable := [one for one in classes if UNUSABLE_CLASS.search(one) or len(one) > MAX_NAME]:
        raise UserError(f"'{unusable[0]}' cannot name a class of {name}; give it a short, plain name in the manifest")
    return Task(name, tuple(classes), own.title if own else name.replace("_", " "))


def task_of(row: Mapping[str, object]) -> Task:
    """Of a row of predictions.csv."""
    return task_named(str(row["model"]), str(row["classes"]).split("|") if row.get("classes") else None)


def column_of(name: str, columns: Sequence[str]) -> str | None:
    """The column of a table that a target is named after."""
    return next((column for column in columns if name_for(column) == column_name(name_for(name))), None)
