"""The CSV files of runs and of tests, as the data frames that the Python API also returns."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import pandas as pd

from drbench.core.fits import COSTS, Reading
from drbench.core.settings import describe, show
from drbench.report.cells import SHARED
from drbench.report.statistics import Judgement
from drbench.report.verdicts import TESTED_METRICS, Contrast, Verdicts
from drbench.results.summary import Summary
from drbench.results.versions import short_version

_NAMES = ("method", "backbone", "dataset", "seed", "profile", "protocol")
_MEASURES = {"accuracy": "accuracy", "auc": "probability_auc", "score_auc": "score_auc"}
_MEASURES |= {"mae": "mae", "spearman": "spearman"}
"""The name in a summary of each measure, by its column."""
_RUN_COLUMNS = (
    *("run_id", *_NAMES, "epoch", "qwk", "f1", "select", "cell_id", "superseded", "synthetic", "overrides"),
    *("trained_parameters", "seconds", "peak_memory", "data_digest", "reported_images", "tune", "diverged_fits"),
    *("version", "accuracy", "auc", "score_auc", "others", "mae", "spearman", "decode", "left_out_images"),
)
_COMPARISON_COLUMNS = (
    *("method", "baseline", "backbone", "profile", "protocol", "dataset", "metric"),
    *("difference", "low", "high", "p", "verdict", "within_margin", "margin", "p_equivalence", "p_uncorrected"),
    *("seeds", "half_width_seeds", "half_width_images", "left_out"),
    *("tune", "overrides", "baseline_overrides", "select", "cross_fitted", "other_version", "domains"),
    *("unequal_settings", "shared_difference", "shared_low", "shared_high", "shared_verdict"),
    *("baseline_backbone", "family", "family_size", "detectable", "seeds_needed", "images_only", "decode"),
    "handicaps",
)


def runs_frame(runs: Iterable[Summary], reading: Reading, superseded: Collection[str] = ()) -> pd.DataFrame:
    """A row for each run. `superseded` has the ids of cells."""
    rows = [
        {
            "run_id": run.run_id,
            **{key: getattr(run.spec, key) for key in _NAMES},
            "epoch": int(run.value("epoch", reading)),
            "qwk": run.value("qwk", reading),
            "f1": run.value("f1", reading),
            "select": str(reading.rule),
            "decode": evidence.decode if evidence else "native",
            "left_out_images": run.left_out(reading),
            "cell_id": run.spec.cell_id,
            "superseded": run.spec.cell_id in superseded,
            "synthetic": run.spec.description.synthetic,
            "overrides": describe(run.spec.description.overrides),
            **{key: run.metrics[key] for key in COSTS if not run.spec.description.imported},
            "data_digest": run.spec.data_digest,
            "reported_images": run.metrics.get("reported_images"),
            "tune": run.spec.tune,
            "diverged_fits": run.diverged_fits,
            "version": short_version(run.spec),
            "others": ", ".join(run.spec.others),
            **{key: evidence.measures.get(name) for key, name in _MEASURES.items() if evidence},
        }
        for run, evidence in ((run, run.read(reading)) for run in runs)
    ]
    order = ["profile", "protocol", "tune", "dataset", "others", "backbone", "method", "overrides", "cell_id", "seed"]
    counts = ("reported_images", "left_out_images", "trained_parameters", "peak_memory")
    types = dict.fromkeys(counts, "Int64") | dict.fromkeys(_MEASURES, "float64")
    return pd.DataFrame(rows, columns=_RUN_COLUMNS).astype(types).sort_values(order, ignore_index=True)


def comparisons_frame(all_verdicts: Sequence[Verdicts]) -> pd.DataFrame:
    """Each row against the baseline in each metric, on each dataset and on their average."""
    return _frame(row for verdicts in all_verdicts for each in verdicts.contrasts for row in _rows(verdicts, each))


def pairs_frame(all_verdicts: Sequence[Verdicts]) -> pd.DataFrame:
    """The same for every pair of rows."""
    return _frame(row for verdicts in all_verdicts for each in verdicts.pairs for row in _rows(verdicts, each))


def settings_frame(all_verdicts: Sequence[Verdicts]) -> pd.DataFrame:
    """The same for each value of a swept setting against the default, and for the methods within each value."""
    rows = (
        row
        | {"setting": own.sweep.key, "value": show(own.values[each.row]), "against": show(own.values[each.baseline])}
        for verdicts in all_verdicts
        for own in verdicts.settings
        for each in (*own.between_values, *own.between_methods)
        for row in _rows(verdicts, each)
    )
    return _frame(rows, "setting", "value", "against")


def _frame(rows: Iterable[dict[str, object]], *more_columns: str) -> pd.DataFrame:
    types = {"seeds_needed": "Int64", **dict.fromkeys(("shared_difference", "shared_low", "shared_high"), "float64")}
    return pd.DataFrame(list(rows), columns=[*_COMPARISON_COLUMNS, *more_columns]).astype(types)


def _test(judgement: Judgement) -> dict[str, object]:
    low, high = judgement.difference.interval or (math.nan, math.nan)
    return {"difference": judgement.difference.estimate, "low": low, "high": high, "verdict": judgement.verdict}


def _rows(verdicts: Verdicts, contrast: Contrast) -> Iterator[dict[str, object]]:
    comparison = verdicts.comparison
    for dataset, metric in (key for key in contrast.judgements if key[1] in TESTED_METRICS):
        judgement, shared = contrast.judgements[dataset, metric], contrast.judgements.get((dataset, SHARED + metric))
        from_seeds, from_images = judgement.difference.half_widths() if judgement.tests else (math.nan, math.nan)
        yield {
            "method": contrast.row.method,
            "baseline": contrast.baseline.method,
            "backbone": contrast.row.backbone,
            "profile": comparison.profile,
            "protocol": comparison.protocol.name,
            "dataset": dataset or "all",
            "metric": metric,
            **_test(judgement),
            "p": judgement.p,
            "within_margin": judgement.within_margin,
            "margin": comparison.study.margin / 100,
            "p_equivalence": judgement.p_equivalence,
            "p_uncorrected": judgement.p_uncorrected,
            "seeds": contrast.seeds_on(dataset),
            "half_width_seeds": from_seeds,
            "half_width_images": from_images,
            "left_out": "" if dataset else ", ".join(contrast.left_out),
            "tune": comparison.tune,
            "overrides": describe(dict(contrast.row.overrides)),
            "baseline_overrides": describe(dict(contrast.baseline.overrides)),
            "select": str(comparison.rule),
            "cross_fitted": comparison.is_cross_fitted,
            "other_version": contrast.row.version,
            "domains": ", ".join(comparison.domains),
            "unequal_settings": contrast.inequality,
            **({SHARED + key: value for key, value in _test(shared).items()} if shared else {}),
            "baseline_backbone": contrast.baseline.backbone,
            "family": contrast.family,
            "family_size": judgement.tests,
            "detectable": judgement.detectable,
            "seeds_needed": judgement.seeds_needed(contrast.seeds_on(dataset)),
            "images_only": judgement.difference.covers_images_alone,
            "decode": comparison.reading.decode,
            "handicaps": contrast.handicaps_on(dataset),
        }
