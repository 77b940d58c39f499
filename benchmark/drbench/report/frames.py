"""`runs.csv` and `comparisons.csv`, as the data frames that the Python API also returns."""

import math
from collections.abc import Collection, Iterable, Sequence

import pandas as pd

from drbench.core.fits import Rule
from drbench.core.settings import describe
from drbench.report.verdicts import Contrast, Verdicts
from drbench.results.summary import Summary
from drbench.results.versions import short_version

_NAMES = ("method", "backbone", "dataset", "seed", "profile", "protocol")
_MEASURES = {"accuracy": "accuracy", "auc": "probability_auc", "score_auc": "score_auc"}
"""The name in a summary of each measure, by its column."""
_RUN_COLUMNS = (
    *("run_id", *_NAMES, "epoch", "qwk", "f1", "select", "cell_id", "superseded", "synthetic", "overrides"),
    *("trained_parameters", "seconds", "peak_memory", "data_digest", "reported_images", "tune", "diverged_fits"),
    *("version", *_MEASURES, "others"),
)
_COMPARISON_COLUMNS = (
    *("method", "baseline", "backbone", "profile", "protocol", "dataset", "metric"),
    *("difference", "low", "high", "p", "verdict", "within_margin", "margin", "p_equivalence", "p_uncorrected"),
    *("seeds", "half_width_seeds", "half_width_images", "left_out"),
    *("tune", "overrides", "baseline_overrides", "select", "cross_fitted", "other_version", "domains"),
    "unequal_settings",
)


def runs_frame(runs: Iterable[Summary], rule: Rule, superseded: Collection[str] = ()) -> pd.DataFrame:
    """A row for each run. `superseded` has the ids of cells."""
    rows = [
        {
            "run_id": run.run_id,
            **{key: getattr(run.spec, key) for key in _NAMES},
            "epoch": int(run.chosen("epoch", rule)),
            "qwk": run.chosen("qwk", rule),
            "f1": run.chosen("f1", rule),
            "select": str(rule),
            "cell_id": run.spec.cell_id,
            "superseded": run.spec.cell_id in superseded,
            "synthetic": run.spec.description.synthetic,
            "overrides": describe(run.spec.description.overrides),
            "trained_parameters": int(run.metrics["trained_parameters"]),
            "seconds": run.metrics["seconds"],
            "peak_memory": int(run.metrics["peak_memory"]),
            "data_digest": run.spec.data_digest,
            "reported_images": run.metrics.get("reported_images"),
            "tune": run.spec.tune,
            "diverged_fits": run.diverged_fits,
            "version": short_version(run.spec),
            "others": ", ".join(run.spec.others),
            **{key: run.evidence[rule].measures.get(name) for key, name in _MEASURES.items() if run.evidence},
        }
        for run in runs
    ]
    order = ["profile", "protocol", "tune", "dataset", "others", "backbone", "method", "overrides", "cell_id", "seed"]
    types = {"reported_images": "Int64", **dict.fromkeys(_MEASURES, "float64")}
    return pd.DataFrame(rows, columns=_RUN_COLUMNS).astype(types).sort_values(order, ignore_index=True)


def comparisons_frame(all_verdicts: Sequence[Verdicts]) -> pd.DataFrame:
    """A row for each contrast and metric, on each dataset and on their average."""
    rows = [
        _row(verdicts, contrast, dataset, metric)
        for verdicts in all_verdicts
        for contrast in verdicts.contrasts
        for dataset, metric in contrast.judgements
    ]
    return pd.DataFrame(rows, columns=_COMPARISON_COLUMNS)


def _row(verdicts: Verdicts, contrast: Contrast, dataset: str | None, metric: str) -> dict[str, object]:
    comparison, judgement = verdicts.comparison, contrast.judgements[dataset, metric]
    difference = judgement.difference
    low, high = difference.interval or (math.nan, math.nan)
    from_seeds, from_images = difference.half_widths() if difference.interval else (math.nan, math.nan)
    return {
        "method": contrast.row.method,
        "baseline": contrast.baseline.method,
        "backbone": contrast.row.backbone,
        "profile": comparison.profile,
        "protocol": comparison.protocol.name,
        "dataset": dataset or "all",
        "metric": metric,
        "difference": difference.estimate,
        "low": low,
        "high": high,
        "p": judgement.p,
        "verdict": judgement.verdict,
        "within_margin": judgement.within_margin,
        "margin": comparison.study.margin / 100,
        "p_equivalence": judgement.p_equivalence,
        "p_uncorrected": difference.p_value if difference.interval else math.nan,
        "seeds": contrast.seeds[dataset] if dataset else contrast.fewest_seeds,
        "half_width_seeds": from_seeds,
        "half_width_images": from_images,
        "left_out": "" if dataset else ", ".join(contrast.left_out),
        "tune": comparison.tune,
        "overrides": describe(dict(contrast.row.overrides)),
        "baseline_overrides": describe(dict(contrast.baseline.overrides)),
        "select": str(comparison.rule),
        "cross_fitted": comparison.has_selection_bias,
        "other_version": contrast.row.version,
        "domains": ", ".join(comparison.domains),
        "unequal_settings": contrast.inequality,
    }
