"""Tables 1 and 2 of the D-ODR paper, filled with our runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from drbench.profiles import PROFILES
from drbench.report.cells import Cell, Comparison, RowKey
from drbench.report.table import FULL_SEEDS, METRICS, Figure, Row, Section, Table
from drbench.selection import DESCRIPTIONS, Rule
from drbench.settings import Value, describe
from drbench.suites import SUITES, SuiteCell
from drbench_datasets.cards import CARDS, PAPER_DATASETS

MARKS = {"vit-b16": "†", "retfound": "‡"}
TABLE_1 = {
    "mse": "MSE",
    "corn": "CORN",
    "poes": "POEs",
    "gol": "GOL",
    "ord2seq": "Ord2Seq",
    "clipdr": "CLIP-DR",
    "aordr": "AOR-DR",
    "dodr": "D-ODR",
}
TABLE_2 = {
    "mse": "Baseline",
    "dodr-no-dir": "w/o Dir.",
    "dodr-no-fc": "w/o FC",
    "dodr-no-msd": "w/o MSD",
    "dodr": "D-ODR",
}


def paper_tables(comparison: Comparison, rule: Rule) -> list[Table]:
    ablations = TABLE_2.keys() - TABLE_1.keys()
    first = _Layout(comparison, [cell for cell in comparison.cells if cell.spec.method not in ablations], rule)
    second = _Layout(comparison, [cell for cell in comparison.cells if cell.spec.method in TABLE_2], rule)
    return [make(layout) for make, layout in ((_table_1, first), (_table_2, second)) if layout.cells]


def _table_1(layout: "_Layout") -> Table:
    titles = {**TABLE_1, **{cell.spec.method: cell.spec.description.method_title for cell in layout.cells}}
    methods = [*(method for method in TABLE_1 if method != "dodr"), *sorted(titles.keys() - TABLE_1.keys()), "dodr"]
    rows = []
    for method in methods:
        for backbone, backbone_title in layout.backbones.items():
            for key in layout.keys(method, backbone, in_paper=SuiteCell(method, backbone) in SUITES["table1"].cells):
                if method == "mse":
                    rows.append((key, layout.row(key, backbone_title)))
                else:
                    named = "" if backbone in MARKS else backbone_title
                    rows.append((key, layout.row(key, titles[method], MARKS.get(backbone, ""), named)))
    legend = [f"{MARKS[name]} {title}" for name, title in layout.backbones.items() if name in MARKS]
    caption = "Performance comparison. A backbone's own row is the MSE baseline."
    if legend:
        caption += f" Backbones: {', '.join(legend)}."
    return layout.table(1, caption, [Section("", _with_best(rows))])


def _table_2(layout: "_Layout") -> Table:
    sections = []
    for backbone, backbone_title in layout.backbones.items():
        rows = [
            (key, layout.row(key, title))
            for method, title in TABLE_2.items()
            for key in layout.keys(method, backbone, in_paper=True)
        ]
        sections.append(Section(f"Backbone: {backbone_title}", _with_best(rows)))
    caption = "Ablations of D-ODR. Dir.: direction constraint; FC: forward constraint; MSD: multi-scale diffusion."
    return layout.table(2, caption, sections)


def _with_best(keyed: Sequence[tuple[RowKey, Row]]) -> tuple[Row, ...]:
    """Mark each column's best mean among the rows of one backbone, as it is printed: ties are all marked."""
    best: dict[tuple[str, int], float] = defaultdict(lambda: float("-inf"))
    for key, row in keyed:
        for column, figure in enumerate(row.figures):
            if figure:
                best[key.backbone, column] = max(best[key.backbone, column], round(figure.mean, 1))

    def marked(key: RowKey, row: Row) -> Row:
        figures = (
            figure and replace(figure, best=round(figure.mean, 1) == best[key.backbone, column])
            for column, figure in enumerate(row.figures)
        )
        return replace(row, figures=tuple(figures))

    return tuple(marked(key, row) for key, row in keyed)


class _Layout:
    """The rows, columns and notes that a set of cells calls for."""

    def __init__(self, comparison: Comparison, cells: Sequence[Cell], rule: Rule) -> None:
        self.cells = cells
        self._cell_at = {(cell.row, cell.spec.dataset): cell for cell in cells}
        self._comparison = comparison
        self._rule = rule
        backbones = {cell.spec.backbone: cell.spec.description.backbone_title for cell in cells}
        self.backbones = {name: backbones[name] for name in (*MARKS, *sorted(backbones)) if name in backbones}
        datasets = {cell.spec.dataset: cell.spec.description.dataset_title for cell in cells}
        papers = PAPER_DATASETS if datasets.keys() & set(PAPER_DATASETS) else ()
        self._datasets = {name: datasets.get(name) or CARDS[name].title for name in (*papers, *sorted(datasets))}
        self._shared = {
            name: _shared_overrides([cell for cell in cells if cell.spec.backbone == name]) for name in self.backbones
        }

    def keys(self, method: str, backbone: str, *, in_paper: bool) -> list[RowKey]:
        """A row for each set of overrides that was run, or an empty one where the paper has a row."""
        keys = {key for key, _ in self._cell_at if (key.method, key.backbone) == (method, backbone)}
        ordered = sorted(keys, key=lambda key: [(name, isinstance(value, str), value) for name, value in key.overrides])
        return ordered or [RowKey(method, backbone)] * in_paper

    def row(self, key: RowKey, title: str, mark: str = "", backbone: str = "") -> Row:
        own = {name: value for name, value in key.overrides if name not in self._shared[key.backbone]}
        figures = (self._figure(key, dataset, metric) for dataset in self._datasets for metric in METRICS)
        named = backbone if len(self.backbones) > 1 else ""
        return Row(title, mark, ", ".join(filter(None, [named, describe(own)])), tuple(figures))

    def table(self, number: int, caption: str, sections: Sequence[Section]) -> Table:
        comparison = self._comparison
        synthetic = {cell.spec.dataset for cell in self.cells if cell.spec.description.synthetic}
        caption += f" Profile: {comparison.profile}; protocol: {comparison.protocol}."
        if synthetic:
            caption += " The columns marked synthetic come from generated images, and say nothing about real ones."
        if comparison.profile in PROFILES and PROFILES[comparison.profile].stand_ins:
            caption += " Every pretrained network is a tiny random stand-in, so this is no measurement of the methods."
        titles = (f"{title} (synthetic)" if name in synthetic else title for name, title in self._datasets.items())
        return Table(f"table{number}-{comparison.name}", number, caption, tuple(titles), tuple(sections), self._notes())

    def _figure(self, key: RowKey, dataset: str, metric: str) -> Figure | None:
        if (cell := self._cell_at.get((key, dataset))) is None:
            return None
        mean, deviation = cell.summary(metric, self._rule)
        return Figure(100 * mean, None if deviation is None else 100 * deviation, len(cell.runs))

    def _notes(self) -> tuple[str, ...]:
        chosen_on = {"paper": "the reported images, which flatters every method"}.get(
            self._comparison.protocol, "held-out images"
        )
        where = "" if self._rule is Rule.LAST else f", chosen on {chosen_on}"
        notes = [
            "Percent, mean ± standard deviation over seeds. Bold: the best mean for a backbone. A dash: not run.",
            f"Each run gives {DESCRIPTIONS[self._rule]}{where}.",
        ]
        if any(len(cell.runs) < FULL_SEEDS for cell in self.cells):
            notes.append("n marks a cell with fewer than three seeds, and gives their number.")
        notes += [
            f"All runs on {self.backbones[name]} have {describe(shared)}."
            for name, shared in self._shared.items()
            if shared
        ]
        for name, title in self._datasets.items():
            if len({cell.spec.data_digest for cell in self.cells if cell.spec.dataset == name}) > 1:
                notes.append(f"The rows were trained on different versions of {title}, and cannot be compared.")
        if older := [cell for cell in self._comparison.superseded if (cell.row, cell.spec.dataset) in self._cell_at]:
            listed = sorted({f"{cell.spec.method} on {cell.spec.description.dataset_title}" for cell in older})
            notes.append(f"Runs from before a change of code, weights or data are left out for {', '.join(listed)}.")
        return tuple(notes)


def _shared_overrides(cells: Sequence[Cell]) -> dict[str, Value]:
    return dict(set.intersection(*(set(cell.row.overrides) for cell in cells)))
