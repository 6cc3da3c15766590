"""`melapath view` on a slide of 103,680 px square, with the browser on the same cores."""

import re
import shutil
import subprocess
import time

import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

from common import Out, new_app, print_table, reference

app = new_app()
MAP = "document.getElementById('viewer').map"
LOADED = """async () => {
    const frame = () => new Promise(requestAnimationFrame);
    do await frame(); while ([...document.querySelectorAll("#viewer img")].some((image) => !image.complete));
    await frame();
}"""
MPP, PATCHES, FILLED, SIDE = 0.25, 27, 16, 3840


@app.command()
def write(out: Out) -> None:
    """A 40x slide with 15 mm square of skin in its middle, scored by a tiny network. And the same with no pyramid."""
    from monai_apps.bundle.loading import load_model
    from monai_apps.cohort.entry import SlideEntry
    from monai_apps.pipeline.batch import predict
    from props import tissue_patch, untrained_bundle, write_large_slide

    layout = np.pad(np.ones((FILLED, FILLED), bool), (5, PATCHES - FILLED - 5))
    patch = tissue_patch(reference("slides/CMU-1-Small-Region.svs"), MPP)
    entries = [
        SlideEntry(slide=write_large_slide(out / f"{name}.svs", patch, layout, MPP, shrinks), slide_id=name)
        for name, shrinks in (("pyramid", (1, 4, 16)), ("flat", (1,)))
    ]
    model = load_model(untrained_bundle("tumornet", out / "tumornet", backbone="resnet18", tile_px=32))
    predict(entries, [model], out / "results")


def seconds_for(page: Page, script: str) -> float:
    start = time.perf_counter()
    page.evaluate(f"() => {{ {script} }}")
    page.evaluate(LOADED)
    return time.perf_counter() - start


@app.command()
def look(out: Out, slide: str = "pyramid", screens: int = 300) -> None:
    """In a window of 1,920 by 1,080 px. Each screen is at a new place in the tissue, and at any zoom down to 1:16."""
    random, start = np.random.default_rng(0), time.perf_counter()
    server = subprocess.Popen(["melapath", "view", out / "results", "--port", "0"], stderr=subprocess.PIPE, text=True)
    try:
        assert server.stderr is not None
        address, token = re.findall(r"(http://\S+)\?(token=\S+)", server.stderr.readline())[0]
        rows, process = (
            [{"what": "the command starts", "seconds": time.perf_counter() - start}],
            psutil.Process(server.pid),
        )

        def add(what: str, times: list[float]) -> None:
            memory = sum(one.memory_info().rss for one in (process, *process.children())) / 1e9
            rows.append({"what": what, "seconds": np.median(times), "slowest": max(times), "GB": memory})

        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1920, "height": 1080})
            start = time.perf_counter()
            page.goto(f"{address}{slide}/report.html?{token}", wait_until="domcontentloaded")
            page.evaluate(LOADED)
            add("the first view", [time.perf_counter() - start])
            for done in range(screens // 3, screens + 1, screens // 3):
                places = random.uniform(
                    (6 * SIDE, 6 * SIDE, -4), ((4 + FILLED) * SIDE,) * 2 + (0.5,), (screens // 3, 3)
                )
                moves = [f"{MAP}.setView([{y}, {x}], {zoom}, {{animate: false}})" for x, y, zoom in places]
                add(f"screens up to {done}", [seconds_for(page, move) for move in moves])
        print_table(rows)
    finally:
        server.terminate()


if __name__ == "__main__":
    app()
