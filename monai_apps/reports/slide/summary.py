"""What the terminal shows at the end of a batch."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from monai_apps.base.errors import Status
from monai_apps.cohort.seen import SEEN_SPLITS
from monai_apps.results.folder import INDEX
from monai_apps.results.tables import PREDICTIONS
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.promise import BATCH_DIFFERS
from monai_apps.tasks.wording import in_words

MAX_SHOWN_ANSWERS = 12


def answer_line(answer: Answer) -> str:
    return f"{answer.slide_id}, {answer.model}: {in_words(answer)}"


def batch_summary(answers: Sequence[Answer], listed_count: int, out: Path) -> str:
    """Return every answer of a small batch, or the first failures of a large one, and then the counts.

    `listed_count` is the number of slides that the folder's tables now hold.
    """
    shown = answers
    if len(answers) > MAX_SHOWN_ANSWERS:
        shown = [answer for answer in answers if answer.status == Status.FAILED][:MAX_SHOWN_ANSWERS]
    lines = [answer_line(answer) for answer in shown]

    statuses = Counter(answer.status for answer in answers)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    lines.append(f"{counts}: {out / PREDICTIONS}, {out / INDEX}")
    lines += sorted({f"{answer.model} was {answer.note}" for answer in answers if answer.note})

    doubted = Counter(answer.model for answer in answers if answer.promise and answer.promise.doubt)
    lines += [f"{model}: {count} calls are unproven: {BATCH_DIFFERS}" for model, count in doubted.items()]

    other_slides = listed_count - len({answer.slide_id for answer in answers})
    if other_slides:
        lines.append(f"{other_slides} other slides keep their rows there")
    seen_slides = {answer.slide_id for answer in answers if answer.seen in SEEN_SPLITS}
    if seen_slides:
        lines.append(f"{len(seen_slides)} slides are of patients that a model was fitted on, so they are no test of it")
    return "\n".join(lines)
