"""From a results folder to each method's verdicts: what `bench report` and `drbench.api.compare` share."""

from dataclasses import dataclass

from drbench.errors import InputError, unknown
from drbench.report.analysis.contrasts import Contrast, contrasts
from drbench.report.analysis.evidence import Evidence, gather
from drbench.report.cells import Comparison, compare
from drbench.selection import Rule
from drbench.store import Store
from drbench.suites import DEFAULT_BASELINE
from drbench.tracking import Tracker, synced_runs
from drbench_datasets.files import fold


@dataclass(frozen=True)
class Verdicts:
    comparison: Comparison
    evidence: Evidence
    contrasts: list[Contrast]
    baseline: str
    margin: float
    """In points."""


def judge(store: Store, rule: Rule, baseline: str, margin: float) -> tuple[Tracker, list[Verdicts]]:
    if not (isinstance(margin, int | float) and 0 < margin < 100):
        raise InputError(f"--margin takes points above 0 and below 100, such as 1 or 0.5, not {margin!r}.")
    tracker, runs = synced_runs(store)
    methods = {DEFAULT_BASELINE: DEFAULT_BASELINE, **{fold(run.spec.method): run.spec.method for run in runs}}
    if fold(baseline) not in methods:
        raise unknown("baseline among the finished runs", baseline, sorted(methods))
    baseline, found = methods[fold(baseline)], []
    for comparison in compare(runs, rule, store.requested()):
        evidence = gather(comparison, store, baseline)
        compared = contrasts(comparison, evidence, baseline, margin / 100)
        found.append(Verdicts(comparison, evidence, compared, baseline, margin))
    return tracker, found
