"""Pen marks, and large slides in each container. None of it needs torch."""

import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from common import Out, new_app, peak_gb, print_table, reference
from monai_apps.slides.reader import open_slide
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.quality import GOOD, INK, judge
from monai_apps.tiling.reader import TileReader, list_tiles
from monai_apps.tiling.stain import PIGMENT
from monai_apps.tiling.survey import Survey

app = new_app()
ANY_FOCUS = Tiling(min_focus=0)
# The share of the light that the full stroke in pen_red.png lets through.
RED_PEN = np.array([215, 30, 60]) / 245
# The overviews' scale is unknown. At 20 µm a pixel, a tile is about this wide.
OVERVIEW_TILE_PX = 8


def picture(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB"))


def cut(pixels: np.ndarray, side: int) -> np.ndarray:
    rows, cols = pixels.shape[0] // side, pixels.shape[1] // side
    whole = pixels[: rows * side, : cols * side].reshape(rows, side, cols, side, -1)
    return whole.swapaxes(1, 2).reshape(rows * cols, side, side, -1)


def verdicts(tiles: np.ndarray | list[np.ndarray], mpp: float) -> np.ndarray:
    return np.array(judge((tile.astype(np.uint8) for tile in tiles), mpp, ANY_FOCUS))


@app.command()
def pen() -> None:
    """The share of tiles that are left out: of those under pen, and of those with none."""
    rows = []

    def add(name: str, left_out: np.ndarray) -> None:
        rows.append({"tiles": name, "count": len(left_out), "left out": left_out.sum(), "share": left_out.mean()})

    for colour in ("red", "green"):
        tiles = cut(picture(reference(f"artefacts/pen_{colour}.png")), OVERVIEW_TILE_PX)
        cover = cut(picture(reference(f"artefacts/pen_{colour}_mask.png")) > 0, OVERVIEW_TILE_PX).mean((1, 2, 3))
        own = verdicts([np.asarray(Image.fromarray(tile).resize((150, 150))) for tile in tiles], 1)
        add(f"pen_{colour}.png, at least half under the mask", own[cover >= 0.5] != GOOD)
        add(f"pen_{colour}.png, clear of the mask", own[(cover == 0) & np.isin(own, (GOOD, INK))] == INK)
    for name in ("red_pen_over_tissue.jpg", "blue_pen_edge.jpg", "black_pen_on_glass.jpg"):
        add(name, verdicts([picture(reference(f"artefacts/{name}"))], 0.5) == INK)
    kather = {
        own.name: np.array([picture(file) for file in sorted(own.iterdir())])
        for own in sorted(reference("kather2016").glob("0*"))
    }
    tumor, debris = kather["01_TUMOR"], kather["05_DEBRIS"]
    for strength in (1, 0.7, 0.5, 0.3):
        add(f"Kather tumour under red pen at {strength:.0%}", verdicts(tumor * RED_PEN**strength, 0.495) == INK)
    add("Kather, all", verdicts(np.vstack(list(kather.values())), 0.495) == INK)
    reddest = np.argsort(debris[..., 0].mean((1, 2)) / debris[..., 2].mean((1, 2)))[-40:]
    add("Kather, the reddest blood", verdicts(debris[reddest], 0.495) == INK)
    for density in (1, 3):
        add(f"Kather tumour with melanin at {density}", verdicts(tumor * np.exp(-density * PIGMENT), 0.495) == INK)
    monuseg = np.vstack([cut(picture(file), 500) for file in reference("nuclei/monuseg").rglob("*.jpg")])
    add("MoNuSeg", verdicts(monuseg, 0.25) == INK)
    print_table(rows)


@app.command()
def write(out: Out) -> None:
    """The slides that `tiles` reads. Skin fills each, and the untiled one is 7.5 GB."""
    from props import PATCH, tissue_patch, write_large_slide

    patch = tissue_patch(reference("slides/CMU-1-Small-Region.svs"), 0.5)
    for name, patches in (("small.ome.tif", 3), ("large.ome.tif", 13), ("large.svs", 13)):
        write_large_slide(out / name, patch, np.ones((patches, patches), bool), 0.5)
    scale = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    rows = (np.tile(line, (13, 1)).tobytes() for _ in range(13) for line in np.asarray(patch))
    shape = (13 * PATCH, 13 * PATCH, 3)
    tifffile.imwrite(
        out / "untiled.ome.tif", rows, shape=shape, dtype="u1", rowsperstrip=1, bigtiff=True, metadata=scale
    )


@app.command()
def tiles(slide: Path) -> None:
    """From opening a slide to the list of its checked tiles."""
    start = time.perf_counter()
    survey = Survey(open_slide(slide))
    count = len(list_tiles(survey, TileReader.for_survey(survey, Tiling())))
    row = {"px": survey.slide.width, "reader": survey.slide.decoder, "tiles": count}
    print_table([row | {"seconds": time.perf_counter() - start, "peak GB": peak_gb()}])


if __name__ == "__main__":
    app()
