"""The SQLite file of a results folder's own MLflow store."""

import math
import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow.entities import Metric

from drbench.errors import InputError

NO_WAITING = "PRAGMA synchronous = OFF"


def set_aside_if_damaged(database: Path) -> None:
    """The next sync rebuilds it from the folders."""
    try:
        with closing(sqlite3.connect(database)) as connection:
            if connection.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]:
                return
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise InputError(f"{database} cannot be opened ({error}). Check its permissions.") from None
    database.replace(database.with_name("mlflow.damaged.db"))


def insert_past_epochs(database: Path, mlflow_id: str, metrics: list[Metric], waits_for_disk: bool) -> list[Metric]:
    """Through MLflow's client, a curve's points take most of a sync. Returns those that are left to it.

    It gets each curve's last point, since it keeps a table of the latest values, and what is not a finite number.
    """
    last = {metric.key: metric for metric in metrics}
    is_past = [metric is not last[metric.key] and math.isfinite(metric.value) for metric in metrics]
    rows = [(m.key, m.value, m.timestamp, m.step, mlflow_id) for m, past in zip(metrics, is_past, strict=True) if past]
    if not rows:
        return metrics
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        if not waits_for_disk:
            connection.execute(NO_WAITING)
        connection.executemany(
            "INSERT INTO metrics (key, value, timestamp, step, run_uuid, is_nan) VALUES (?, ?, ?, ?, ?, 0) "
            "ON CONFLICT DO NOTHING",
            rows,
        )
    return [metric for metric, past in zip(metrics, is_past, strict=True) if not past]
