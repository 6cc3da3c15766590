import threading
from contextlib import ExitStack

import pytest

from looking import session
from monai_apps.cohort.inputs import gather_entries
from monai_apps.viewer.results import ViewedResults
from monai_apps.viewer.server import Viewer, listen


@pytest.fixture
def serve(request):
    """Start a viewer, and give its address."""
    with ExitStack() as stack:

        def start(results, slides=None, bundles=(), nuclei=None):
            batch = ViewedResults(results, gather_entries([slides]) if slides else [])
            viewer = Viewer(batch, list(bundles), nuclei)
            server = listen(viewer, 0)
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            address = f"http://127.0.0.1:{server.port}"
            # Whoever visits has opened the printed address once.
            session.get(f"{address}/?token={viewer.token}")
            if "page" in request.fixturenames:
                request.getfixturevalue("page").goto(f"{address}/?token={viewer.token}")
            return address

        yield start
