"""report.html and index.html, opened as files in a browser."""

import re
import shutil
import subprocess
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest

from builders import glass, write_slide
from looking import colours_at, on_screen, until, zoom_of
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.inputs import gather_entries
from monai_apps.pipeline.batch import predict
from monai_apps.reports.slide.cards import why_areas_differ
from monai_apps.reports.slide.heatmap import colours
from monai_apps.reports.slide.index import IndexPage
from monai_apps.reports.slide.telling_tiles import telling_groups
from monai_apps.results.folder import RESULTS, listed_answers
from monai_apps.results.record_folder import RecordFolder
from monai_apps.tasks.answer import USUAL_NEXT_STEP
from monai_apps.tasks.promise import PromiseKind

HOSTILE = "<img src=x onerror=alert(1)> & \"é' #1 {{7}} <!--<script>"


@pytest.fixture(scope="module")
def results(tmp_path_factory, case, pixels, tumornet, braf, bap1):
    slides, out = tmp_path_factory.mktemp("slides"), tmp_path_factory.mktemp("results")
    shutil.copy(case.slide, slides / f"{HOSTILE}.svs")
    write_slide(slides / "blank.svs", glass(600, 600))
    (slides / "broken.svs").write_text("no slide")
    tall = glass(384, 6000)
    tall[:256] = pixels[256:512, 512:896]
    write_slide(slides / "tall.svs", tall)
    predict(gather_entries([slides]), [load_model(one) for one in (tumornet, bap1, braf)], out)
    return out


def open_report(page, results, name=HOSTILE):
    page.goto((results / name / "report.html").as_uri())


def shows_map_of(page, results, model):
    tiles = pd.read_csv(results / HOSTILE / f"{model}_tiles.csv").query("0 < row < 6")
    page.fill("#fade", "100")
    shown = colours_at(page, *(tiles[["x", "y"]] + 64).to_numpy())
    return np.abs(shown - colours(tiles.probability.to_numpy())).max() <= 3


def test_the_index_and_the_neighbours_lead_to_each_report_and_a_name_stays_text(page, results):
    page.goto((results / "index.html").as_uri())
    page.get_by_role("link", name=HOSTILE).click()
    for name, words in ((HOSTILE, "Predicted: BRAF mutant"), ("blank", "no tissue found"), ("broken", "not be used")):
        page.wait_for_url("**/report.html")
        assert page.inner_text("h1") == name
        text = page.inner_text("body")
        assert all(part in text for part in (words, "research use", "synthetic data", "Learnt from 12 patients"))
        assert text.count("What to do") == (name != HOSTILE)
        page.get_by_role("link", name="Next slide").click()
        page.locator("h1", has_text=name).wait_for(state="detached")
    page.wait_for_url("**/tall/report.html")
    assert "broken.svs" not in page.content() and "broken/" not in page.content()
    page.get_by_role("link", name="All slides").click()
    assert page.inner_text("h1") == "4 slides"


def test_the_heat_map_lies_on_its_tiles_and_hovering_gives_the_score(page, results, tmp_path):
    page.goto(shutil.copy(results / HOSTILE / "report.html", tmp_path / "alone.html").as_uri())
    page.select_option("#layer", "tumornet/probability")
    assert shows_map_of(page, results, "tumornet")
    tile = pd.read_csv(results / HOSTILE / "tumornet_tiles.csv").iloc[20]
    page.mouse.move(*on_screen(page, (tile.x + 5, tile.y + 120))[0])
    assert page.inner_text("#hover") == f"Tumour: probability of tumor: {tile.probability:.2f}"


def test_a_telling_tile_opens_large_at_scan_resolution_with_its_model_s_map(page, results):
    open_report(page, results)
    assert page.input_value("#layer") == "bap1/probability"
    (tile := page.locator("[data-model=braf]").first).click()
    assert page.input_value("#layer") == "braf/probability" and "BRAF" in page.inner_text("#legend")
    assert tile.locator("img").evaluate("image => image.naturalWidth") == 128  # 64 µm at 0.5
    corners = on_screen(page, *np.array(tile.get_attribute("data-box").split(), float).reshape(2, 2))
    for part in (".large", ".mark"):
        box = page.locator(part).bounding_box()
        assert [box["x"], box["y"], box["width"]] == pytest.approx([*corners[0], np.ptp(corners[:, 0])], abs=10)
    assert box["width"] > 400


def test_history_keeps_the_selector_and_the_map_together(page, results):
    page.goto((results / "index.html").as_uri())
    page.get_by_role("link", name=HOSTILE).click()
    page.wait_for_url("**/report.html")  # Until it has loaded, its script would undo the choice.
    page.select_option("#layer", "tumornet/probability")
    assert shows_map_of(page, results, "tumornet")  # This also gives the browser time to store the choice.
    for there, back in ((page.go_back, page.go_forward), (page.reload, lambda: None)):
        there(), back()
        assert page.input_value("#layer") == "tumornet/probability" and "Tumour" in page.inner_text("#legend")
        assert shows_map_of(page, results, "tumornet") and not shows_map_of(page, results, "bap1")


def test_a_refused_answer_does_not_open_on_its_map_and_a_tall_slide_gets_room(page, results):
    open_report(page, results, "tall")
    assert page.input_value("#layer") == "tumornet/probability" and not page.is_visible("#refused")
    page.select_option("#layer", label="BRAF (no call): probability of mutant")
    assert page.is_visible("#refused") and page.locator("#viewer").bounding_box()["width"] > 600
    assert page.locator("[data-model=braf]").count() == 0


def test_the_wheel_scrolls_the_page_and_the_scale_bar_follows_the_zoom(page, results):
    open_report(page, results)
    start = zoom_of(page)
    page.hover("#viewer")
    page.mouse.wheel(0, 300)
    until(page, "scrollY > 100")
    assert zoom_of(page) == start
    page.keyboard.down("Control")
    page.mouse.wheel(0, -300)
    until(page, f"document.getElementById('viewer').map.getZoom() > {start + 0.5}")
    page.wait_for_timeout(400)
    per_100_um = np.ptp(on_screen(page, (0, 0), (200, 0))[:, 0])
    microns = float(page.inner_text("#scale").removesuffix(" µm"))
    assert page.locator("#scale").bounding_box()["width"] == pytest.approx(per_100_um * microns / 100, abs=1)


def test_print_has_every_map_and_names_the_slide_on_each_page(page, results, tmp_path):
    open_report(page, results)
    page.pdf(path=tmp_path / "a.pdf", format="A4")
    page.emulate_media(media="print")
    assert [page.locator("#printed figure", has_text=name).count() for name in ("BAP1:", "BRAF:", "Tumour:")] == [1] * 3
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not installed")
    *sheets, _ = subprocess.check_output(["pdftotext", tmp_path / "a.pdf", "-"], text=True).split("\f")
    for words in ("onerror", "research use only", date.today().isoformat()):
        assert 2 <= sum(words in sheet for sheet in sheets) == len(sheets) <= 4


def test_the_words_are_a_pathologist_s(page, results):
    open_report(page, results)
    text = page.inner_text("body")
    assert "Too few patients were available to know how often this model is wrong" in text
    assert page.locator(".answer.unproven").count() == 2 and "The AUC is how often" in text
    assert ("tumour areas differ" in text) == (len(set(re.findall(r"([\d.]+) mm² of tumour", text))) > 1)
    assert not any(word in text for word in ("val:", "by tile", "the rule", "split"))
    for answer in listed_answers(RecordFolder(results, RESULTS)):
        assert answer.is_ok or answer.next_step != USUAL_NEXT_STEP


def test_two_areas_of_tumour_on_one_page_get_their_reason(results):
    answers = [answer for answer in listed_answers(RecordFolder(results, RESULTS)) if answer.is_ok][:2]

    def said(*areas):
        return why_areas_differ([replace(one, tumor_mm2=area) for one, area in zip(answers, areas, strict=True)], False)

    assert "whole tiles of its own size" in said(0.16, 0.14) and not said(0.161, 0.159)


def test_a_tile_is_headed_by_the_side_that_its_score_is_on(results):
    answer = next(answer for answer in listed_answers(RecordFolder(results, RESULTS)) if answer.model == "bap1")

    def groups(*scores):
        return {name: list(own) for name, own in telling_groups(answer, pd.DataFrame({"probability": scores})).items()}

    assert groups(0.9, 0.2, 0.6) == {"Most like BAP1 lost": [0, 2], "Most like BAP1 retained": [1]}
    assert groups(1, 1, 1, 1, 0.99)["No tile leans to BAP1 retained. These score lowest"] == [4]
    assert groups(0, 0, 0.1, 0, 0)["No tile leans to BAP1 lost. These score highest"] == [2]


def test_a_batch_of_2000_is_counted_sorted_and_filtered(page, results, tmp_path):
    answer = next(answer for answer in listed_answers(RecordFolder(results, RESULTS)) if answer.model == "braf")
    calls = ["wildtype", "indeterminate", "mutant", "mutant"]
    promise = replace(answer.promise, kind=PromiseKind.HOLDS)
    answer = replace(answer, doubts=(), promise=promise)
    answers = [
        replace(answer, slide_id=f"s{n}", call=calls[n // 500], estimate=(1 - n / 2000, n / 2000)) for n in range(2000)
    ]
    html = IndexPage(lambda name: True).html({answer.slide_id: (answer,) for answer in answers[::-1]})
    (tmp_path / "index.html").write_text(html, encoding="utf-8")
    page.goto((tmp_path / "index.html").as_uri())
    assert page.locator(".counts button").all_inner_texts() == [
        "● 1000 mutant",
        "≈ 500 indeterminate",
        "○ 500 wildtype",
    ]
    page.click("th:has-text('BRAF')")
    page.click("text=500 indeterminate")
    page.fill("#filter", "S99")
    shown = page.locator("tbody tr:not([hidden]) a")
    assert shown.all_inner_texts() == [f"s{n}" for n in range(990, 1000)]
    page.reload()
    assert shown.count() == 10 and page.input_value("#filter") == "S99"
    page.emulate_media(media="print")
    assert page.inner_text("#shown") == "10 of 2000 shown, filtered by BRAF: indeterminate; S99."
    page.emulate_media(media="screen")
    page.click("text=500 indeterminate")
    page.fill("#filter", "mutant")  # Every row's figure has that word.
    assert shown.count() == 1000
