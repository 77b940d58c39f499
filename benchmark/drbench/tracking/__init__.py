"""Everything that speaks to MLflow."""

import logging
import os

# MLflow reads these as it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default waits minutes for a server that is down
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from mlflow import MlflowClient

from drbench.store import Store
from drbench.summary.record import FinishedRun
from drbench.tracking.tracker import EXPERIMENT, Tracker, mirror_or_exit, synced_runs

logging.getLogger("mlflow").setLevel(logging.WARNING)

__all__ = ["EXPERIMENT", "FinishedRun", "MlflowClient", "Store", "Tracker", "mirror_or_exit", "synced_runs"]
