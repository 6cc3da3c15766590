"""Splits and folds that keep every site whole, so that a test site is one that the model has never seen."""

from collections.abc import Mapping, Sequence

import numpy as np

from monai_apps.base.errors import UserError, some
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.splits import SHARES, Part, Stratum, deal, shuffled, strata_of
from monai_apps.tasks.task import Task

DRAWS = 500


def site_of_each_patient(entries: Sequence[SlideEntry]) -> dict[str, str]:
    sites: dict[str, str] = {}
    for entry in entries:
        first_site = sites.setdefault(entry.patient, entry.site)
        if not entry.site or entry.site != first_site:
            raise UserError("keep_sites_apart needs one site for each patient", "see the site column", entry.where)
    return sites


def count_by_site(sites: Mapping[str, str], strata: Mapping[str, Stratum]) -> dict[str, np.ndarray]:
    """Return, for each site, its number of patients and then its number in each class of each label."""
    classes = set()
    for stratum in strata.values():
        labels = stratum[:-1]
        classes |= {(column, label) for column, label in enumerate(labels) if label}
    counts = {site: np.zeros(1 + len(classes)) for site in sorted(set(sites.values()))}
    for patient, site in sites.items():
        is_in_class = [strata[patient][column] == label for column, label in sorted(classes)]
        counts[site] += [1, *is_in_class]
    return counts


def deal_sites(
    entries: Sequence[SlideEntry], shares: Mapping[Part, float], seed: int, task: Task | None = None
) -> dict[str, Part]:
    """Return each patient's part. Of many seeded draws, the one in which each class is nearest its shares wins."""
    sites = site_of_each_patient(entries)
    counts = count_by_site(sites, strata_of(entries, task))
    parts = list(shares)
    if len(counts) < len(parts):
        raise UserError(f"{len(counts)} sites cannot fill {len(parts)} splits or folds", "turn keep_sites_apart off")
    total = np.sum(list(counts.values()), axis=0)
    wanted_shares = np.array([shares[part] for part in parts])

    def draw(number: int) -> dict[str, int]:
        """Give each site, in a random order, to the part that has the fewest patients for its share."""
        patients = np.zeros(len(parts))
        places = {}
        for site in shuffled(list(counts), seed * DRAWS + number):
            places[site] = int(np.argmin(patients / wanted_shares))
            patients[places[site]] += counts[site][0]
        return places

    def unevenness(places: dict[str, int]) -> tuple[int, float]:
        """Count the classes that a part lacks, and then how far the parts lie from their shares."""
        held = np.zeros((len(parts), len(total)))
        for site, place in places.items():
            held[place] += counts[site]
        return int((held == 0).sum()), float(np.square(held / total - wanted_shares[:, None]).sum())

    best = min(map(draw, range(DRAWS)), key=unevenness)
    return {patient: parts[best[site]] for patient, site in sites.items()}


def draw_site_splits(entries: Sequence[SlideEntry], seed: int, task: Task | None = None) -> dict[str, str]:
    """Return each patient's split. Of only two sites, one is for testing, and the other gives `train` and `val`."""
    if len({entry.site for entry in entries}) != 2:
        return deal_sites(entries, SHARES, seed, task)
    splits = deal_sites(entries, {"train": 1 - SHARES["test"], "test": SHARES["test"]}, seed, task)
    not_tested = [entry for entry in entries if splits[entry.patient] == "train"]
    return splits | deal(strata_of(not_tested, task), {"train": 0.8, "val": 0.2}, seed, {})


def refuse_shared_sites(entries: Sequence[SlideEntry]) -> None:
    """Refuse splits in which a site has patients both in the test split and outside it."""
    site_of_each_patient(entries)
    tested = {entry.site for entry in entries if entry.split == "test"}
    others = {entry.site for entry in entries if entry.split != "test"}
    if shared := sorted(tested & others):
        raise UserError(
            f"keep_sites_apart is set, but {some(shared)} has patients both in the test split and outside it",
            "remove the split column, and train TumorNet with keep_sites_apart too",
        )
