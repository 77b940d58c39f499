"""What a comparison shows, in sentences: which method is best, which differences are real, and what causes them."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from drbench.core.wording import in_words, over_datasets
from drbench.report import differences
from drbench.report.cells import METRICS, SHARED, RowKey
from drbench.report.differences import verdict_entry, with_interval
from drbench.report.effects import Effect
from drbench.report.grid import Comparison
from drbench.report.means import SPREAD_NOTE, a_few, caveats, listing
from drbench.report.statistics import UNSURE
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, few_seeds, in_points, number, over_seeds
from drbench.report.verdicts import Verdicts
from drbench.results.resampling import HALVINGS

_MIXED_PATIENTS = (
    "The runs on {} disagree on which images belong to one patient, so their intervals are unreliable. `bench run` on "
    "the data corrects those whose folders are here."
)


def answer(verdicts: Verdicts) -> list[str]:
    """For each metric, one sentence on the row that leads and its verdict; and any rows that are not ranked."""
    comparison, (rows, datasets) = verdicts.comparison, verdicts.grid
    if not datasets:
        return ["No two methods were run on the same dataset, so there is nothing to compare."]
    if not means_of(verdicts, rows, datasets):
        return ["One seed cannot show which method leads: run at least two on each dataset, and better five."]
    where, others = in_words([comparison.datasets[n] for n in datasets]), [r for r in comparison.rows if r not in rows]
    scope = f"This ranks only what was run on {where}, and so leaves out {a_few([*map(comparison.label, others)])}."
    return [*(_best(verdicts, metric) for metric in METRICS), *([scope] if others else [])]


def means_of(verdicts: Verdicts, rows: Iterable[RowKey], on: Sequence[str], key: str = "qwk") -> dict[RowKey, float]:
    """The rows' means on these datasets, as shown, the highest first. A row with one seed on any cannot lead."""
    means = {}
    for row in rows:
        cells = [verdicts.comparison.cells[row, name] for name in on]
        values = [c.values(key) if key in METRICS else [own[0] for own in c.estimates[key].values()] for c in cells]
        if min(map(len, values)) > 1:
            means[row] = round(100 * statistics.fmean(map(statistics.fmean, values)), 1)
    return dict(sorted(means.items(), key=lambda pair: -pair[1]))


def leaders(verdicts: Verdicts) -> Table:
    """Overall and on each dataset: who leads in QWK, who cannot be told from it, and how much is the decoder."""
    comparison, (ranked, datasets), name = verdicts.comparison, verdicts.grid, differences.baseline_title(verdicts)
    lines = [_leader(verdicts, ranked, None)] if len(datasets) > 1 else []
    for dataset in comparison.datasets:
        rows = [cell.row for cell in comparison.cells_on(dataset)]
        lines.append(_leader(verdicts, [r for r in rows if any(r.backbone == o.backbone for o in ranked)], dataset))
    names = "Highest QWK", "Cannot be told from it", f"Its lead over {name}", "With the same decoder"
    caption = "Leads are in points, with 95% intervals. What a lead loses with the same decoder came from the decoder."
    notes = ["A row with one seed never leads, and a dash marks a test that the runs do not allow."]
    sections = [Section("", [row for row in lines if not row.is_empty])]
    table = Table.of(comparison, "leaders", "Who leads?", caption, Column.grid([""], names), sections, notes)
    return replace(table.with_columns(range(3 + differences.shows_shared(comparison))), corner="Dataset")


def largest_effects(comparison: Comparison, effects: Sequence[Effect]) -> list[str]:
    """One sentence on the four largest. It names each one's datasets, unless they are the same for all."""
    places = [over_datasets([*comparison.datasets_of(each.cells).values()]) for each in effects[:4]]
    is_shared, cases = len(set(places)) == 1, []
    for each, place in zip(effects, places, strict=False):
        test = each.judgements["qwk"]
        size = in_points(test.difference).remarked("" if is_shared else place, test.verdict)
        cases.append(f"{each.label}, {size.plain}")
    return [f"What changes QWK most{f', {places[0]}' if is_shared else ''}? {'; '.join(cases)}."] if cases else []


def findings(verdicts: Verdicts) -> list[str]:
    """Say what was not tested, and give the size of any selection bias."""
    comparison, contrasts, name = verdicts.comparison, verdicts.contrasts, differences.baseline_title(verdicts)
    compared = {*verdicts.baseline_rows, *(contrast.row for contrast in contrasts)}
    others = (comparison.label(row) for row in comparison.rows if row not in compared)
    opening = f"Not compared, since {name} was not run on the same backbone, data and seeds: "
    sentences = [opening + each for each in listing("{}.", others)] + differences.left_out_notes(comparison, contrasts)
    gains = [each.optimism for cell in comparison.cells.values() for each in cell.evidence if each.optimism]
    if gains and comparison.has_selection_bias:
        kappa, f1 = (number(100 * statistics.fmean(gain[n] for gain in gains)) for n in (0, 1))
        sentences.append(
            f"Choosing the epoch on the test images biases the means upwards: by {kappa} points of QWK and {f1} of "
            "F1 on average, in a test on halves of the images that tends to overstate it. A report without "
            "--as-published avoids this."
        )
    if contrasts and comparison.has_selection_bias:
        sentences.append(differences.CROSS_FITTING_NOTE)
    return sentences


def warnings_of(verdicts: Verdicts) -> list[str]:
    """What makes a comparison less reliable than it looks. The command and the Python API both say it."""
    comparison, groupings = verdicts.comparison, defaultdict(set)
    diverged = [
        f"{cell.diverged_fits:,} of {comparison.label(cell.row)} on {comparison.datasets[cell.spec.dataset]}"
        for cell in comparison.cells_of(comparison.all_rows)
        if cell.diverged_fits
    ]
    for run in (run for run in comparison.runs if run.evidence):
        groupings[run.spec.dataset].add(run.clusters)
    mixed = [title for name, title in comparison.datasets.items() if len(groupings[name]) > 1]
    return [
        *listing("Some fits diverged, and their trials were not chosen: {}.", diverged, "; "),
        *listing("The study lacks runs of {}.", comparison.missing),
        *listing(_MIXED_PATIENTS, mixed),
        *caveats(comparison),
        *differences.reservations(comparison, verdicts.contrasts),
    ]


def optimism(comparison: Comparison) -> Table:
    """How much the choice of the epoch on the test images raises each mean."""

    def entries(key: RowKey) -> Iterator[Entry]:
        for name in comparison.datasets:
            cell = comparison.cells.get((key, name))
            gains = [run.optimism for run in cell.evidence if run.optimism is not None] if cell else []
            yield from (over_seeds([gain[n] for gain in gains], signed=True) for n in (0, 1))

    caption = (
        "The epoch is chosen on half of the test images. This is how many points better it looks there than on "
        f"the other half, averaged over {HALVINGS} random halvings in both directions."
    )
    columns = Column.grid(comparison.datasets.values(), METRICS.values())
    sections = [Section("", [Row(comparison.label(key), list(entries(key))) for key in comparison.rows])]
    note = "Half the images are noisier than all of them, so this tends to overstate the effect on the means."
    return Table.of(comparison, "optimism", "Selection bias", caption, columns, sections, [SPREAD_NOTE, note])


def _best(verdicts: Verdicts, metric: str) -> str:
    comparison, (rows, datasets) = verdicts.comparison, verdicts.grid
    means = means_of(verdicts, rows, datasets, metric)
    best = [row for row in means if means[row] == max(means.values())]
    seeds = few_seeds(min(len(comparison.cells[row, name].runs) for row in best for name in datasets))
    text = (
        f"{a_few([comparison.label(row, among=rows) for row in best])} {'has' if len(best) == 1 else 'share'} the "
        f"highest {METRICS[metric]} {over_datasets([comparison.datasets[name] for name in datasets])}"
        f"{'' if len(means) == len(rows) else ' among the rows with several seeds'}: "
        f"{Entry.of(means[best[0]]).remarked(seeds).plain}"
    )
    row = next((row for row in best if row in verdicts.baseline_rows), best[0])
    subject = "it" if len(best) == 1 else comparison.label(row, among=rows)
    if not (contrast := next((each for each in verdicts.contrasts if each.row == row), None)):
        if row in verdicts.baseline_rows:
            peers = _peers(verdicts, row, rows, None, metric)
            return f"{text}; {subject} is the baseline{f', and we cannot tell {peers} from it' if peers else ''}."
        return f"{text}; {subject} has no baseline to be tested against."
    baseline, judgement = comparison.label(contrast.baseline, among=rows), contrast.judgements[None, metric]
    verdict = {
        UNSURE: f"we cannot tell {subject} from {baseline}",
        "equivalent": f"{subject} is equivalent to {baseline}, within {differences.margin_in_words(comparison)}",
    }.get(judgement.verdict, f"{subject} is {judgement.verdict} than {baseline}")
    if contrast.averaged != datasets:
        verdict += f" {over_datasets([comparison.datasets[name] for name in contrast.averaged])}"
    size = with_interval(contrast, None, judgement).remarked(verdict_entry(contrast, None, judgement).aside)
    return f"{text}, and {verdict}{' at cross-fitted epochs' if comparison.has_selection_bias else ''}: {size.plain}."


def _leader(verdicts: Verdicts, rows: Sequence[RowKey], dataset: str | None) -> Row:
    comparison, datasets = verdicts.comparison, [dataset] if dataset else verdicts.grid[1]
    means, shared = (means_of(verdicts, rows, datasets, key) for key in ("qwk", SHARED + "qwk"))
    if len(rows) < 2 or not means:
        return Row("", [])
    best = next(iter(means))
    own = next((each for each in verdicts.contrasts if each.row == best), None)
    tests = [Entry("it is the baseline") if best in verdicts.baseline_rows else DASH, DASH]
    for index, key in enumerate(("qwk", SHARED + "qwk")):
        if own and (dataset or own.averaged == datasets) and (judgement := own.judgements.get((dataset, key))):
            size, verdict = (each(own, dataset, judgement) for each in (with_interval, verdict_entry))
            tests[index] = size.remarked(verdict.text, verdict.aside)
            own = replace(own, handicaps=[], inequality="")  # once in a row is enough
    if best in shared and shared[best] < shared[first := next(iter(shared))]:
        tests[1] = tests[1].remarked(f"{comparison.label(first, among=rows)} then leads")
    leader = Entry(f"{comparison.label(best, among=rows)}, {number(means[best])}")
    peers = Entry(_peers(verdicts, best, rows, dataset, "qwk") or "none")
    return Row(comparison.datasets[dataset] if dataset else "Overall", [leader, peers, *tests])


def _peers(verdicts: Verdicts, best: RowKey, rows: Sequence[RowKey], dataset: str | None, metric: str) -> str:
    """Name the rows that no test tells from the best, the closest first."""
    tests = (each for each in (verdicts.pairs if dataset else verdicts.grid_pairs) if best in (each.row, each.baseline))
    real = (each for each in tests if (found := each.judgements.get((dataset, metric))) and found.is_real)
    apart = {best, *(row for each in real for row in (each.row, each.baseline))}
    closest = dict.fromkeys([*means_of(verdicts, rows, [dataset] if dataset else verdicts.grid[1], metric), *rows])
    return a_few([verdicts.comparison.label(row, among=rows) for row in closest if row not in apart], 3)
