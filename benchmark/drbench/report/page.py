"""The whole report as one page that needs no other file."""

import base64
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from drbench.core.catalogue import METHODS
from drbench.core.spec import WEIGHTS, RunSpec
from drbench.core.wording import count, in_words
from drbench.report.chapter import Chapter
from drbench.report.domains import transfer_scores
from drbench.report.formats import table_files
from drbench.report.grid import Comparison
from drbench.report.redo import redo
from drbench.report.table import Entry, Table, number
from drbench.results.folder import RunFolder
from drbench_datasets.files import digest_of

_MEDIA_TYPES = {".csv": "text/csv", ".pdf": "application/pdf", ".png": "image/png"}

# Widths are in digits of DejaVu Sans, the widest of the usual system fonts.
PHONE = 45
PAPER = 95
_PADDING = 1.2
_NARROW = " .,[]()"
_LABELS = 12, 22
"""A row name is wrapped at the first, or at up to the second where that spares breaking a word."""

_GENERAL = {
    "QWK": "Quadratic weighted kappa: how well the predicted grades agree with the true ones. An error counts by the "
    "square of its size. 100 is perfect, and 0 is chance.",
    "F1": "Macro F1: for each grade the harmonic mean of precision and recall, averaged over the grades. A rare grade "
    "counts as much as a common one. 100 is perfect.",
    "AUC": "The area under the ROC curve: how often a sicker case gets a higher score than a healthier one. 100 is "
    "perfect, and 50 is chance.",
    "Points": "Measures are in percent, and their differences in percentage points. Brackets hold a 95% interval.",
    "Run, seed": "A run trains one method on one dataset. Its seed sets the random choices, so runs that differ in "
    "seed alone show how much is luck. ± is their standard deviation.",
    "Backbone": "The pretrained network that turns an image into features. A method adds a head and a loss, and turns "
    "the head's output into a grade and a continuous score.",
    "Baseline, verdict": "Each method is tested against the baseline on the same backbone, images and seeds. It is "
    "better or worse if the difference is unlikely to be noise, and equivalent if it surely lies within the margin. "
    "Otherwise we cannot tell.",
    "Family, correction": "A family is the tests that are read together. Westfall and Young's correction makes each "
    "stricter, so that none of them wins by chance. A pair's p-value therefore depends on its family.",
    "Decoder": "The rule that turns a network's output into a grade. With the same decoder, both methods' scores are "
    "shifted and scaled to the grades' mean and spread, and rounded. What is left of a difference then is not the "
    "decoder's doing.",
    "Validation, test": "The validation images choose the epoch at which training is stopped. The test images "
    "give the numbers.",
}
_CROSS_FITTING = (
    "Each fifth of the patients is scored at the epoch that the other four fifths choose, so that no image chooses its "
    "own."
)
_DOMAINS = (
    "Datasets, or domains, from different hospitals. A model learns from its sources, and sees no image of a target "
    "before it is tested. The two protocols that do this, dg and esdg, are those of the benchmark GDRBench."
)


def render_page(
    chapters: Sequence[Chapter],
    files: Mapping[str, bytes],
    unfinished: Sequence[RunFolder],
    warnings: Sequence[str] = (),
) -> str:
    """The page as HTML. `files` are the report's other files, which it offers for download."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": _data_url, "percent": lambda value: number(100 * value), "counted": count}
    functions = pieces, label_width, split_to_fit, anchor, setting, transfer_scores
    environment.globals |= {"PHONE": PHONE, "PAPER": PAPER, **{each.__name__: each for each in functions}}
    studies, commands = redo([chapter.verdicts for chapter in chapters])
    downloads = {**files, **{name: text.encode() for name, text in studies.items()}}
    for table in (table for chapter in chapters for table in chapter.tables if table.has_placeholders):
        downloads |= table_files(table.without_placeholders())
    comparisons = [chapter.comparison for chapter in chapters]
    return environment.get_template("page.html").render(
        chapters=chapters,
        unfinished=unfinished,
        warnings=warnings,
        downloads=downloads,
        terms=terms(comparisons),
        studies=studies,
        commands=commands,
        is_retinopathy=all(each.retinopathy_datasets == each.datasets for each in comparisons),
        **_provenance(chapters),
    )


def anchor(cell_id: str, tested_on: str = "") -> str:
    return f"cell-{cell_id}-on-{digest_of(tested_on)[:8]}" if tested_on else f"cell-{cell_id}"


def pieces(entry: Entry) -> list[str]:
    """Split an entry where a line may break: before a deviation or an interval, or between words."""
    found = re.split(r" (?=[±\[])", entry.text) if entry.numbers else entry.text.split()
    return [*found, *f"({entry.aside})".split()] if entry.aside else found


def label_width(table: Table) -> int:
    labels = ["Model", *(row.label for row in table.rows)]
    longest_word = max(len(word) for label in labels for word in label.split())
    return min(max(map(len, labels)), max(_LABELS[0], longest_word), _LABELS[1])


def split_to_fit(table: Table, width: int) -> list[Table]:
    """Split a table into parts that fit the width. A group of columns stays together unless it is too wide alone."""
    room = width - label_width(table) - _PADDING
    needs = [
        _PADDING + max(map(_width, [*column.name.split(), *(p for row in table.rows for p in pieces(row.entries[n]))]))
        for n, column in enumerate(table.columns)
    ]
    parts: list[list[int]] = [[]]
    for _, span in table.groups():
        for index in span:
            coming = span if index == span.start else [index]
            if parts[-1] and sum(needs[n] for n in (*parts[-1], *coming)) > room:
                parts.append([])
            parts[-1].append(index)
    return [table.with_columns(part) for part in parts]


def terms(comparisons: Sequence[Comparison]) -> dict[str, str]:
    """The glossary: the general terms, and those of the profiles, protocols and methods that occur."""
    found = dict(_GENERAL)
    for comparison in comparisons:
        if comparison.is_cross_fitted:
            found["Cross-fitted"] = _CROSS_FITTING
        if comparison.domains:
            found["Source, target"] = _DOMAINS
        if comparison.tune:
            found["Trial"] = "One draw of a method's settings. The validation images choose among the trials."
        for name in (name for name in comparison.backbones if name in comparison.marks):
            found[comparison.marks[name]] = f"On the backbone {comparison.backbones[name]}."
    for profile in dict.fromkeys(each.profile for each in comparisons):
        found[f"Profile {profile}"] = _training([each for each in comparisons if each.profile == profile])
    protocols = (each.protocol for each in comparisons)
    found |= {f"Protocol {each.name}": each.explanation for each in protocols if each.explanation}
    for comparison in comparisons:
        specs = (cell.spec for cell in comparison.cells_of(comparison.rows))
        cards = (METHODS[spec.method] for spec in specs if spec.method in METHODS and not spec.is_plugin)
        found |= {comparison.method_titles[card.name]: card.explanation for card in cards if card.explanation}
    return found


def setting(comparison: Comparison) -> str:
    """Say what the profile and the protocol mean for these runs."""
    return " ".join(filter(None, [_training([comparison]), comparison.protocol.explanation]))


def _data_url(content: bytes, name: str) -> str:
    kind = _MEDIA_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _data_title(spec: RunSpec) -> str:
    about = spec.description
    return f"{about.dataset_title} with {in_words(about.other_titles)}" if spec.others else about.dataset_title


def _provenance(chapters: Sequence[Chapter]) -> dict[str, Any]:
    runs = [run for chapter in chapters for run in chapter.comparison.runs]
    versions: dict[str, set[str]] = {}
    for run in runs:
        for key, value in run.environment.items():
            name = key.removeprefix("earlier.").removeprefix("version.").replace("_", " ")
            versions.setdefault(name, set()).add(value)
    descriptions = [run.spec.description for run in runs]
    notes = {note for each in descriptions for note in (*each.data_warnings, *each.data_departures)}
    return {
        "run_count": len(runs),
        "data_warnings": sorted(notes),
        "versions": {key: sorted(values) for key, values in sorted(versions.items())},
        "digests": sorted({(_data_title(run.spec), run.spec.data_digest) for run in runs}),
        "weights": sorted(
            {(run.spec.backbone, run.spec.weights[WEIGHTS]) for run in runs if WEIGHTS in run.spec.weights}
        ),
    }


def _width(text: str) -> float:
    return len(text) - sum(character in _NARROW for character in text) / 2


def _training(comparisons: Sequence[Comparison]) -> str:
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
    name = comparisons[0].profile
    remark = (
        "Its defaults are the D-ODR paper's." if name == "paper" else "It is lighter than the D-ODR paper's recipe."
    )
    if comparisons[0].has_stand_ins:
        remark = "Tiny random networks stand in for the pretrained ones, so it measures nothing."
    return f"The profile {name} trains {in_words(parts)}. {remark}"
