"""A run's name, settings, numbers and files as MLflow takes them."""

import csv
import io
import itertools
import re
import time
from functools import cache

import numpy as np
from mlflow.entities import Metric, Param

from drbench.core.fits import DEFAULT, DEFAULT_READING, SELECT, Epoch, Reading, Rule, public_name
from drbench.core.settings import describe, show
from drbench.core.spec import RunSpec
from drbench.core.wording import path_for_csv
from drbench.results.folder import RunFolder
from drbench.results.summarising import image_columns
from drbench.results.summary import CURVES, Summary, chosen_key

SUMMARY = "summary.json"
_MAX_NAME_LENGTH = 250


def name_of(spec: RunSpec) -> str:
    """MLflow's table cuts a name short, so what tells the runs of a grid apart comes first."""
    details = [f"{spec.tune} trials" if spec.tune else "", describe(spec.description.overrides)]
    parts = [spec.method, f"seed {spec.seed}", spec.protocol, spec.dataset, spec.backbone, spec.profile, *details]
    ending = f" · {spec.run_id}"
    return " · ".join(filter(None, parts))[: _MAX_NAME_LENGTH - len(ending)] + ending


def history_of(run: Summary) -> list[Epoch]:
    """The epochs of an unpacked run, as far as its summary has them."""
    rows = zip(run.curves["epoch"], *(run.curves[key] for key in CURVES), strict=True)
    return [Epoch(int(epoch), {"all": loss}, {"qwk": kappa, "f1": f1}, 0, run.ended) for epoch, loss, kappa, f1 in rows]


def params_of(spec: RunSpec) -> list[Param]:
    values = {
        **spec.description.settings,
        **{key: getattr(spec, key) for key in ("method", "backbone", "dataset", "seed", "profile", "protocol")},
        **{key: getattr(spec, key) for key in ("method_version", "pipeline_version", "data_digest")},
        "synthetic": spec.description.synthetic,
    }
    if spec.others:
        values["others"] = ", ".join(spec.others)
    if spec.tune:  # what is drawn has no one value
        values = {"tune": spec.tune, **values, **{axis.key: "tuned" for axis in spec.search_space}}
    return [Param(_legal(key), show(value)) for key, value in values.items()]


def epoch_metrics(epoch: Epoch) -> list[Metric]:
    values = {
        "train_loss": sum(epoch.losses.values()),
        **{f"train_loss_{term}": value for term, value in epoch.losses.items()},
        **{f"logged_{name}": value for name, value in epoch.logged.items()},
        **{public_name(name): value for name, value in epoch.metrics.items()},
    }
    return [Metric(_legal(key), value, milliseconds(epoch.ended), epoch.epoch) for key, value in values.items()]


def final_metrics(run: Summary) -> list[Metric]:
    """The chosen epoch's metrics have keys of their own, since MLflow shows a curve's last value and not its best."""
    final = dict(run.metrics)
    names = ["epoch", *(each + name for each in ("", SELECT, DEFAULT) for name in ("qwk", "f1"))]
    for rule, name in itertools.product(Rule, (name for name in names if name in run.metrics)):
        final[chosen_key(name, rule)] = run.value(name, Reading(rule))
        if not name.startswith(SELECT):
            final[f"{chosen_key(name, rule)}_as_published"] = run.chosen(name, rule)
    if (left_out := run.left_out(DEFAULT_READING)) is not None:
        final["left_out_images"] = left_out
    # Among values of one step and time, MLflow shows the largest, and so a corrected one must be later.
    values = [(key, value, time.time()) for key, value in final.items()]
    for each in run.evaluations:
        values += [(f"eval_{each.dataset}_{name}", getattr(each, name), each.ended) for name in ("qwk", "f1")]
    return [Metric(_legal(key), value, milliseconds(when), 0) for key, value, when in values]


@cache  # every epoch has the same few
def _legal(key: str) -> str:
    return re.sub(r"[^\w-]", "_", key)[:200]


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def artifacts_of(folder: RunFolder, run: Summary | None) -> dict[str, bytes]:
    """The log, and for a finished run also its summary and the chosen epoch's predictions."""
    files = {"log.txt": folder.log_file.read_bytes()} if folder.log_file.exists() else {}
    if run is None:
        return files
    files[SUMMARY] = run.to_text().encode()
    if columns := image_columns(folder, DEFAULT_READING):
        columns["image"] = np.array([*map(path_for_csv, columns["image"].tolist())])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([list(columns), *zip(*columns.values(), strict=True)])
        files["predictions.csv"] = text.getvalue().encode(errors="replace")
    return files
