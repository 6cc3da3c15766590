"""mlflow/server.sh against a real PostgreSQL, both on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests

from monai_apps.base.errors import UserError
from monai_apps.bundle.config import shipped_folder
from monai_apps.bundle.trained import read_trained
from monai_apps.tracking.client import connect
from monai_apps.tracking.registry import model_folder
from monai_apps.training.handlers import Curves


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    """A server that a test has stopped does not come back, and each request to it would wait for seconds."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


@pytest.fixture
def postgresql():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "mlflow", "-A", "trust", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-w", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "start")
        yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


@contextmanager
def team_server(database, folder):
    port, settings = free_port(), folder / "server.env"
    settings.write_text(
        f"MLFLOW_BACKEND_STORE_URI={database}\nMLFLOW_ARTIFACTS_DESTINATION={folder}/artifacts\n"
        f"MLFLOW_PORT={port}\nMLFLOW_WORKERS=1\n"
    )
    server = subprocess.Popen(
        ["bash", shipped_folder("mlflow") / "server.sh", settings], cwd=folder, start_new_session=True
    )
    try:
        for _ in range(1200):
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/health", timeout=60)
                break
            assert server.poll() is None
            time.sleep(0.1)
        yield server, port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_train_publish_and_lose_the_server(postgresql, fit, tiny, melapath, monkeypatch, tmp_path, capsys):
    with team_server(postgresql, tmp_path) as (server, port):
        assert {one.laddr.ip for one in psutil.net_connections() if one.laddr.port == port} == {"127.0.0.1"}
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        bundle = fit("braf", **tiny, max_steps=1)
        assert connect().get_run(read_trained(bundle).mlflow_run).info.status == "FINISHED"
        assert melapath("publish", bundle, "--alias", "team").status == 0
        assert read_trained(model_folder("models:/braf@team")) == read_trained(bundle)

        monkeypatch.setattr(Curves, "show", lambda *_: os.killpg(server.pid, signal.SIGKILL))
        orphan = fit("braf", **tiny, max_steps=1)
    read_trained(orphan).verify(orphan)
    assert (orphan / "docs/README.md").is_file()
    assert "the MLflow run is incomplete" in capsys.readouterr().err


def test_an_unreachable_server_is_reported_before_training(fit, monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UserError, match="does not answer") as error:
            fit("braf", tmp_path)
    assert "secret" not in str(error.value)
    assert not (tmp_path / "models").exists()
