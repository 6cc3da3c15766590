"""Connects to MLflow: the user's server, or a SQLite database in the working folder."""

import logging
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from monai_apps.base.errors import UserError, one_line
from monai_apps.base.progress import say

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_EXPERIMENT = "melapath"
SQLITE = "sqlite:///"
CLIENT_DEFAULTS = {
    # By default MLflow retries for minutes before it admits that a server is gone.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
SERVER_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # Job execution serves none of our features, and takes 2 GB.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def connect() -> "MlflowClient":
    """Return a client whose server has answered."""
    for variable, value in CLIENT_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    disable_telemetry()
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    uri = tracking_uri()
    database = sqlite_file(uri)
    try:
        # Two runs that create the same new database at once would corrupt it.
        with FileLock(f"{database}.lock") if database else nullcontext():
            client = MlflowClient(uri, registry_uri=os.environ.get("MLFLOW_REGISTRY_URI", uri))
            client.search_experiments(max_results=1)
    except Exception as error:  # MLflow passes on the errors of requests, SQLAlchemy and every database driver.
        cause = f"MLflow at {without_passwords(uri)} does not answer ({safe_message(error, 200)})"
        raise UserError(cause, "start it, or change MLFLOW_TRACKING_URI") from error
    return client


def tracking_uri() -> str:
    """Return MLflow's address. A SQLite database gets its whole path, so that it holds in any working folder."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}mlflow.db"
    database = sqlite_file(uri)
    return f"{SQLITE}{database.absolute()}" if database else uri


def sqlite_file(uri: str) -> Path | None:
    """Return the file of a SQLite database, or None for any other address."""
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def without_passwords(text: str) -> str:
    """Remove the user and the password from every address in a text."""
    return re.sub(r"://[^/@\s]*@", "://", text)


def safe_message(error: Exception, limit: int) -> str:
    """Return an error of MLflow's on one line. Passwords go before it is cut, since half an address would keep one."""
    return one_line(without_passwords(str(error)), limit)


def disable_telemetry() -> None:
    """Stop MLflow from reporting its use to its makers."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow.telemetry import set_telemetry_client

    # `import monai` has imported MLflow before us, and MLflow read the variable then.
    set_telemetry_client()


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT)


def find_or_create_experiment(client: "MlflowClient", name: str | None = None) -> str:
    """Return the id of an experiment, by default the user's. With SQLite, its files lie beside the database."""
    from mlflow.exceptions import MlflowException

    name = name or experiment_name()
    database = sqlite_file(tracking_uri())
    artifacts = database.with_name("mlartifacts").as_uri() if database else None
    try:
        return client.create_experiment(name, artifact_location=artifacts)
    except MlflowException:
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise
    if experiment.lifecycle_stage != "active":
        raise UserError(f"the MLflow experiment '{name}' was deleted", "restore it, or set MLFLOW_EXPERIMENT_NAME")
    return experiment.experiment_id


def serve_ui(port: int) -> None:
    """Replace this process with MLflow's server, which listens on this machine only."""
    uri = tracking_uri()
    if uri.startswith(("http://", "https://")):
        raise UserError("MLFLOW_TRACKING_URI names a server already", f"open {without_passwords(uri)}")
    database = sqlite_file(uri)
    if database and not database.is_file():
        raise UserError("no runs here", "start this in the folder where you trained", database)

    # MLflow's front page is made for language models, and does not show the runs.
    experiment = connect().get_experiment_by_name(experiment_name())
    page = f"experiments/{experiment.experiment_id}/runs" if experiment else "experiments"
    say(f"Open http://127.0.0.1:{port}/#/{page}?workflowType=machine_learning in a few seconds. Ctrl+C stops it.")

    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--uvicorn-opts=--log-level warning"]
    os.execve(sys.executable, command, os.environ | SERVER_SETTINGS)
