"""Writes a report from a results folder."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from drbench.errors import InputError
from drbench.report import latex
from drbench.report.cells import compare
from drbench.report.paper_tables import paper_tables
from drbench.report.runs_csv import runs_frame, to_csv
from drbench.report.table import Table
from drbench.selection import Rule
from drbench.store import State, Store
from drbench.tracking import Tracker
from drbench_datasets.files import write_text


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    files: list[Path]
    unfinished: Counter[State]


def write_report(store: Store, out: Path, rule: Rule = Rule.PAPER) -> Report:
    states = Counter(folder.state() for folder in store.require_runs())
    tracker = Tracker(store)
    tracker.sync_all()
    comparisons = compare(tracker.finished_runs())
    if not comparisons:
        raise InputError(f"No run in {store.path} has finished yet. `bench status` shows how far they are.")
    tables = [table for comparison in comparisons for table in paper_tables(comparison, rule)]
    texts = {out / f"{table.name}.tex": latex.render(table) for table in tables}
    texts[out / "runs.csv"] = to_csv(runs_frame(comparisons, rule))
    for path, text in texts.items():
        write_text(path, text)
    del states[State.DONE]
    return Report(tables, list(texts), states)
