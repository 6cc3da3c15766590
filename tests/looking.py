"""Where a point of the slide is on a page's map, and what the screen shows there."""

import io

import numpy as np
import requests
from PIL import Image

MAP = "document.getElementById('viewer').map"
session = requests.Session()
"""It keeps the viewers' cookies, as a browser does."""


def on_screen(page, *points):
    box = page.locator("#viewer").bounding_box()
    corner = f"{MAP}.project({MAP}.containerPointToLatLng([0, 0]))"
    script = f"points => points.map(([x, y]) => {MAP}.project([y, x]).subtract({corner}))"
    places = page.evaluate(script, np.array(points, float).tolist())
    return np.array([(box["x"] + place["x"], box["y"] + place["y"]) for place in places])


def screen(page):
    return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB")).astype(int)


def colours_at(page, *points):
    cols, rows = on_screen(page, *points).astype(int).T
    return screen(page)[rows, cols]


def zoom_of(page):
    return page.evaluate(f"{MAP}.getZoom()")


def go_to(page, x, y, zoom):
    page.evaluate(f"() => {{ {MAP}.setView([{y}, {x}], {zoom}, {{animate: false}}) }}")


def until(page, condition):
    """Playwright's own wait needs eval, which the pages forbid."""
    for _ in range(200):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    raise TimeoutError(condition)
