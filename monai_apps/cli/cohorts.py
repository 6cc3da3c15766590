"""Commands that make and check a cohort."""

from pathlib import Path
from typing import Annotated

import typer

from monai_apps.cli.options import Inputs, Mpp, Out, TumorLabel


def manifest(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Slides, at any depth; a gdc-client download too.")],
    labels: Annotated[
        list[Path], typer.Option(metavar="TABLE", help="A CSV, TSV or xlsx table. Several are joined by patient.")
    ],
    out: Out,
    label: Annotated[
        str | None, typer.Option(metavar="BIOMARKER=COLUMN", help="Such as braf=BRAF_driver. Default: bap1 and braf.")
    ] = None,
    rules: Annotated[
        list[str] | None, typer.Option("--map", metavar="VALUE=CLASS", help="Such as NA=retained or '*=lost'. Repeats.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="The column that file names start with. Default: TCGA barcodes.")
    ] = None,
) -> None:
    """Join a folder of slides to a table of labels, and list what did not match."""
    from monai_apps.cohort.assemble import assemble
    from monai_apps.cohort.label_tables import read_labels

    label_table = read_labels(labels, label, rules or [], key)
    print(assemble(folder, label_table, labels, out))


def tiles(
    inputs: Inputs,
    out: Out,
    tile_um: Annotated[float, typer.Option(help="A tile's side on the glass, in µm.")] = 149.5,
    tile_px: Annotated[int, typer.Option(help="A tile's side for the network, in pixels.")] = 299,
    max_background: Annotated[float, typer.Option(help="The share of glass that a tile may hold.")] = 0.5,
    save: Annotated[bool, typer.Option("--save", help="Also write every tile as a PNG.")] = False,
    mpp: Mpp = None,
    tumor_label: TumorLabel = None,
) -> None:
    """Check a cohort: list each slide's tiles, and draw them with its outlines."""
    from monai_apps.cohort.inputs import gather_entries
    from monai_apps.pipeline.tile_check import TileCheck
    from monai_apps.tiling.grid import Tiling

    tiling = Tiling(tile_um, tile_px, max_background)
    entries = gather_entries(inputs, labelled=True, mpp=mpp, tumor_label=tumor_label, skip=out)
    raise typer.Exit(TileCheck(tiling, save).run(entries, out))
