import threading
from contextlib import ExitStack

import pytest

from monai_apps.cohort.inputs import gather_entries
from monai_apps.viewer.results import ViewedResults
from monai_apps.viewer.server import Viewer, listen


@pytest.fixture
def serve():
    """Start a viewer, and give its address."""
    with ExitStack() as stack:

        def start(results, slides=None, bundles=(), nuclei=None):
            batch = ViewedResults(results, gather_entries([slides]) if slides else [])
            server = listen(Viewer(batch, list(bundles), nuclei), 0)
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.port}"

        yield start
