"""The rows' ranks, with the ranks that each could have and the groups that cannot be told apart."""

import statistics
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from drbench.core.wording import in_words, over_datasets
from drbench.report.cells import METRICS, RowKey
from drbench.report.table import DASH, Column, Entry, Row, Section, Table
from drbench.report.verdicts import Verdicts

RANKS_NOTE = (
    "A row's interval runs from one more than the number of rows that are better, to the number that are not worse. "
    "The intervals hold together at 95%. A group is a run of neighbours of which no two can be told apart."
)


@dataclass(frozen=True)
class Rank:
    mean: float
    rank: int
    interval: tuple[int, int]
    groups: str
    """The letters of its groups, from a for the highest."""


def ranking(verdicts: Verdicts, metric: str) -> dict[RowKey, Rank]:
    """The rows of the largest full grid, the best first."""
    (rows, datasets), cells = verdicts.grid, verdicts.comparison.cells
    means = {row: statistics.fmean(cells[row, name].mean(metric) for name in datasets) for row in rows}
    rows = sorted(rows, key=lambda row: -means[row])
    tests = [(each.row, each.baseline, each.judgements[None, metric].verdict) for each in verdicts.grid_pairs]
    wins = {(row, other) for row, other, verdict in tests if verdict == "better"}
    wins |= {(other, row) for row, other, verdict in tests if verdict == "worse"}
    groups, found = _groups(rows, wins), {}
    for position, row in enumerate(rows):
        rank = 1 + sum(mean > means[row] for mean in means.values())
        best = 1 + sum((other, row) in wins for other in rows)
        worst = sum((row, other) not in wins for other in rows)
        own = "".join(_letter(number) for number, group in enumerate(groups) if position in group)
        # A test may rest on fewer seeds than the mean, and then disagree with it.
        found[row] = Rank(means[row], rank, (min(best, rank), max(worst, rank)), own)
    return found


def ranks_table(verdicts: Verdicts) -> Table:
    comparison, rankings = verdicts.comparison, [ranking(verdicts, metric) for metric in METRICS]
    is_tested = tested_pairs(verdicts) > 0

    def entries(each: Rank) -> list[Entry]:
        rank = Entry.of(each.rank, 0, each.interval if is_tested else ())
        return [Entry.of(100 * each.mean), rank, Entry(each.groups) if is_tested else DASH]

    rows = [Row(comparison.label(row), [e for own in rankings for e in entries(own[row])]) for row in rankings[0]]
    columns = Column.grid(METRICS.values(), ("Mean", "Rank", "Groups"))
    notes = [RANKS_NOTE if is_tested else "Without a test of any pair, the ranks have no intervals."]
    caption, cells = ranks_caption(verdicts) if rows else "", comparison.cells_of(rankings[0])
    return Table.of(comparison, "ranks", "Ranks", caption, columns, [Section("", rows)], notes, cells)


def tested_pairs(verdicts: Verdicts) -> int:
    return max((each.judgements[None, "qwk"].tests for each in verdicts.grid_pairs), default=0)


def ranks_caption(verdicts: Verdicts) -> str:
    comparison, (rows, datasets) = verdicts.comparison, verdicts.grid
    text = f"Ranked by the results {over_datasets([comparison.datasets[name] for name in datasets])}; 1 is the best."
    if tests := tested_pairs(verdicts):
        text += f" Family: {verdicts.grid_pairs[0].family}, {tests:,} for each metric."
    if others := [comparison.label(row) for row in comparison.rows if row not in rows]:
        text += f" Left out, for lack of a dataset: {in_words(others)}."
    return text


def _letter(group: int) -> str:
    primes, index = divmod(group, len(string.ascii_lowercase))
    return string.ascii_lowercase[index] + "'" * primes


def _groups(rows: Sequence[RowKey], wins: Collection[tuple[RowKey, RowKey]]) -> list[range]:
    """The positions of each longest run of neighbours among which nobody wins."""
    groups: list[range] = []
    start = 0
    for end, row in enumerate(rows):
        if apart := [n for n in range(start, end) if (rows[n], row) in wins or (row, rows[n]) in wins]:
            groups.append(range(start, end))
            start = apart[-1] + 1
    return [*groups, range(start, len(rows))]
