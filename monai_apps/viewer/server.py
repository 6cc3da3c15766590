"""The viewer's addresses. They name a slide of the batch, and never a file."""

import html
import logging
import secrets
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from flask import Flask, Response, abort, request
from markupsafe import Markup
from werkzeug.serving import BaseWSGIServer, make_server

from monai_apps.base.errors import SlideError, UserError, explain
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.nuclei.lookup import nuclei_in
from monai_apps.reports.slide.index import index_page
from monai_apps.reports.slide.page import REPORT, text_of
from monai_apps.reports.slide.tile_map import rings_of
from monai_apps.reports.templating import render
from monai_apps.results.corrections import as_drawn, drawn_in
from monai_apps.slides.slide import Slide
from monai_apps.viewer.batch import ViewedBatch
from monai_apps.viewer.evidence import evidence_png
from monai_apps.viewer.pixels import SQUARE_PX, require_square, square
from monai_apps.viewer.redrawing import Redrawing, after_strokes
from monai_apps.viewer.slides import ViewedSlide

HOST, USUAL_PORT = "127.0.0.1", 8470
MAX_REQUEST_BYTES = 20_000_000
# Beyond this a nucleus is a dot, and a square would hold tens of thousands.
COARSEST_NUCLEI_MPP = 2.1
HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Viewer:
    def __init__(self, batch: ViewedBatch, bundles: list[Path], nuclei: Path | None) -> None:
        self.batch, self.nuclei_folder, self.redrawing = batch, nuclei or batch.out, Redrawing(batch, bundles)
        self.token = secrets.token_urlsafe()
        self.opened: dict[str, Slide] = {}
        self.jobs: dict[str, Future[None]] = {}
        self.scorer, self.changing = ThreadPoolExecutor(1), threading.Lock()
        self.app = app = Flask(__name__, static_folder=None)
        # Another site can make its own name stand for this address.
        app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES)
        app.before_request(self.guard)
        app.after_request(self.with_headers)
        app.register_error_handler(UserError, lambda error: ({"error": str(error)}, 409))
        for rule in ("/", "/index.html"):
            app.get(rule)(self.index)
        app.get(f"/<slide_id>/{REPORT}")(self.page)
        app.get("/<slide_id>/pixels/<int(signed=True):zoom>/<int:col>/<int:row>")(self.pixels)
        app.get("/<slide_id>/nuclei/<int(signed=True):zoom>/<int:col>/<int:row>")(self.nuclei)
        app.get("/<slide_id>/evidence/<model>/<int:x>/<int:y>")(self.evidence)
        app.get("/<slide_id>/scoring")(self.scoring)
        app.post("/<slide_id>/preview")(self.preview)
        app.post("/<slide_id>/tumor")(self.change)

    def guard(self) -> None:
        own_site = request.host_url.rstrip("/")
        if request.method == "POST":
            token = request.headers.get("X-Melapath-Token", "").encode()
            if request.origin != own_site or not secrets.compare_digest(token, self.token.encode()):
                abort(403)
        if (slide_id := (request.view_args or {}).get("slide_id")) is not None and not self.batch.has(slide_id):
            abort(404)

    @staticmethod
    def with_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    def viewed(self, slide_id: str) -> ViewedSlide:
        return ViewedSlide(self.batch, slide_id, self.nuclei_folder)

    def slide(self, slide_id: str) -> Slide:
        """As its page last opened it."""
        return self.opened.get(slide_id) or self.opened.setdefault(slide_id, self.viewed(slide_id).slide)

    def index(self) -> str:
        rows = [row for own in self.batch.folder.listed.values() for row in own]
        unscored = {name: entry.patient for name, entry in self.batch.unscored.items()}
        notes = {}
        for name, drawn in drawn_in(self.batch.out).items():
            entry = as_drawn(SlideEntry(slide=Path(), slide_id=name), drawn.folder / drawn.record["file"])
            notes[name] = "tumour drawn" + ", and not yet scored in it" * self.batch.is_stale(name, entry, True)
        return index_page(rows, lambda slide_id: True, unscored, notes)

    def page(self, slide_id: str) -> str:
        scoring = self.scoring(slide_id)["running"]
        try:
            self.opened[slide_id] = (viewed := self.viewed(slide_id)).slide
            return viewed.html(self.token, scoring)
        except SlideError as error:
            stored = text_of(self.batch.folder.report(slide_id))
            notice = Markup('<p class="warning" id="unavailable">The scan itself cannot be shown: {}.</p>').format(
                error
            )
            notice = Markup() if str(error) in html.unescape(stored) else notice  # Its card has said so.
        page = stored or render("page.html", rows=[]).replace("<h1>", Markup("<h1>{}").format(slide_id), 1)
        return page.replace("<main>", f"<main>{notice}", 1)

    def pixels(self, slide_id: str, zoom: int, col: int, row: int) -> Response:
        require_square(slide := self.slide(slide_id), zoom, col, row)
        return Response(square(slide, zoom, col, row), mimetype="image/jpeg")

    def nuclei(self, slide_id: str, zoom: int, col: int, row: int) -> list[list[float]]:
        require_square(slide := self.slide(slide_id), zoom, col, row)
        if (path := self.viewed(slide_id).nuclei) is None or slide.mpp * 2**-zoom > max(COARSEST_NUCLEI_MPP, slide.mpp):
            abort(404)
        box = np.array([col, row, col + 1, row + 1]) * SQUARE_PX * 2**-zoom
        return nuclei_in(path, box, slide.bounds_origin, slide.mpp)

    def evidence(self, slide_id: str, model: str, x: int, y: int) -> Response:
        if (answer := self.batch.folder.answers(slide_id).get(model)) is None:
            abort(404)

        def make() -> bytes:
            return evidence_png(self.viewed(slide_id), answer.row, self.redrawing.model_of(answer.row), x, y)

        return Response(self.scorer.submit(make).result(), mimetype="image/png")

    def drawing(self, viewed: ViewedSlide) -> Any:
        """The tumour after the strokes that were sent."""
        if not isinstance(sent := request.get_json(), dict):
            abort(400)
        if sent.get("version") != viewed.version:
            raise UserError("the tumour has been changed since this page was loaded; reload it")
        return after_strokes(viewed.tumor_of(sent.get("model")), sent.get("strokes", []), viewed.slide)

    def preview(self, slide_id: str) -> dict[str, Any]:
        tumor = self.drawing(viewed := self.viewed(slide_id))
        return {"tumor": rings_of(tumor), "mm2": tumor.area * (viewed.slide.mpp / 1000) ** 2}

    def change(self, slide_id: str) -> dict[str, Any]:
        """Saves at once, and scores on another thread, since that may take minutes."""
        with self.changing:
            if not all(job.done() for job in self.jobs.values()):
                raise UserError("another correction is being scored; save again when it is done")
            tumor, sent = self.drawing(self.viewed(slide_id)), request.get_json()
            if sent.get("strokes") or sent.get("restore"):
                self.redrawing.save(slide_id, None if sent.get("restore") else tumor)
            self.jobs[slide_id] = self.scorer.submit(self.redrawing.score, slide_id)
        return {}

    def scoring(self, slide_id: str) -> dict[str, Any]:
        if (job := self.jobs.get(slide_id)) is None or not job.done():
            return {"running": job is not None}
        if (error := job.exception()) is None:
            return {"running": False}
        cause = explained[0].removeprefix("error: ") if (explained := explain(error)) else repr(error)
        return {"running": False, "error": f"The tumour is saved, but was not scored: {cause}."}


def listen(viewer: Viewer, port: int | None) -> BaseWSGIServer:
    """With no `port`, the usual one if it is free."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        listener = socket.create_server((HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is not None:
            raise UserError(f"port {port} cannot be used ({error.strerror}); choose another with --port") from error
        listener = socket.create_server((HOST, 0))
    with listener:
        return make_server(HOST, listener.getsockname()[1], viewer.app, threaded=True, fd=listener.fileno())
