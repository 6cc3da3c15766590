"""A slide's answers in a pathologist's words."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from monai_apps.cohort.seen import SEEN_SPLITS
from monai_apps.results.prediction import Row, shown_in
from monai_apps.stats.calibration import BY_HAND, SCREEN, TOO_FEW
from monai_apps.tasks.task import CALL_THRESHOLD, INDETERMINATE, Task, task_of
from monai_apps.tiling.selection import TISSUE

SOURCES = {"outlines": "outlined", "tumornet": "found by TumorNet"}
SPLITS = {
    "train": "Learnt from",
    "val": "Tuned on",
    "calibration": "Calls set on",
    "test": "Tested on",
    "crossval": "Cross-validated on",
}
# A reason is its cause and what to do, with semicolons between. What to do starts with one of these.
ACTION = re.compile(
    r"(add|check|choose|close|convert|copy|correct|crop|draw|empty|export|fill|give|import|join|leave|name|open"
    r"|outline|run|save|scan|simplify|smooth|test|to score|unpack|use)\b"
)
LOOK = "look at the slide, and test the case in the usual way"


@dataclass(frozen=True, kw_only=True)
class Card:
    """`kind` is `firm`, `unproven`, `indeterminate`, `area`, `no_call` or `failed`."""

    title: str
    kind: str
    headline: str
    sentences: list[str]
    next_step: str = ""
    warnings: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    """The answers that other outlines gave."""


def sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def percent(probability: float) -> str:
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def kind_of(row: Row) -> str:
    if row["status"] != "ok":
        return str(row["status"])
    if task_of(row).outlined:
        return "area"
    if row["call"] == INDETERMINATE:
        return INDETERMINATE
    return "unproven" if row["caution"] or "no guarantee" in row["guarantee"] else "firm"


def headline_of(row: Row) -> str:
    if row["status"] != "ok":
        return "No call" if row["status"] == "no_call" else "The slide could not be used"
    if (task := task_of(row)).outlined:
        return f"{row['tumor_mm2']:.2f} mm² of tumour"
    if row["call"] == INDETERMINATE:
        return "Indeterminate: too close to call"
    if row["guarantee"].startswith(SCREEN):
        return f"Screen: {'test for' if row['call'] == task.classes[1] else 'unlikely to be'} {task.phrase(1)}"
    return f"Predicted: {task.phrase(task.classes.index(row['call']))}"


def basis_of(row: Row) -> str:
    if row["tumor_from"] == TISSUE:
        return f"all tissue ({row['tiles']} tiles), since this model does not tell tumour from the rest"
    source = SOURCES.get(row["tumor_from"], "not told from other tissue")
    return f"{row['tumor_mm2']:.2f} mm² of tumour ({row['tiles']} tiles, {source})"


def division_of(row: Row, task: Task) -> list[str]:
    """Why the call may not be the likeliest class."""
    if not task.is_binary:
        columns = zip(task.classes, task.columns(), strict=True)
        words = [f"By class: {', '.join(f'{name} {percent(row[column])}' for name, column in columns)}."]
        rare = f"{task.classes[shown_in(row)]} leads because it is likeliest compared with how common each class is."
        return words + [rare] * (max(row[column] for column in task.columns()) > row["probability"])
    start = f"The model calls it {task.phrase(1)} at {row['threshold']:.0%} or more"
    if row["guarantee"].startswith(SCREEN):
        return [f"{start}, so as to miss few that are."]
    if row["guarantee"] == BY_HAND:
        return [f"{start}."]
    off_centre = abs(row["threshold"] - CALL_THRESHOLD) >= 0.005
    return [f"{start}, which balanced its two kinds of mistake during training."] * off_centre


def how_often_wrong(guarantee: str) -> str:
    """The table's words name the splits, which a pathologist has not met."""
    if guarantee == BY_HAND:
        return "The dividing line was set by hand, so it is not known how often this model is wrong."
    if guarantee.startswith(SCREEN):
        return sentence(f"as {guarantee}")
    if not (share := re.search(r"at most [\d.]+%", guarantee)):
        return sentence(TOO_FEW) + " The percentage is only a rough guide." * ("not calibrated" in guarantee)
    rough = " That is an estimate from the patients that it was developed on." * guarantee.startswith("approximate")
    return f"Among patients like those that it was checked on, {share[0]} of each kind get the wrong call.{rough}"


def cause_and_step(reason: str) -> tuple[str, str]:
    clauses = reason.split("; ")
    steps = [clause for clause in clauses[1:] if ACTION.match(clause)]
    return "; ".join(clause for clause in clauses if clause not in steps), "; ".join(steps) or LOOK


def in_brief(row: Row) -> str:
    if row["status"] != "ok":
        return f"{headline_of(row)}: {cause_and_step(row['reason'])[0]}"
    chance = f"probability of {task_of(row).phrase(shown_in(row))} {percent(row['probability'])}"
    return f"{headline_of(row)} ({chance}), from {basis_of(row)}"


def earlier_answers(model: str, before: Sequence[Row]) -> list[str]:
    return [f"Until {one['replaced']}: {in_brief(one)}." for one in before if one["model"] == model]


def card_of(row: Row, facts: Mapping[str, Any], before: Sequence[Row]) -> Card:
    task, kind, notes = task_of(row), kind_of(row), [f"Note: {row['reason']}."] * bool(row["reason"])
    earlier = earlier_answers(row["model"], before)
    card = Card(title=task.title, kind=kind, headline=headline_of(row), sentences=[], before=earlier)
    if row["status"] != "ok":
        cause, step = cause_and_step(row["reason"])
        return replace(card, sentences=[f"Why: {cause}."], next_step=f"{step}.")
    warnings = [f"Caution: {row['caution']}."] * bool(row["caution"])
    warnings += ["The model was fitted on this patient, so this answer is no test of it."] * (
        row["seen"] in SEEN_SPLITS
    )
    warnings += [f"Warning: {warning}." for warning in facts.get("warnings", [])]
    if task.outlined:
        return replace(
            card, sentences=[f"TumorNet found it among {row['tiles']} tiles of tissue.", *notes], warnings=warnings
        )
    chance = f"The probability of {task.phrase(shown_in(row))} is {percent(row['probability'])}, from {basis_of(row)}."
    sentences = [" ".join([chance, *division_of(row, task)]), how_often_wrong(row["guarantee"]), *notes]
    step = "test the case in the usual way." * (kind == INDETERMINATE)
    return replace(card, sentences=sentences, next_step=step, warnings=warnings)


def cards_of(rows: Sequence[Row], facts: Mapping[str, Any], before: Sequence[Row]) -> list[Card]:
    """Models that gave no answer for one reason share a card."""
    cards: dict[object, Card] = {}
    for row in rows:
        card = card_of(row, facts[row["model"]], before)
        key = row["model"] if row["status"] == "ok" else (row["status"], row["reason"], *card.before)
        cards[key] = replace(card, title=f"{cards[key].title}, {card.title}") if key in cards else card
    for model, last in {row["model"]: row for row in before if row["model"] not in facts}.items():
        cards[model] = Card(
            title=task_of(last).title,
            kind="no_call",
            headline="Not scored in the new tumour",
            sentences=[],
            next_step="run melapath predict with this model too.",
            before=earlier_answers(model, before),
        )
    return list(cards.values())


def why_areas_differ(rows: Sequence[Row], own_tumors: bool) -> str:
    if own_tumors:
        return "The models were scored in different outlines of the tumour. Each model's heat map shows its own."
    measured = [row for row in rows if row["status"] == "ok" and row["tumor_mm2"] is not None]
    if len({f"{row['tumor_mm2']:.2f}" for row in measured}) < 2:
        return ""
    words = (
        "The tumour areas differ because each model counts whole tiles of its own size, and only those fit to score."
    )
    if any(task_of(row).outlined for row in measured):
        outlined = any(row["tumor_from"] == "outlines" for row in measured)
        own = "does not use the outline" if outlined else "is from before the small gaps in the tumour are filled"
        words += f" TumorNet's own figure {own}."
    return words
