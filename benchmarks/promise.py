"""Is a promise withdrawn for another lab, and only then? Do features that are not the model's get a call?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from bags import cohort, saved
from PIL import Image

from common import Out, new_app, print_table, quick
from monai_apps.base.progress import silenced
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.demo.cohort import write_slide
from monai_apps.pipeline.batch import Batch
from monai_apps.pipeline.batch_check import BATCH_KEY
from monai_apps.pipeline.model import SlideModel
from monai_apps.results.record import Record
from monai_apps.runner.loop import Loop
from monai_apps.tasks.promise import Checked
from monai_apps.training.launch import train
from props import kather_tiles
from safeguards import SHIFTS, changed

app = new_app()
BATCH_PATIENTS = 10
DRAWS = 100
TARGETS = {"thca": "braf", "skcm": "braf", "uvm": "bap1"}
SPOILERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "zeros": lambda features: 0 * features,
    "shuffled columns": lambda features: features[:, np.random.default_rng(0).permutation(features.shape[1])],
    "rotated": lambda features: features @ np.linalg.qr(np.random.default_rng(0).normal(size=(192, 192)))[0],
    "halved": lambda features: features / 2,
    "doubled": lambda features: features * 2,
    "unit length": lambda features: features / np.linalg.norm(features, axis=1, keepdims=True),
    "z-scored": lambda features: (features - features.mean(0)) / (features.std(0) + 1e-6),
}


def scored(model: SlideModel, entries: Sequence[SlideEntry]) -> list[Record]:
    return [record for (record,) in Loop(Batch([model])).work_through(entries)]


def share_withdrawn(model: SlideModel, records: Sequence[Record], size: int = BATCH_PATIENTS) -> float:
    """Return the share of random batches of these patients in which a promise is withdrawn."""
    batch = Batch([model])
    patients = sorted({record.patient for record in records if BATCH_KEY in record.content})
    if len(patients) < size:
        return np.nan
    random = np.random.default_rng(0)
    flagged = []
    for _ in range(DRAWS):
        drawn = set(random.choice(patients, size, replace=False))
        checked = batch.with_verdicts([record for record in records if record.patient in drawn])
        promises = [record.answer.promise for record in checked]
        flagged.append(any(promise and promise.checked == Checked.DIFFERS for promise in promises))
    return float(np.mean(flagged))


def share_withdrawn_in_stream(model: SlideModel, records: Sequence[Record]) -> float:
    """Return the share of the slides that lose their promise if they come one at a time, as under --watch."""
    batch = Batch([model])
    folder: dict[str, Record] = {}
    for place in np.random.default_rng(0).permutation(len(records)):
        folder[records[place].slide_id] = records[place]
        folder |= {record.slide_id: record for record in batch.with_verdicts(list(folder.values()))}
    return float(np.mean([bool(record.answer.promise and record.answer.promise.doubt) for record in folder.values()]))


def share_refused(records: Sequence[Record]) -> float:
    return float(np.mean([not record.answer.is_ok for record in records]))


def spoilt(entries: Sequence[SlideEntry], spoiler: str, out: Path) -> list[SlideEntry]:
    files = [out / f"spoilt-{number}.npy" for number in range(len(entries))]
    for entry, file in zip(entries, files, strict=True):
        np.save(file, SPOILERS[spoiler](np.load(entry.slide).astype(np.float32)).astype(np.float32))
    return [SlideEntry(slide=file, features=file, slide_id=file.stem) for file in files]


@app.command()
def sites(out: Out, only: str = "thca,skcm,uvm") -> None:
    """Each site of 12 or more patients is left out once. A quarter of the other patients are held out too.

    Neither check depends on the heads, so those are trained for one epoch.
    """
    rows = []
    refusals = []
    for name in only.split(","):
        target = TARGETS[name]
        table = cohort(name, out).query(f"{target} != ''")
        sizes = table.groupby("site").patient.nunique().sort_values(ascending=False)
        large_sites = list(sizes.index[sizes >= 12])
        turns = len(large_sites) if name == "uvm" else 4
        for turn in range(turns):
            new_sites = large_sites[turn::turns]
            others = table[~table.site.isin(new_sites)]
            is_held_out = others.patient.isin(others.patient.drop_duplicates().sample(frac=0.25, random_state=turn))
            folder = out / f"{name}-{turn}"
            manifest = saved(others[~is_held_out].assign(split="train"), folder.with_suffix(".csv"))
            with silenced():
                train(
                    "mil", [], {"manifest": manifest, "output_dir": folder, "target": target, "epochs": 1, "folds": 3}
                )
                model = load_model(folder)
                entries = {entry.slide_id: entry for entry in read_manifest(saved(table, out / "all.csv"))}
                own = scored(model, [entries[slide_id] for slide_id in others.slide_id[is_held_out]])
                unsited = scored(model, [without_site(entries[record.slide_id]) for record in own])
                batches = {"the cohort's own": own, "the same, with no site column": unsited}
                for label in set(others[target]):
                    batches[f"one class ({label})"] = [
                        record for record in unsited if entries[record.slide_id].labels[target] == label
                    ]
                for kind, records in batches.items():
                    figures = {"withdrawn": share_withdrawn(model, records), "no call": share_refused(records)}
                    rows.append({"cohort": name, "batch": kind} | figures)
                rows.append({"cohort": name, "batch": "40 of its own", "withdrawn": share_withdrawn(model, own, 40)})
                streamed = share_withdrawn_in_stream(model, unsited)
                rows.append({"cohort": name, "batch": "its own, one at a time", "withdrawn": streamed})
                for site in new_sites:
                    records = scored(model, [entry for entry in entries.values() if entry.site == site])
                    figures = {"withdrawn": share_withdrawn(model, records), "no call": share_refused(records)}
                    rows.append({"cohort": name, "batch": "a new site"} | figures)
                for spoiler in SPOILERS:
                    records = scored(model, spoilt([entries[record.slide_id] for record in own[:20]], spoiler, out))
                    refusals.append({"features": spoiler, "no call": share_refused(records)})
    by_kind = pd.DataFrame(rows).groupby(["cohort", "batch"], sort=False)
    figures_by_kind = by_kind.agg(
        sets=("withdrawn", "count"),
        withdrawn=("withdrawn", "mean"),
        least=("withdrawn", "min"),
        no_call=("no call", "mean"),
    )
    print_table(figures_by_kind.reset_index())
    print_table(pd.DataFrame(refusals).groupby("features", sort=False).mean().reset_index())


def without_site(entry: SlideEntry) -> SlideEntry:
    return replace(entry, site="")


@app.command()
def stain(out: Out) -> None:
    """Small slides of Kather's tumour tiles, with made-up labels: 40 to train on, and 30 whose stain is shifted."""
    out.mkdir(parents=True, exist_ok=True)
    tiles = np.concatenate([kather_tiles(kind, 140) for kind in (1, 3)])
    groups = np.random.default_rng(0).permutation(tiles.reshape(-1, 4, *tiles.shape[1:]))
    for number, group in enumerate(groups):
        mosaic = np.vstack([np.hstack(list(row)) for row in np.split(group, 2)])
        write_slide(out / f"{number}.svs", Image.fromarray(mosaic), 0.495)
    table = pd.DataFrame({"slide": [f"{number}.svs" for number in range(len(groups))], "patient": range(len(groups))})
    manifest = saved(table[:40].assign(braf=["wildtype", "mutant"] * 20, split="train"), out / "cohort.csv")
    held_out = read_manifest(saved(table[40:], out / "held-out.csv"))

    settings = {"tile_um": 66, "tile_px": 64, "region": "tissue", "folds": 2}
    frozen = {
        "manifest": manifest,
        "output_dir": out / "frozen",
        "backbone": "resnet18",
        "feature_cache": out / "cache",
    }
    train("mil", [], frozen | settings)
    bundles = [out / "frozen", quick("braf", manifest, out / "classifier", max_steps=2, **settings)]
    rows = []
    for number, (shift, change) in enumerate(SHIFTS.items()):
        entries = [changed(entry, change, out / f"{entry.slide_id}-{number}.svs") for entry in held_out]
        for bundle in bundles:
            model = load_model(bundle)
            records = scored(model, entries)
            figures = {"no call": share_refused(records), "withdrawn": share_withdrawn(model, records)}
            rows.append({"model": bundle.name, "stain": shift} | figures)
    print_table(rows)


if __name__ == "__main__":
    app()
