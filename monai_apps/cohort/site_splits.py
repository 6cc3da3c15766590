"""Splits and folds that keep every site whole, so that a test site is one that the model has never seen."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from monai_apps.base.errors import UserError, some
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.splits import SHARES, deal, shuffled, strata_of

Part = TypeVar("Part", bound=Hashable)
DRAWS = 500


def sites_of(entries: Sequence[SlideEntry]) -> dict[str, str]:
    sites: dict[str, str] = {}
    for entry in entries:
        if not entry.site or sites.setdefault(entry.patient, entry.site) != entry.site:
            raise UserError(f"{entry.where}: keep_sites_apart needs one site for each patient; see the site column")
    return sites


def deal_sites(entries: Sequence[SlideEntry], shares: Mapping[Part, float], seed: int) -> dict[str, Part]:
    """Each patient's part: the best of many seeded draws, by how near every class comes to its share in each."""
    sites, strata = sites_of(entries), strata_of(entries)
    names, parts = sorted(set(sites.values())), list(shares)
    if len(names) < len(parts):
        raise UserError(f"{len(names)} sites cannot fill {len(parts)} splits or folds; turn keep_sites_apart off")
    classes = sorted({(n, label) for own in strata.values() for n, label in enumerate(own[:-1]) if label})
    counts = {name: np.zeros(1 + len(classes)) for name in names}
    for patient, site in sites.items():
        counts[site] += [1, *(strata[patient][column] == label for column, label in classes)]
    total, wanted = sum(counts.values()), np.array([[shares[part]] for part in parts])

    def draw(number: int) -> tuple[tuple[int, float], dict[str, Part]]:
        held, dealt = np.zeros((len(parts), 1 + len(classes))), {}
        for name in shuffled(names, seed * DRAWS + number):
            neediest = int(np.argmin(held[:, 0] / wanted[:, 0]))
            held[neediest] += counts[name]
            dealt[name] = parts[neediest]
        return (int((held == 0).sum()), float(np.square(held / total - wanted).sum())), dealt

    _, best = min(map(draw, range(DRAWS)), key=lambda drawn: drawn[0])
    return {patient: best[site] for patient, site in sites.items()}


def draw_site_splits(entries: Sequence[SlideEntry], seed: int) -> dict[str, str]:
    """With two sites, one is for testing, and the other's patients are divided between `train` and `val`."""
    if len({entry.site for entry in entries}) != 2:
        return deal_sites(entries, SHARES, seed)
    splits = deal_sites(entries, {"train": 1 - SHARES["test"], "test": SHARES["test"]}, seed)
    rest = strata_of([entry for entry in entries if splits[entry.patient] == "train"])
    return splits | deal(rest, {"train": 0.8, "val": 0.2}, seed, {})


def refuse_shared_sites(entries: Sequence[SlideEntry]) -> None:
    sites_of(entries)
    tested, others = (
        {entry.site for entry in entries if (entry.split == "test") == is_test} for is_test in (True, False)
    )
    if shared := sorted(tested & others):
        raise UserError(
            f"keep_sites_apart is set, but {some(shared)} has patients both in the test split and outside it; "
            "remove the split column, and train TumorNet with keep_sites_apart too"
        )
