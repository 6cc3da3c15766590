"""`melapath nuclei`: every slide's objects, and for a labelled cohort its tests and models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.ndimage import binary_dilation

from monai_apps.base.digests import digest, stamp
from monai_apps.base.errors import NoCall, SlideError, UserError, remarks, some
from monai_apps.base.progress import say, track
from monai_apps.base.version import code_version
from monai_apps.cohort.manifest import SlideEntry, inputs_of
from monai_apps.cohort.seen import refuse_copies, refuse_shared
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.evaluation.scores import Scores, no_tiles
from monai_apps.nuclei.cohort import FEATURE_COLUMNS, FOLDS, MODELS, cross_validate, feature_tests, patient_features
from monai_apps.nuclei.drawn import IMPORTED, Detections
from monai_apps.nuclei.objects import PAPER, Segmenter
from monai_apps.nuclei.pictures import write_box_plots, write_overlays
from monai_apps.nuclei.segment import KINDS
from monai_apps.nuclei.slide import TILING, count_of, measure_slide, region_of, window_of
from monai_apps.output.files import Receipt, write_csv
from monai_apps.output.ownership import claim, discard, discard_matching, in_folders
from monai_apps.reports.cohort.evaluation import evaluation_files, write_evaluation
from monai_apps.results.slide_table import SlideTable
from monai_apps.stats.calibration import Calibration
from monai_apps.tasks.task import BIOMARKERS
from monai_apps.tiling.reader import NO_WHOLE_TILE, TileReader
from monai_apps.tiling.survey import Survey
from monai_apps.tracking.client import connect
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run

if TYPE_CHECKING:
    from monai_apps.pipeline.model import TumorFinder

OVERLAYS = {"tumor": 4, "other": 2, "border": 1, "tissue": 6}
SLIDE_FILES = (*(f"{kind}.csv" for kind in KINDS), "nuclei.geojson", "overlays.png")
METHOD = ("otsu_factor", "segmenter")
SLIDE_COLUMNS = [
    "slide_id",
    "patient",
    "status",
    "reason",
    "tumor_from",
    "tiles",
    "tumor_tiles",
    *KINDS,
    "lymphocyte_like",
    *METHOD,
]
RECEIPT = ".nuclei.json"
# These are about one run's cohort, so none outlives that run.
ANALYSIS = (
    *("tests.csv", "external_tests.csv", *(f"{name}_{kind}_boxplots.png" for name in BIOMARKERS for kind in KINDS)),
    *in_folders(
        [f"models/{name}_{model}" for name in BIOMARKERS for model in MODELS],
        [*evaluation_files(BIOMARKERS), "patients.csv", PAIRED_SCORES],
    ),
)
Result = dict[str, Any]


@dataclass
class Pathomics:
    out: Path
    tumornet: "TumorFinder | None"
    segmenter: Segmenter | None
    """With None, the nuclei are those of the manifest's column."""

    @property
    def method(self) -> dict[str, Any]:
        name = self.segmenter.name if self.segmenter else IMPORTED
        return {"otsu_factor": getattr(self.segmenter, "otsu_factor", None), "segmenter": name}

    def is_own(self, result: Result) -> bool:
        """Results that name no segmenter are the paper's."""
        return self.method.items() <= ({"segmenter": PAPER} | result).items()

    def run(self, entries: Sequence[SlideEntry], external: Sequence[SlideEntry]) -> int:
        if not self.segmenter and (without := [entry.slide_id for entry in (*entries, *external) if not entry.nuclei]):
            raise UserError(
                f"no nuclei file for {some(without)}, and two segmenters' nuclei cannot be compared; "
                "give every slide one, or choose a --segmenter for all"
            )
        if self.tumornet and not self.tumornet.task.outlined:
            raise UserError(f"{self.tumornet.root}: a {self.tumornet.name} bundle; give --model a trained TumorNet")
        if external:
            refuse_shared(entries, external)
        if any(entry.labels for entry in entries):
            refuse_copies(entries)
            connect()  # Now, and not after hours of measuring.
        external = [replace(entry, split="external") for entry in external]
        entries = self.without_archived(given := entries)
        if not entries:
            return 1
        folders = [(entry, entry.slide_id) for entry in entries] + [
            (entry, f"external/{entry.slide_id}") for entry in external
        ]
        writes = [
            "slides.csv",
            "features.csv",
            *ANALYSIS,
            *in_folders([own for _, own in folders], [RECEIPT, *SLIDE_FILES]),
        ]
        with claim(self.out, writes, inputs_of([*entries, *external])):
            listed, all_features, earlier = self.without_outdated([*entries, *external])
            results = [
                self.slide_result(entry, self.out / own) for entry, own in track(folders, len(folders), "Nuclei")
            ]
            slides = pd.DataFrame(results, columns=SLIDE_COLUMNS).assign(**self.method).convert_dtypes()
            listed.write(slides)
            everyone = [
                replace(entry, slide_id=str(n), patient=entry.patient_or_slide)
                for n, entry in enumerate([*entries, *external, *(entry for entry, _ in earlier)])
            ]
            sums = [own.get("sums", {}) for own in (*results, *(result for _, result in earlier))]
            features = patient_features(everyone, {str(n): own for n, own in enumerate(sums)})
            all_features.write(features.assign(**self.method))
            counts = ", ".join(f"{count} {status}" for status, count in slides.status.value_counts().items())
            say(f"{counts}; {slides.nuclei.sum()} nuclei ({self.method['segmenter']}): {self.out / 'features.csv'}")
            note = "synthetic slides" * any(result.get("synthetic", False) for result in results)
            self.analyse(everyone[: len(slides)], slides.status.tolist(), features, note)
        return int((slides.status == SlideError.status).any() or len(entries) < len(given))

    def without_archived(self, entries: Sequence[SlideEntry]) -> list[SlideEntry]:
        """A slide whose file is gone keeps what another segmenter made of it."""
        others = [
            one for one in entries if not self.is_own(Receipt(self.out / one.slide_id / RECEIPT).read(None) or {})
        ]
        kept = (
            SlideTable(self.out / "slides.csv", SLIDE_COLUMNS).without_archived(others) if self.out.is_dir() else others
        )
        gone = {entry.slide_id for entry in others} - {entry.slide_id for entry in kept}
        return [entry for entry in entries if entry.slide_id not in gone]

    def without_outdated(
        self, entries: Sequence[SlideEntry]
    ) -> tuple[SlideTable, SlideTable, list[tuple[SlideEntry, Result]]]:
        """Both tables less what this run changes, and the earlier slides of its patients, which are pooled with it."""
        discard_matching(self.out, ANALYSIS)
        listed = SlideTable(self.out / "slides.csv", SLIDE_COLUMNS)
        features = SlideTable(self.out / "features.csv", [*FEATURE_COLUMNS, *METHOD])
        for table in (listed, features):
            table.rows["segmenter"] = table.rows.segmenter.astype(object).fillna(PAPER)
        before = [
            SlideEntry(slide=Path(), slide_id=row.slide_id, patient=row.patient) for row in listed.rows.itertuples()
        ]
        again = {entry.slide_id for entry in entries}
        patients = {entry.patient_or_slide for entry in (*entries, *before) if entry.slide_id in again}
        listed.withdraw(listed.rows.slide_id.isin(again))
        features.withdraw(features.rows.patient.isin(patients))
        others = [entry for entry in before if entry.patient in patients and entry.slide_id not in again]
        earlier = [(entry, Receipt(self.out / entry.slide_id / RECEIPT).read(None) or {}) for entry in others]
        return listed, features, [(entry, own) for entry, own in earlier if self.is_own(own)]

    def slide_result(self, entry: SlideEntry, folder: Path) -> Result:
        finder = self.tumornet.identity if self.tumornet and not entry.annotation else None
        method = self.segmenter.identity if self.segmenter else stamp(Path(str(entry.nuclei)))
        inputs = digest(entry.fingerprint(), finder, method, code_version())
        receipt, files = Receipt(folder / RECEIPT), [folder / name for name in SLIDE_FILES]
        source = {"slide": str(entry.slide.resolve()), **self.method}
        result = {} if entry.slide.exists() else receipt.read(None) or {}
        if result.get("slide") == source["slide"] and self.is_own(result):
            say(f"{entry.slide_id}: {entry.slide} is no longer there; its earlier result stays")
        elif (result := receipt.read(inputs)) is None:
            discard([receipt.path, *files] if entry.slide.exists() else [])
            try:
                result = self.measure(entry, folder) | source
                receipt.write(inputs, result, files)
            except (SlideError, NoCall) as error:
                say(f"{entry.slide_id}: {error.status}: {error}")
                result = {"status": error.status, "reason": str(error)}
        return result | {"slide_id": entry.slide_id, "patient": entry.patient}

    def tumor_cover(self, survey: Survey, reader: TileReader) -> tuple[np.ndarray | None, str, str]:
        """With where it comes from, and a remark."""
        if outlined := survey.outlined:
            return reader.grid.cover_by_shape(outlined.shape), "outlines", outlined.remark
        if self.tumornet is None:
            return None, "", "no outline and no TumorNet, so tumour is not told from other tissue"
        if (found := self.tumornet.find(survey)).objection:
            raise NoCall(found.objection)
        cover = found.cover(reader.grid)
        # TumorNet passes over tiles that are less than half tumour, and those lie beside the ones that it finds.
        return np.maximum(cover, 0.01 * binary_dilation(cover > 0.5, np.ones((3, 3)))), "tumornet", found.remark

    def measure(self, entry: SlideEntry, folder: Path) -> dict[str, Any]:
        survey = entry.survey()
        reader = TileReader.of(survey, TILING)
        survey.require_scorable(TILING)
        cover, tumor_from, remark = self.tumor_cover(survey, reader)
        segmenter, cells = self.segmenter, survey.tissue_cells(reader.grid)
        if segmenter is None:
            segmenter = Detections(Path(str(entry.nuclei)), survey)
            bare = len(cells) - len(cells := segmenter.covered(cells, reader.grid.step))
            remark = remarks(remark, segmenter.remark, f"{bare} tiles hold no detection, and are left out" * bool(bare))
        sums, cells = measure_slide(reader, cells, cover, segmenter, folder)
        if not len(cells):
            raise NoCall(NO_WHOLE_TILE)
        regions, shuffled = np.array(region_of(cover, cells)), np.random.default_rng(0).permutation(len(cells))
        chosen = [n for region, count in OVERLAYS.items() for n in shuffled[regions[shuffled] == region][:count]]
        boxes = reader.grid.boxes(cells)
        windows = [window_of(survey.slide, boxes[n], reader.read(cells[[n]])[0], segmenter.margin) for n in chosen]
        write_overlays(
            folder / "overlays.png", entry.slide_id, [*zip(regions[chosen], windows, strict=True)], segmenter
        )
        total = pd.DataFrame(sums["nuclei"].values()).sum()
        whole = reader.grid.cols * reader.grid.rows * reader.grid.step**2 / np.prod(survey.slide.size)
        remark = remarks(remark, f"whole tiles cover only {whole:.0%} of the picture" if whole < 0.8 else "")
        brown = f"{total.brown:.0f} brown objects were taken for pigment" if total.get("brown") else ""
        return {
            "status": "ok",
            "reason": remarks(remark, brown, reader.remark, survey.slide.remark),
            "tumor_from": tumor_from,
            "tiles": len(cells),
            "tumor_tiles": int((regions == "tumor").sum()) if tumor_from else None,
            **{kind: sum(map(count_of, own.values())) for kind, own in sums.items()},
            "lymphocyte_like": int(total.lymphocytes) if "lymphocytes" in total else None,
            "sums": sums,
            "scan": entry.scan,
            "synthetic": survey.slide.synthetic,
        }

    def analyse(self, entries: Sequence[SlideEntry], statuses: list[str], features: pd.DataFrame, note: str) -> None:
        own = features[features.split != "external"]
        tests = feature_tests(own)
        if not any(entry.labels for entry in entries):
            return
        write_csv(self.out / "tests.csv", tests)
        shared = [self.out / "tests.csv", *write_box_plots(self.out, own, tests, note)]
        if len(own) < len(features):
            write_csv(self.out / "external_tests.csv", feature_tests(features[features.split == "external"]))
        say(f"{(tests.p_adjusted < 0.05).sum()} of {len(tests)} tests have an adjusted p under 0.05: {shared[0]}")
        for biomarker in (name for name in BIOMARKERS if any(name in entry.labels for entry in entries)):
            labelled = [
                (entry, status) for entry, status in zip(entries, statuses, strict=True) if biomarker in entry.labels
            ]
            for model in MODELS:
                if (probabilities := cross_validate(features, biomarker, model)) is None:
                    say(f"{biomarker}: too few patients with tumour nuclei for {FOLDS} folds, so no models")
                    break
                self.record(model, patient_scores(biomarker, labelled, probabilities, note), labelled, shared)

    def record(self, model: str, scores: Scores, labelled: list[tuple[SlideEntry, str]], shared: list[Path]) -> None:
        folder = self.out / "models" / f"{scores.model}_{model}"
        figures = write_evaluation(folder, [scores], [entry for entry, _ in labelled], levels=["patient"])
        answered = scores.slides.dropna(subset="probability").drop_duplicates("patient")
        write_csv(folder / "patients.csv", answered[["patient", "split", "probability"]])
        write_csv(folder / PAIRED_SCORES, nameless_scores(scores))
        say(f"{model}: {figures.summary()}")
        run = Run.start(f"{scores.model} nuclei {model}")
        cohort = digest(sorted((entry.patient, entry.split, entry.labels[scores.model]) for entry, _ in labelled))
        settings = {"model": scores.model, "backbone": f"nuclei {model}", "folds": FOLDS, "cohort_digest": cohort}
        run.log(params=settings | self.method, tags={"model": scores.model}, metrics=figures.flat())
        for file in (*figures.files, folder / PAIRED_SCORES, *shared):
            run.upload(file, RESULTS_ARTIFACT)
        run.end()


def patient_scores(
    biomarker: str, labelled: list[tuple[SlideEntry, str]], probabilities: pd.Series, note: str
) -> Scores:
    task = BIOMARKERS[biomarker]
    slides = [
        {
            "slide_id": entry.slide_id,
            "patient": entry.patient,
            "split": entry.split if entry.split in ("test", "external") else "val",
            "site": entry.site,
            "status": NoCall.status if status == "ok" and entry.patient not in probabilities else status,
            "label": entry.label(task),
            "probability": probabilities.get(entry.patient, np.nan),
        }
        for entry, status in labelled
    ]
    table = pd.DataFrame(slides)
    # These probabilities follow the share of positive patients, so at that share both classes weigh the same.
    share = table[table.split == "val"].dropna(subset="probability").drop_duplicates("patient").label.mean()
    return Scores(
        task=task,
        variant="",
        slides=table,
        tiles=no_tiles(task),
        rule=Calibration(threshold=float(share)),
        note=note,
    )
