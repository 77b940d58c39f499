"""The whole report as one page that needs no other file."""

import base64
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import PurePosixPath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from drbench.core.catalogue import METHODS
from drbench.core.spec import WEIGHTS
from drbench.core.wording import count, in_words
from drbench.report.chapter import Chapter
from drbench.report.domains import transfer_scores
from drbench.report.findings import largest_effects
from drbench.report.formats import table_files
from drbench.report.grid import Comparison
from drbench.report.redo import redo
from drbench.report.table import Entry, Table, number
from drbench.results.reading import Results
from drbench.results.summary import Summary
from drbench_datasets.cards import CARDS
from drbench_datasets.files import digest_of
from drbench_datasets.protocols import protocol_of

_MEDIA_TYPES = {".csv": "text/csv", ".pdf": "application/pdf", ".png": "image/png"}

# Widths are in digits of DejaVu Sans, the widest of the usual system fonts.
PHONE = 45
PAPER = 95
_PADDING = 1.2
_LABELS = 12, 22
"""A row name is wrapped at the first, or at up to the second where that spares breaking a word."""
_TITLES = {"Table 1": "Means over seeds", "Table 1 with verdicts": "Means with verdicts", "Table 2": "Ablations"}
"""The paper's numbers would recur in every section."""


def render_page(chapters: Sequence[Chapter], files: Mapping[str, bytes], results: Results) -> str:
    """The page as HTML. `files` are the report's other files, which it offers for download."""
    options: dict[str, Any] = {"autoescape": True, "trim_blocks": True, "lstrip_blocks": True}
    environment = Environment(loader=PackageLoader(__package__, "."), undefined=StrictUndefined, **options)
    environment.filters |= {"data_url": _data_url, "percent": lambda value: number(100 * value), "counted": count}
    functions = pieces, label_width, split_to_fit, anchor, training, transfer_scores, largest_effects, in_words
    environment.globals |= {"PHONE": PHONE, "PAPER": PAPER, **{each.__name__: each for each in functions}}
    studies, commands = redo([chapter.verdicts for chapter in chapters])
    downloads = {**files, **{name: text.encode() for name, text in studies.items()}}
    shown: dict[Chapter, list[Table]] = defaultdict(list)
    for chapter in chapters:
        for table in (part for each in chapter.tables for part in each.as_shown):
            table = replace(table, title=_TITLES.get(table.title, table.title))
            shown[chapter].append(table)
            if table not in chapter.tables:
                downloads |= table_files(table)
    comparisons = [chapter.comparison for chapter in chapters]
    return environment.get_template("page.html").render(
        chapters=chapters,
        shown=shown,
        results=results,
        downloads=downloads,
        terms=terms(comparisons),
        datasets=_datasets(comparisons),
        studies=studies,
        commands=commands,
        release=metadata.version("drbench"),
        is_retinopathy=all(each.retinopathy_datasets == each.datasets for each in comparisons),
        **_provenance([run for each in comparisons for run in each.runs]),
    )


def anchor(cell_id: str, tested_on: str = "") -> str:
    return f"cell-{cell_id}-on-{digest_of(tested_on)[:8]}" if tested_on else f"cell-{cell_id}"


def pieces(entry: Entry) -> list[str]:
    """Split an entry where a line may break: before a deviation or an interval, or between words."""
    found = re.split(r" (?=[±\[])", entry.text) if entry.numbers else entry.text.split()
    return [*found, *f"({entry.aside})".split()] if entry.aside else found


def label_width(table: Table) -> int:
    labels = [table.corner, *(row.label for row in table.rows)]
    longest_word = max(len(word) for label in labels for word in label.split())
    return min(max(map(len, labels)), max(_LABELS[0], longest_word), _LABELS[1])


def split_to_fit(table: Table, width: int) -> list[Table]:
    """Split a table into parts that fit the width."""
    room = width - label_width(table) - _PADDING
    needs = [
        _PADDING + max(map(_width, [*column.name.split(), *(p for row in table.rows for p in pieces(row.entries[n]))]))
        for n, column in enumerate(table.columns)
    ]
    return table.split(lambda columns: sum(needs[n] for n in columns) <= room)


def terms(comparisons: Sequence[Comparison]) -> dict[str, str]:
    """The glossary's entries for the backbones, profiles, protocols and methods that occur."""
    marked = ((each, name) for each in comparisons for name in each.backbones if name in each.marks)
    found = {each.marks[name]: f"On the backbone {each.backbones[name]}." for each, name in marked}
    for profile in dict.fromkeys(each.profile for each in comparisons):
        found[f"Profile {profile}"] = training([each for each in comparisons if each.profile == profile])
    protocols = (each.protocol for each in comparisons)
    found |= {f"Protocol {each.name}": each.explanation for each in protocols if each.explanation}
    for comparison in comparisons:
        specs = (cell.spec for cell in comparison.cells_of(comparison.rows))
        cards = (METHODS[spec.method] for spec in specs if spec.method in METHODS and not spec.is_plugin)
        found |= {comparison.method_titles[card.name]: card.explanation for card in cards if card.explanation}
    return found


def _data_url(content: bytes, name: str) -> str:
    kind = _MEDIA_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _datasets(comparisons: Sequence[Comparison]) -> dict[str, dict[str, Any]]:
    """By name: what the cards and the runs record of each dataset. A note begins with its dataset's title."""
    found: dict[str, dict[str, Any]] = {}
    for cell in (cell for each in comparisons for cell in each.cells_of(each.all_rows)):
        spec, about, titles = cell.spec, cell.spec.description, cell.spec.dataset_titles
        for name, title in titles.items():
            facts: dict[str, Any] = {"title": title, "card": CARDS.get(name), "synthetic": False, "grades": []}
            found.setdefault(name, {**facts, "has_patients": False, "departures": {}, "warnings": {}})
        own = found[spec.dataset]
        own["synthetic"] |= about.synthetic
        if cell.evidence and not protocol_of(spec.protocol).pools_targets:
            own["grades"] = max(own["grades"], cell.evidence[0].confusion.sum(axis=1).tolist(), key=sum)
            own["has_patients"] |= cell.runs[0].knows_patients
        for kind, notes in {"departures": about.data_departures, "warnings": about.data_warnings}.items():
            for note in notes:
                named = [name for name in titles if note.startswith(titles[name])]
                found[max(named, key=lambda name: len(titles[name]), default=spec.dataset)][kind][note] = None
    return found


def _provenance(runs: Sequence[Summary]) -> dict[str, Any]:
    facts: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        spec, about = run.spec, run.spec.description
        for key, value in run.environment.items():
            facts[key.removeprefix("earlier.").removeprefix("version.").replace("_", " ")].add(value)
        facts[" with ".join([f"data: {about.dataset_title}", *about.other_titles])].add(spec.data_digest)
        if WEIGHTS in spec.weights:
            facts[f"weights: {spec.backbone}"].add(spec.weights[WEIGHTS])
    return {"run_count": len(runs), "versions": {key: sorted(facts[key]) for key in sorted(facts)}}


def _width(text: str) -> float:
    return len(text) - sum(character in " .,[]()" for character in text) / 2


def training(comparisons: Sequence[Comparison]) -> str:
    """Say what most runs on each backbone trained, since a backbone and a flag can change what a profile says."""
    specs = [cell.spec for each in comparisons for cell in each.main_cells if not cell.spec.description.imported]
    if not specs:
        return "Every row is imported, so nothing is known of how it was trained."
    parts = []
    for backbone, title in {name: title for each in comparisons for name, title in each.backbones.items()}.items():
        if not (own := [spec for spec in specs if spec.backbone == backbone]):
            continue
        own = [spec for spec in own if not spec.description.fixed_settings] or own
        recipe = statistics.mode([s.recipe for s in own if not s.description.overrides] or [s.recipe for s in own])
        blocks = recipe.trainable_blocks
        trained = {
            "all": f"all of {title}",
            "none": f"only a head on the frozen {title}",
            0: f"only the head and the final norm of {title}",
            1: f"only the last block of {title}",
        }.get(blocks, f"the last {blocks} blocks of {title}")
        if recipe.lora:
            trained += ", through low-rank updates"
        parts.append(f"{trained} ({count(recipe.epochs, 'epoch')} at {recipe.image_size} px)")
    name, remark = comparisons[0].profile, "It is lighter than the D-ODR paper's recipe."
    if name == "paper":
        remark = "Its defaults are the D-ODR paper's."
    if comparisons[0].has_stand_ins:
        remark = "Tiny random networks stand in for the pretrained ones, so it measures nothing."
    return f"The profile {name} trains {in_words(parts)}. {remark}"
