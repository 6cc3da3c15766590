"""`melapath view`, in a browser and over HTTP."""

import json
import re
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import requests
import shapely
import tifffile
from PIL import Image, ImageDraw
from playwright.sync_api import expect
from scipy import ndimage

from builders import GLASS, aperio, feature, glass, rectangle, snapshot, write_leica, write_qupath
from looking import MAP, colours_at, go_to, on_screen, screen, session, until, zoom_of
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.outlines.regions import read_tumor
from monai_apps.pipeline.batch import predict
from monai_apps.viewer.results import ViewedResults

SIZE, CORNER = (100_096, 80_128), np.array([90_112, 70_144])
NUCLEUS, RADIUS = CORNER + np.array([1500, 150]), 10


def write_full_size(path, patch):
    """Glass, but for `patch` near the far corner."""

    def tiles(shrink):
        small, blank = Image.fromarray(patch).reduce(shrink), imagecodecs.jpeg8_encode(glass(256, 256))
        for row, col in np.ndindex(*(-(-side // shrink // 256) for side in SIZE[::-1])):
            x, y = CORNER[0] // shrink - 256 * col, CORNER[1] // shrink - 256 * row
            if -small.width < x < 256 and -small.height < y < 256:
                (tile := Image.fromarray(glass(256, 256))).paste(small, (int(x), int(y)))
                yield imagecodecs.jpeg8_encode(np.asarray(tile), level=95)
            else:
                yield blank

    options = {"tile": (256, 256), "compression": "jpeg", "description": aperio(0.5), "metadata": None, "dtype": "u1"}
    with tifffile.TiffWriter(path) as tiff:
        for shrink in (1, 4, 16, 64):
            tiff.write(tiles(shrink), shape=(SIZE[1] // shrink, SIZE[0] // shrink, 3), **options)
    return path


@pytest.fixture(scope="module")
def model(braf):
    return load_model(braf)


@pytest.fixture(scope="module")
def scored(tmp_path_factory, pixels, model):
    """A folder with a slide of 100,096 px, and its results. One nucleus lies alone, and one tile is inked."""
    folder, patch = tmp_path_factory.mktemp("full"), Image.new("RGB", (1792, 896), GLASS)
    patch.paste(Image.fromarray(pixels))
    (draw := ImageDraw.Draw(patch)).rectangle((1408, 0, 1791, 511), (235, 170, 205))
    draw.circle((NUCLEUS - CORNER - 0.5).tolist(), RADIUS - 0.5, (70, 40, 130))
    draw.rectangle((512, 384, 639, 511), (20, 130, 70))
    case = SlideEntry(slide=write_full_size(folder / "a.svs", np.asarray(patch)), slide_id="a", patient="P1")
    predict([case], [model], folder / "results")
    return folder


@pytest.fixture
def folder(scored, tmp_path):
    """Moved as a whole. The slide is a link, since it has 300 MB."""
    shutil.copytree(scored / "results", tmp_path / "results")
    (tmp_path / "a.svs").hardlink_to(scored / "a.svs")
    return tmp_path


@pytest.fixture
def small(tmp_path, case, model):
    cases = [SlideEntry(slide=shutil.copy(case.slide, tmp_path / "a.svs"), slide_id="a", patient="P1")]
    predict(cases, [model], tmp_path / "results")
    return tmp_path


def braf_row(results):
    return pd.read_csv(results / "predictions.csv", keep_default_na=False).iloc[0]


def test_a_known_nucleus_lies_under_its_outline_at_full_zoom(page, serve, folder, melapath):
    melapath("nuclei", folder / "a.svs", "--out", folder / "nuclei")
    page.goto(serve(folder / "results", nuclei=folder / "nuclei"))
    page.click("tbody a")
    page.select_option("#layer", "")
    go_to(page, *NUCLEUS, 2)
    page.wait_for_load_state("networkidle")
    page.wait_for_timeout(700)
    x, y = on_screen(page, NUCLEUS)[0].round().astype(int)
    red, green, blue = np.moveaxis(screen(page)[y - 80 : y + 80, x - 80 : x + 80], -1, 0)
    nucleus, outlined = (red < 150) | (green < 105), ndimage.binary_fill_holes((green > 180) & (red < 130))
    assert np.abs(np.subtract(ndimage.center_of_mass(nucleus & (green < 105)), 79.5)).max() < 3
    assert (green < 105).sum() == pytest.approx(np.pi * (4 * RADIUS) ** 2, rel=0.2)
    assert (outlined & nucleus).sum() / (outlined | nucleus).sum() > 0.8 and blue[80, 80] > 100
    page.uncheck("#show-nuclei")
    assert not (screen(page)[y - 80 : y + 80, x - 80 : x + 80, 1] > 200).any()


def test_mouse_keyboard_and_touch_move_the_map_and_a_left_out_tile_says_why(browser, page, serve, folder):
    page.goto(address := f"{serve(folder / 'results')}/a/report.html")
    go_to(page, *CORNER + 450, -1)
    page.mouse.move(*on_screen(page, CORNER + np.array([570, 450]))[0])
    assert page.inner_text("#hover") == "Left out: pen"
    page.mouse.wheel(0, -200)
    until(page, f"{MAP}.getZoom() > -0.9 && !{MAP}._animatingZoom")
    before = on_screen(page, CORNER)[0]
    page.focus("#viewer")
    page.keyboard.press("ArrowRight")
    page.wait_for_timeout(500)
    assert on_screen(page, CORNER)[0] == pytest.approx(before - (80, 0), abs=2)
    phone = browser.new_page(viewport={"width": 400, "height": 800}, has_touch=True, is_mobile=True)
    phone.context.add_cookies(page.context.cookies())
    phone.goto(address)
    phone.locator("#viewer").scroll_into_view_if_needed()
    start, (x, y), touch = zoom_of(phone), on_screen(phone, np.divide(SIZE, 2))[0], phone.context.new_cdp_session(phone)
    for kind, apart in (("touchStart", 30), ("touchMove", 60), ("touchMove", 120), ("touchEnd", None)):
        fingers = [{"x": x + side * apart, "y": y, "id": side + 1} for side in (-1, 1)] if apart else []
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    until(phone, f"Math.abs({MAP}.getZoom() - {start + 2}) < 0.1")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_drawn_correction_changes_the_tile_count_by_the_right_number(page, serve, folder, braf, melapath):
    results, first = folder / "results", braf_row(folder / "results")
    before = set(map(tuple, pd.read_csv(results / "a/braf_tiles.csv")[["x", "y"]].to_numpy() - CORNER))
    cut = {(x, y) for x in (512, 640) for y in (128, 256)}
    stroma = 896 if (128, 384) in before else 128
    added = {(x, y) for x in (stroma, stroma + 128) for y in (256, 384, 512)} - before
    assert cut <= before and len(added) in (3, 6)
    page.goto(f"{serve(results)}/a/report.html")
    go_to(page, *CORNER + 500, -1)
    page.click("#cut")
    start, *rest = on_screen(page, *CORNER + rectangle(512, 128, 768, 384))
    page.mouse.move(*start), page.mouse.down()
    for corner in rest:
        page.mouse.move(*corner, steps=5)
    page.mouse.up()
    page.click("#add")
    for corner in on_screen(page, *CORNER + rectangle(*np.min([*added], 0), *np.max([*added], 0) + 128)):
        page.mouse.click(*corner)
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("not yet saved")
    page.click("#save")
    expect(page.locator("#status")).to_have_text("Saved.", timeout=60_000)

    second, count = braf_row(results), len(before) - len(cut) + len(added)
    after = set(map(tuple, pd.read_csv(results / "a/braf_tiles.csv")[["x", "y"]].to_numpy() - CORNER))
    assert (after, second.tiles, second.patient) == (before - cut | added, count, "P1")
    assert "a person drew the tumour" in second.reason and "a person drew" in page.inner_text(".answer")
    assert f"({count} tiles, outlined)" in page.inner_text(".answer") and f"({first.tiles} tiles" in page.inner_text(
        ".before"
    )
    assert pd.read_csv(results / "a/earlier.csv").probability.tolist() == [first.probability]
    (corrected,) = read_manifest(results / "corrections.csv")
    assert (corrected.patient, corrected.survey().tumor.area) == ("P1", read_tumor(corrected.annotation).shape.area)

    # The first command again must not undo it.
    melapath("predict", folder / "a.svs", "--model", braf, "--out", results)
    assert braf_row(results).equals(second) and len(pd.read_csv(results / "a/earlier.csv")) == 1
    page.click("#restore")
    expect(page.locator("#restore")).to_have_count(0, timeout=60_000)
    assert braf_row(results).equals(first) and not (results / "corrections.csv").exists()
    assert corrected.annotation.is_file()


def test_history_keeps_the_selector_the_view_and_the_marked_tile(page, serve, folder):
    page.goto(f"{serve(folder / 'results')}/a/report.html")
    (tile := page.locator("[data-box]").first).click()
    page.fill("#fade", "100")
    centre = np.array(tile.get_attribute("data-box").split(), float).reshape(2, 2).mean(0)
    around = centre + 74 * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
    for layer in ("braf/probability", ""):
        page.select_option("#layer", layer)
        page.wait_for_timeout(700)
        beside = colours_at(page, *around)
        page.click("text=All slides")
        page.go_back()
        page.wait_for_timeout(700)
        assert (page.input_value("#layer"), tile.get_attribute("aria-pressed"), zoom_of(page) > 1) == (
            layer,
            "true",
            True,
        )
        assert np.abs(colours_at(page, *around) - beside).max() < 25


def test_a_telling_tile_shows_its_evidence_in_the_colour_of_the_call(page, serve, small):
    page.goto(f"{serve(small / 'results')}/a/report.html")
    (tile := page.locator("[data-box]").first).click()
    page.check("#show-evidence")
    expect(page.locator("#evidence")).to_contain_text("orange for, BRAF mutant: 1%", timeout=60_000)
    centre = np.array(tile.get_attribute("data-box").split(), float).reshape(2, 2).mean(0)
    page.wait_for_timeout(500)
    coloured = colours_at(page, centre)[0]
    page.uncheck("#show-evidence")
    red, _, blue = coloured - colours_at(page, centre)[0]
    assert red > 0 > blue + 20 and page.locator("#evidence").is_hidden()


class Client:
    """Does what the page does."""

    def __init__(self, address, slide_id="a"):
        self.address, self.page = f"{address}/{slide_id}", session.get(f"{address}/{slide_id}/report.html").text
        self.live = json.loads(re.search(r'id="data">(.*?)</script>', self.page)[1])["live"]
        self.headers = {"Origin": address, "X-Melapath-Token": self.live["token"]}

    def draw(self, points, cut=False, **headers):
        return self.send({"strokes": [{"cut": cut, "points": points}]}, **headers)

    def send(self, body, **headers):
        body = body | {"version": self.live["version"]}
        answer = session.post(f"{self.address}/tumor", json=body, headers=self.headers | headers)
        while (job := session.get(f"{self.address}/scoring").json())["running"]:
            time.sleep(0.1)
        return answer.status_code, (answer.json() if answer.status_code == 409 else job).get("error", "")


def test_it_serves_only_its_batch_and_takes_changes_only_from_its_page(serve, small):
    address, before = serve(small / "results"), snapshot(small)
    for path in ("predictions.csv", "a/.answers.json", "b/report.html", "..%2Fa.svs/report.html", "%2E%2E/report.html"):
        assert session.get(f"{address}/{path}").status_code == 404
    assert [session.get(f"{address}/a/pixels/{place}").status_code for place in ("0/0/0", "0/99/0", "-99/0/0")] == [
        200,
        409,
        409,
    ]
    assert requests.get(address, headers={"Host": "elsewhere.example"}).status_code in (400, 403)
    # Another account on this machine knows the port, and nothing else.
    for path in ("", "a/report.html", "a/pixels/0/0/0", "a/scoring", "a/report.html?token=guess", "nowhere"):
        assert requests.get(f"{address}/{path}").status_code == 403
    assert requests.post(f"{address}/a/tumor", json={"restore": True}, headers={"Origin": address}).status_code == 403
    client, square = Client(address), rectangle(0, 0, 300, 300)
    for headers in ({"Origin": "http://elsewhere.example"}, {"Origin": None}, {"X-Melapath-Token": "guess"}):
        assert client.draw(square, **headers)[0] == 403
    for points, cut, said in (
        ([["x", 1]], False, "cannot be read"),
        (rectangle(0, 0, 9e3, 9e3), True, "nothing is left"),
    ):
        status, error = client.draw(points, cut)
        assert status == 409 and said in error
    assert snapshot(small) == before
    assert client.draw(square) == (200, "")
    assert "reload" in client.draw(square)[1]


def test_a_slide_that_has_moved_or_changed_gets_a_message_and_can_be_found(serve, small, cohort):
    (elsewhere := small / "archive").mkdir()
    (small / "a.svs").rename(elsewhere / "a.svs")
    text = session.get(f"{serve(small / 'results')}/a/report.html").text
    assert "a.svs is no longer there; start the viewer again with --slides" in text and "Predicted: BRAF" in text
    shutil.copy(read_manifest(cohort)[0].slide, small / "a.svs")
    assert "no longer the scan that was scored" in session.get(f"{serve(small / 'results')}/a/report.html").text
    assert Client(serve(small / "results", elsewhere)).draw(rectangle(0, 0, 300, 300)) == (200, "")
    assert "a person drew" in braf_row(small / "results").reason


def test_a_correction_after_things_have_moved_replaces_no_call_with_a_failure(
    serve, tmp_path, case, untaught, tumornet
):
    (scans := tmp_path / "scans").mkdir()
    results, lent = tmp_path / "results", shutil.copytree(tumornet, tmp_path / "tumornet")
    outline = write_qupath(scans / "b.geojson", feature(rectangle(256, 256, 896, 640)))
    entries = [
        SlideEntry(slide=shutil.copy(case.slide, scans / "a.svs"), slide_id="a"),
        SlideEntry(slide=shutil.copy(case.slide, scans / "b.svs"), slide_id="b", annotation=outline),
    ]
    predict(entries, [load_model(untaught), load_model(lent)], results)
    address = serve(results)
    for slide_id in "ab":
        assert Client(address, slide_id).draw(rectangle(256, 256, 1024, 640)) == (200, "")
    drawn = braf_row(results)

    scans.rename(archive := tmp_path / "archive")
    shutil.rmtree(lent)
    address = serve(results, archive)
    assert [entry.slide.resolve().parent for entry in read_manifest(results / "corrections.csv")] == [archive] * 2
    # Without its TumorNet, the model cannot go back to the tumour that was found.
    assert "The earlier answer stays" in Client(address).send({"restore": True})[1]
    assert braf_row(results).equals(drawn) and Client(address).live["stale"]
    # The outline has moved with the slides, and the results have kept a copy.
    assert Client(address, "b").send({"restore": True}) == (200, "")
    assert pd.read_csv(results / "predictions.csv").query("model == 'braf'").tiles.iloc[1] == 15


def test_a_model_that_has_moved_costs_no_drawing(serve, small, braf):
    results = small / "results"
    (results / ".models.json").unlink()
    assert "saved, but was not scored" in Client(address := serve(results)).draw(rectangle(0, 0, 300, 300))[1]
    assert "not yet scored in it" in session.get(address).text
    assert Client(address).live["stale"] and (results / "a/tumor.1.geojson").is_file()
    assert Client(address := serve(results, bundles=[braf])).draw(rectangle(0, 0, 400, 300)) == (200, "")
    assert not Client(address).live["stale"]


def test_a_slide_that_failed_for_want_of_an_outline_gets_its_call(serve, tmp_path, case, untaught):
    predict([replace(case, annotation=None, slide_id="a")], [load_model(untaught)], tmp_path)
    assert braf_row(tmp_path).status == "failed"
    assert Client(serve(tmp_path)).draw(rectangle(256, 256, 896, 640)) == (200, "")
    assert (braf_row(tmp_path).status, braf_row(tmp_path).tiles) == ("ok", 15)


def test_outlines_drawn_with_no_results_train_tumornet(serve, tmp_path, edited, fit, tiny):
    manifest = edited(lambda table: table[:8].drop(columns=["annotation", "split"]))
    address = serve(tmp_path / "drawn", manifest)
    truth = {case.slide_id: case.survey().tumor for case in read_manifest(edited(lambda table: table[:8], "truth.csv"))}
    for name, tumor in truth.items():
        assert name in session.get(address).text
        assert Client(address, name).draw(shapely.get_coordinates(tumor).tolist()) == (200, "")
    for case in (drawn := read_manifest(tmp_path / "drawn/corrections.csv")):
        assert (case.survey().tumor ^ truth[case.slide_id]).area < 1 and "braf" in case.labels
    trained = fit(
        "tumornet", tmp_path / "trained", **tiny | {"manifest": tmp_path / "drawn/corrections.csv"}, max_steps=1
    )
    assert len(drawn) == len(pd.read_csv(trained / "eval/splits.csv")) == 8


def test_the_round_trip_through_qupath_keeps_its_origin_and_the_first_answer(serve, tmp_path, pixels, model):
    case = SlideEntry(slide=write_leica(tmp_path / "a.scn", pixels, (384, 128), (2000, 1200)), slide_id="a")
    results = tmp_path / "results"
    first = predict([case], [model], results).tiles[0]
    exported = json.loads((results / "a/braf_tumor.geojson").read_text())["features"]
    edited = write_qupath(tmp_path / "a.geojson", *exported, feature(rectangle(512, 256, 768, 512), name="Ignore*"))
    assert predict([replace(case, annotation=edited)], [model], results).tiles[0] == first - 4
    assert Client(serve(results)).draw(rectangle(896, 384, 1024, 640)) == (200, "")
    assert (braf_row(results).tiles, pd.read_csv(results / "a/earlier.csv").tiles.tolist()) == (
        first - 2,
        [first, first - 4],
    )
    # A new outline in the manifest is newer than the drawing.
    other = write_qupath(tmp_path / "b.geojson", *exported)
    mistyped = predict([replace(case, annotation=write_qupath(tmp_path / "empty.geojson"))], [model], results)
    assert (mistyped.status[0], predict([case], [model], results).tiles[0]) == ("failed", first - 2)
    (row,) = predict([replace(case, annotation=other)], [model], results).itertuples()
    assert row.tiles == first and "that a person drew, in tumor.1.geojson, is no longer used" in row.reason


def test_the_manifest_of_corrections_follows_later_predictions(serve, small, model, cohort, tmp_path_factory):
    results, square = small / "results", rectangle(256, 256, 896, 640)
    outline = write_qupath(small / "a.geojson", feature(rectangle(256, 256, 640, 640)))
    case = SlideEntry(slide=small / "a.svs", slide_id="a", patient="P2", annotation=outline)
    assert predict([case], [model], results).tiles[0] == 9
    assert Client(serve(results)).draw(square) == (200, "")
    outline.rename(hidden := small / "hidden")
    assert predict([replace(case, patient="P3")], [model], results).tiles[0] == 15
    assert [one.patient for one in read_manifest(results / "corrections.csv")] == ["P3"]
    hidden.rename(outline)

    predict(read_manifest(results / "corrections.csv"), [model], results)
    assert Client(serve(results)).draw(rectangle(256, 256, 384, 640), cut=True) == (200, "")
    assert (braf_row(results).tiles, ViewedResults(results, []).entry("a").annotation) == (12, outline)

    results = shutil.move(results, tmp_path_factory.mktemp("deeper") / "still")
    predict([case], [model], results)
    assert read_manifest(results / "corrections.csv")[0].slide.samefile(case.slide)
    newer = write_qupath(small / "b.geojson", feature(rectangle(256, 256, 768, 640)))
    predict([replace(case, annotation=newer)], [model], results)
    assert not (results / "corrections.csv").exists()
    assert predict([case], [model], results).tiles[0] == 9
    # The file's name may have gone to another slide's outline, so the viewer keeps to the one that was scored.
    scored_outline = ViewedResults(results, []).entry("a").outline_digest
    write_qupath(outline, feature(square))
    assert ViewedResults(results, []).entry("a").outline_digest == scored_outline


def test_models_in_different_tumours_each_show_their_own(page, serve, small, model, bap1):
    results, outline = small / "results", write_qupath(small / "a.geojson", feature(rectangle(256, 256, 896, 640)))
    predict([case := SlideEntry(slide=small / "a.svs", slide_id="a", annotation=outline)], [model], results)
    without_outline = replace(case, annotation=None, stated=frozenset({"slide", "annotation"}))
    found = predict([without_outline], [load_model(bap1)], results).tiles[0]
    page.goto(f"{serve(results)}/a/report.html")
    assert "different outlines" in page.inner_text(".words")
    for layer, words in (("braf", "outlined, for BRAF"), ("bap1", "found by TumorNet, for BAP1")):
        page.select_option("#layer", f"{layer}/probability")
        assert page.inner_text("#tumor-from") == f"Tumour, {words}"
    page.click("#add")
    for corner in on_screen(page, *rectangle(500, 400, 700, 600)):
        page.mouse.click(*corner)
    page.click("#save")
    expect(page.locator("#status")).to_have_text("Saved.", timeout=60_000)
    assert pd.read_csv(results / "predictions.csv").set_index("model").tiles.bap1 == pytest.approx(found, abs=2)

    other = write_qupath(small / "b.geojson", feature(rectangle(256, 256, 768, 640)))
    predict([replace(case, annotation=other)], [model], results)
    assert "Not scored in the new tumour" in (results / "a/report.html").read_text()


def test_the_command_listens_on_loopback_without_torch_and_stops(small, melapath):
    with subprocess.Popen(
        ["melapath", "view", small / "results", "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as viewer:
        try:
            address = re.search(r"(http://127\.0\.0\.1:(\d+))/\?token=\S{40,}", viewer.stderr.readline())
            assert session.get(address[0]).status_code == 200
            assert Client(address[1]).live["scores"]
            process = pytest.importorskip("psutil").Process(viewer.pid)
            assert [one.laddr.ip for one in process.net_connections() if one.status == "LISTEN"] == ["127.0.0.1"]
            assert not any("libtorch" in one.path for one in process.memory_maps())
            assert "choose another with --port" in melapath("view", small / "results", "--port", address[2]).err
        finally:
            viewer.send_signal(signal.SIGINT)
        assert (viewer.wait(20), viewer.stderr.read()) == (0, "")
    assert "no predictions.csv here" in melapath("view", small).err
