"""A synthetic cohort: slides from two scanners, outlines in two formats, and a manifest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import tifffile
from PIL import Image

from monai_apps.base.parallel import map_ahead
from monai_apps.base.progress import track
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import replacing
from monai_apps.slides.reader import SYNTHETIC_MARK
from monai_apps.synthetic.section import Look, Section
from monai_apps.tasks.task import BAP1, BRAF

DEMO_PATIENTS = {"train": 16, "val": 8, "test": 12}
DEMO_SIZE_UM = (2560, 1920)


@dataclass(frozen=True)
class Scanner:
    name: str
    suffix: str
    mpp: float
    tint: tuple[float, float, float]


SCANNERS = (Scanner("scanner A", ".svs", 0.5, (1, 1, 1)), Scanner("scanner B", ".tif", 0.43, (0.9, 1.05, 1.12)))


def generate_cohort(
    folder: Path,
    patients: Mapping[str, int] = DEMO_PATIENTS,
    size_um: tuple[float, float] = DEMO_SIZE_UM,
    *,
    signal: bool = True,
    misleading_share: float = 0,
    seed: int = 0,
) -> Path:
    """Write one slide for each patient, and return the manifest.

    BRAF mutants get larger, rounder tumour nuclei, and BAP1 loss more crowded ones. Without `signal`, patients differ
    in the same ways, but by lot.
    """

    def generate(numbered: tuple[int, str]) -> dict[str, str]:
        number, split = numbered
        random = np.random.default_rng([seed, number])
        # Any eight patients in a row hold every combination of the two labels and the scanner.
        mutant, lost, scanner = number % 2, number // 2 % 2, SCANNERS[number.bit_count() % 2]
        large, crowded = (mutant, lost) if signal else random.integers(2, size=2)
        look = Look(
            large_round_nuclei=bool(large),
            crowded_nuclei=bool(crowded),
            misleading_share=misleading_share,
            haematoxylin=random.uniform(0.85, 1.2),
            eosin=random.uniform(0.8, 1.25),
            melanin=random.random() ** 2,
            tint=scanner.tint,
        )
        section, name = Section(size_um, scanner.mpp, look, random), f"synthetic-{number:03d}"
        slide = f"slides/{name}{scanner.suffix}"
        annotation = f"outlines/{name}{'.xml' if scanner.suffix == '.svs' else '.geojson'}"
        write_slide(folder / slide, section.render(), scanner.mpp)
        write_outline(folder / annotation, shapely.transform(section.tumor, lambda points: points / scanner.mpp))
        labels = {"bap1": BAP1.classes[lost], "braf": BRAF.classes[mutant]}
        row = {"slide": slide, "patient": f"P{number:03d}", "annotation": annotation, "split": split}
        return row | {"site": scanner.name} | labels

    splits = [split for split, count in patients.items() for _ in range(count)]
    rows = track(map_ahead(generate, enumerate(splits)), len(splits), "Drawing slides")
    write_csv(folder / "cohort.csv", pd.DataFrame(list(rows)))
    return folder / "cohort.csv"


def write_slide(path: Path, image: Image.Image, mpp: float) -> None:
    """As Aperio does, with the scale in the description, or as a plain pyramid with resolution tags."""
    aperio = f"Aperio Image Library\n{image.width}x{image.height}|MPP = {mpp}|Title = {SYNTHETIC_MARK}"
    with replacing(path) as partial, tifffile.TiffWriter(partial) as tiff:
        for shrink in (1, 4, 16):
            tiff.write(
                np.asarray(image.reduce(shrink)),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 80},
                description=aperio if path.suffix == ".svs" else SYNTHETIC_MARK,
                resolution=(1e4 / mpp / shrink,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(shrink > 1 and path.suffix != ".svs"),
                metadata=None,
            )


def write_outline(path: Path, tumor: shapely.Polygon) -> None:
    if path.suffix == ".xml":
        vertices = "".join(f'<Vertex X="{x:.1f}" Y="{y:.1f}"/>' for x, y in tumor.exterior.coords)
        region = f'<Regions><Region Type="0"><Vertices>{vertices}</Vertices></Region></Regions>'
        write_text(path, f'<Annotations><Annotation Id="1" Name="tumor">{region}</Annotation></Annotations>\n')
    else:
        properties = {"objectType": "annotation", "classification": {"name": "Tumor"}}
        write_text(path, json.dumps({"type": "Feature", "geometry": tumor.__geo_interface__, "properties": properties}))
