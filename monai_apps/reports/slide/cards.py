"""The cards of a slide's page. Each task words its own answers; this adds what all tasks have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from monai_apps.base.errors import Status, remarks, without_folders
from monai_apps.cohort.seen import SEEN_SPLITS
from monai_apps.results.earlier import Change, ReplacedAnswer
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.wording import Card, CardKind
from monai_apps.tiling.selection import TumorSource

HEADLINES_WITHOUT_ANSWER = {Status.NO_CALL: "No call", Status.FAILED: "The slide could not be used"}
EARLIER_HEADINGS = {
    Change.RESCAN: "Before the slide was scanned again",
    Change.SCALE: "Before its scale was changed",
    Change.OUTLINE: "Before the tumour was outlined anew",
    Change.MODEL: "By an earlier model",
    Change.RUN: "Before it was scored again",
}
NOT_SCORED_SINCE = {Change.RESCAN: "on the new scan", Change.SCALE: "at the new scale"}


def cards_of(
    answers: Sequence[Answer], model_warnings: Mapping[str, Sequence[str]], replaced: Sequence[ReplacedAnswer]
) -> list[Card]:
    """Return a card for each model. Models that gave no answer for one and the same reason share theirs."""
    cards: dict[object, Card] = {}
    for answer in answers:
        card = card_of(answer, model_warnings[answer.model])
        # What differs only in digits that no card shows is left to earlier.csv.
        shown = [item for item in replaced if item.replaced_by != Change.RUN or recap(item.answer) != recap(answer)]
        card = replace(card, earlier=earlier_sentences(answer.model, shown))
        key = answer.model if answer.is_ok else (answer.status, answer.reason, str(card.earlier))
        if key in cards:
            card = replace(card, title=f"{cards[key].title}, {card.title}")
        cards[key] = card

    current_models = {answer.model for answer in answers}
    for item in replaced:
        model = item.answer.model
        if model not in current_models:
            cards[model] = Card(
                title=item.answer.task.title,
                kind=CardKind.NO_CALL,
                headline=f"Not scored {NOT_SCORED_SINCE.get(item.replaced_by, 'in the new tumour')}",
                next_step="run melapath predict with this model too.",
                earlier=earlier_sentences(model, replaced),
            )
    return list(cards.values())


def card_of(answer: Answer, model_warnings: Sequence[str] = ()) -> Card:
    """Return one answer's card, with its remarks and with every doubt that must stand beside it."""
    if not answer.is_ok:
        return Card(
            title=answer.task.title,
            kind=CardKind(answer.status),
            headline=HEADLINES_WITHOUT_ANSWER[answer.status],
            sentences=[f"Why: {mailable_cause(answer)}."],
            next_step=f"{without_folders(answer.next_step)}.",
        )
    card = answer.task.card(answer)
    sentences = list(card.sentences)
    if answer.reason:
        sentences.append(f"Note: {without_folders(answer.reason)}.")
    warnings = list(card.warnings)
    if answer.estimate is not None and answer.doubts:
        warnings.append(f"Caution: {remarks(*answer.doubts)}.")
    if answer.promise and answer.promise.doubt:  # Its remedy is the card's next step.
        warnings.append(f"Caution: {answer.promise.doubt.cause}.")
    if answer.seen in SEEN_SPLITS:
        warnings.append("The model was fitted on this patient, so this answer is no test of it.")
    warnings += [f"Warning: {warning}." for warning in model_warnings]
    return replace(card, sentences=sentences, warnings=warnings)


def earlier_sentences(model: str, replaced: Sequence[ReplacedAnswer]) -> dict[str, list[str]]:
    """Return a sentence for each of a model's earlier answers, under a heading that says what replaced it."""
    sentences: dict[str, list[str]] = {}
    for item in replaced:
        if item.answer.model == model:
            heading = EARLIER_HEADINGS[item.replaced_by]
            sentences.setdefault(heading, []).append(f"Until {item.replaced_on}: {recap(item.answer)}.")
    return sentences


def recap(answer: Answer) -> str:
    if answer.is_ok:
        return answer.task.recap(answer)
    return f"{HEADLINES_WITHOUT_ANSWER[answer.status]}: {mailable_cause(answer)}"


def mailable_cause(answer: Answer) -> str:
    """Return why there is no answer, without the folders of the server, which may be named after people."""
    problems = [replace(problem, path=PurePath(problem.path).name) for problem in answer.problems]
    return without_folders(replace(answer, problems=tuple(problems)).cause)


def why_areas_differ(answers: Sequence[Answer], in_different_tumors: bool) -> str:
    """Return why the cards of one page give different areas of tumour. It is empty if they give the same."""
    if in_different_tumors:
        return "The models were scored in different outlines of the tumour. Each model's heat map shows its own."
    measured = [answer for answer in answers if answer.is_ok and answer.tumor_mm2 is not None]
    if len({f"{answer.tumor_mm2:.2f}" for answer in measured}) < 2:
        return ""
    reason = (
        "The tumour areas differ because each model counts whole tiles of its own size, and only those fit to score."
    )
    if not any(answer.task.finds_tumor for answer in measured):
        return reason
    if any(answer.tumor_from == TumorSource.OUTLINES for answer in measured):
        return f"{reason} TumorNet's own figure does not use the outline."
    return f"{reason} TumorNet's own figure is from before the small gaps in the tumour are filled."
