import os
import shutil
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from monai_apps.cohort.inputs import gather_entries
from monai_apps.viewer.batch import ViewedBatch
from monai_apps.viewer.server import Viewer, listen


@pytest.fixture(scope="module")
def browser():
    if not (chromium := os.environ.get("MELAPATH_CHROMIUM") or shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    """It fails the test on any error, dialog, or request to elsewhere."""
    page, trouble = browser.new_page(viewport={"width": 1280, "height": 800}, reduced_motion="reduce"), []
    page.on(
        "dialog",
        lambda dialog: (
            dialog.accept() if "Withdraw" in dialog.message else (trouble.append(dialog.message), dialog.dismiss())
        ),
    )
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: "409" in message.text or trouble.append(message.text))

    def is_own(url):
        return url.startswith("http://127.0.0.1:") or url.partition("#")[0].endswith(".html")

    page.on("request", lambda request: is_own(request.url) or trouble.append(request.url))
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def serve():
    """Start a viewer, and give its address."""
    with ExitStack() as stack:

        def start(results, slides=None, bundles=(), nuclei=None):
            batch = ViewedBatch(results, gather_entries([slides]) if slides else [])
            server = listen(Viewer(batch, list(bundles), nuclei), 0)
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.port}"

        yield start
