from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

from builders import write_slide
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.quality import BLURRED, GOOD, INK, judge


def blurred(pixels, radius=4):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


@pytest.fixture(scope="module")
def model(braf):
    return load_model(braf)


@pytest.fixture(scope="module")
def real_tiles(reference):
    index = pd.read_csv(reference / "kather2016/index.csv")
    tissue = index[~index.label.isin(["07_ADIPOSE", "08_EMPTY"])].sample(300, random_state=0)
    return np.stack([Image.open(reference / "kather2016" / path) for path in tissue.path])


def verdicts(tiles):
    return pd.Series(judge(tiles, 0.495, Tiling(max_background=1)))


def test_real_tiles_pass_and_their_blurred_copies_do_not(real_tiles):
    assert (verdicts(real_tiles) == GOOD).mean() >= 0.99
    assert (verdicts(map(blurred, real_tiles)) == BLURRED).mean() >= 0.95


@pytest.mark.parametrize("pen", [(30, 60, 170), (20, 130, 70), (22, 22, 25)], ids=["blue", "green", "black"])
def test_pen_is_ink(real_tiles, pen):
    marked = real_tiles[:40].copy()
    marked[:, 40:100] = 0.1 * marked[:, 40:100] + 0.9 * np.array(pen)
    assert (verdicts(marked) == INK).mean() >= 0.9


@pytest.mark.parametrize("density", [0.8, 1.6, 3])
def test_melanin_stays_in(real_tiles, density):
    pigmented = (real_tiles[:40] * np.exp(-density * np.array([0.35, 0.65, 0.67]))).astype(np.uint8)
    assert (verdicts(pigmented) == GOOD).mean() >= 0.95


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (blurred, "out of focus"),
        (lambda pixels: pixels[..., [1, 1, 1]], "not H&E"),
        (lambda pixels: (244 - pixels.clip(max=244)) * np.array([0, 1, 0], np.uint8), "not H&E"),
        (lambda pixels: pixels[:, ::4].repeat(4, 1)[::8].repeat(8, 0) // 200 * 170 + 70, "unlike anything"),
    ],
    ids=["blurred", "grey", "fluorescence", "blocks"],
)
def test_a_faulty_slide_gets_no_call(model, case, pixels, tmp_path, change, reason):
    row = model.predict(replace(case, slide=write_slide(tmp_path / "a.svs", change(pixels)))).row()
    assert (row["status"], row["probability"], row["call"]) == ("no_call", None, "")
    assert row["reason"].startswith(reason)


def test_ink_and_blur_are_left_out_of_the_score(model, case, pixels, melapath, tmp_path):
    marred = pixels.copy()
    marred[:256] = blurred(pixels)[:256]
    marred[512:640] = (20, 130, 70)
    slide = write_slide(tmp_path / "a.svs", marred)
    prediction = model.predict(replace(case, slide=slide))
    answer = prediction.answer
    assert answer.status == "ok", answer.reason
    assert set(prediction.tiles.row) == {2, 3, 5, 6}
    assert "inked" in answer.reason
    assert "blurred" in answer.reason
    melapath("tiles", slide, "--tile-um", 64, "--tile-px", 32, "--out", tmp_path)
    listed = pd.read_csv(tmp_path / "a/tiles.csv")
    assert (set(listed.row[listed.blurred]), 4 in set(listed.row)) == ({0, 1}, False)


def test_ordinary_held_out_slides_get_a_call(braf, bap1):
    for bundle in (braf, bap1):
        assert (pd.read_csv(bundle / "eval/predictions.csv").status == "ok").all()


def test_the_real_fluorescence_slide_gets_no_call(model, reference):
    answer = model.predict(SlideEntry(slide=reference / "slides/test3-TRITC-2-560.ndpi", slide_id="a")).answer
    assert (answer.status, answer.reason[:7]) == ("no_call", "not H&E")
