"""Everything that speaks to MLflow."""

import logging
import os

# MLflow reads these as it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default waits minutes for a server that is down
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

logging.getLogger("mlflow").setLevel(logging.WARNING)
