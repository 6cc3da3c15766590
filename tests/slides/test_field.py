"""The files of the reference data's field/README.md, each with the result that it gives there."""

import pandas as pd
import pytest

# The tissue tiles and tumour tiles of each slide, or words of the reason why it fails.
RIGHT = {
    "padded-levels": [(24, "")],
    "dicom-ybr-ict": [(22, "")],
    "ome-physical-size": [(24, "")],
    "ome-three-planes": [(12, "")],
    "ome-two-scenes": ["scene column"],
    "svs-z-stack": [(24, "")],
    "twelve-bit": [(2, "")],
    "half-copied-tiff": ["cut short"],
    "tinted-glass": [(12, ""), (6, "")],
    "asap-exclusion": [(24, 16)],
    "qupath-derived-class": [(24, 20)],
    "imagescope-strokes": [(24, 20)],
    "imagescope-other-scale": [(24, 16)],
    "qupath-gz": [(24, 12), (24, 12)],
    "halo": [(24, 12)],
    "mask-as-annotation": [(24, 12)],
    "ndpa": ["NDPA"],
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_slide_from_the_field(reference, melapath, tmp_path, name):
    folder = reference / "field" / name
    melapath("tiles", next(folder.glob("cohort.csv"), folder), "--out", tmp_path)
    rows = pd.read_csv(tmp_path / "slides.csv", keep_default_na=False).itertuples()
    for row, right in zip(rows, RIGHT[name], strict=True):
        if isinstance(right, str):
            assert row.status == "failed" and right in row.reason
        else:
            assert (row.status, row.tiles, row.tumor_tiles) == ("ok", *right) and "blurred" not in row.reason
