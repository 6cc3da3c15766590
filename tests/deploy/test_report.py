import io
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from builders import glass, write_slide
from monai_apps.cohort.inputs import gather_cases
from monai_apps.inference.batch import predict
from monai_apps.inference.bundle import load_model
from monai_apps.reports.heatmap import colours

HOSTILE = "<img src=x onerror=alert(1)> & \"é' #1 {{7}}"


@pytest.fixture(scope="module")
def results(tmp_path_factory, case, tumornet, braf):
    slides, out = tmp_path_factory.mktemp("slides"), tmp_path_factory.mktemp("results")
    shutil.copy(case.slide, slides / f"{HOSTILE}.svs")
    write_slide(slides / "blank.svs", glass(600, 600))
    (slides / "broken.svs").write_text("no slide")
    predict(gather_cases([slides]), [load_model(tumornet), load_model(braf)], out)
    return out


@pytest.fixture(scope="module")
def browser():
    if not (chromium := os.environ.get("MELAPATH_CHROMIUM") or shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    page, trouble = browser.new_page(), []
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request.url))
    yield page
    assert trouble == []


def test_the_index_leads_to_each_report_and_a_name_stays_text(page, results):
    for name, words in (
        (HOSTILE, "Predicted: BRAF mutant"),
        ("blank", "no tissue found"),
        ("broken", "could not be used"),
    ):
        page.goto((results / "index.html").as_uri())
        page.get_by_role("link", name=name).click()
        assert page.inner_text("h1") == name
        assert all(
            part in page.inner_text("body") for part in (words, "research use", "synthetic data", "train: 12 patients")
        )


def test_the_heat_map_lies_on_its_tiles_and_fades(page, results, tmp_path):
    page.goto(shutil.copy(results / HOSTILE / "report.html", tmp_path / "alone.html").as_uri())
    tiles = pd.read_csv(results / HOSTILE / "braf_tiles.csv").query("row < 6")

    def shown(fade):
        page.fill("#fade", str(fade))
        picture = np.asarray(Image.open(io.BytesIO(page.locator("#viewer").screenshot())).convert("RGB")).astype(int)
        scale = picture.shape[1] / 1280
        return picture[((tiles.y + 64) * scale).astype(int), ((tiles.x + 64) * scale).astype(int)]

    expected = colours(tiles.probability.to_numpy())
    assert np.abs(shown(100) - expected).max() <= 2
    assert np.abs(shown(0) - expected).max(axis=1).min() > 10


def test_the_scale_bar_follows_the_zoom_and_the_page_prints(page, results):
    page.goto((results / HOSTILE / "report.html").as_uri())
    for zoom in (1, 2, 4):
        slide, bar, viewer = (page.locator(name).bounding_box()["width"] for name in ("#slide", "#scale", "#viewer"))
        assert slide == pytest.approx(zoom * viewer, rel=0.01)
        assert bar / slide * 640 == pytest.approx(float(page.inner_text("#scale").removesuffix(" µm")), rel=0.02)
        page.click("text=Zoom in")
    page.emulate_media(media="print")
    assert (page.is_visible("#viewer"), page.is_visible("#fade")) == (True, False)
    assert 1 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 2
