"""`bench data`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drbench.cli import output
from drbench.cli.options import Data, Json, option, path_option, switch
from drbench.core.system import DATA, cache_folder, expand_home
from drbench.core.wording import count
from drbench.errors import InputError, unknown
from drbench_datasets.cards import CARDS, PAPER_DATASETS, Card
from drbench_datasets.files import fold
from drbench_datasets.root import Root

if TYPE_CHECKING:
    from drbench_datasets.prepare import Prepared

app = typer.Typer(help="Get, add and check datasets.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A dataset from `bench list`.")]
NoCrop = Annotated[bool, switch("--no-crop", "Copy the images as they are.")]
Column = Annotated[str | None, option("NAME", "A header or a number. Detected by default.")]
EyeColumns = Annotated[str | None, option("NAME", "A header or a number; A,B for the two eyes.")]
GradeColumn = Annotated[str | None, option("NAME", "As --image-column; or a level of folders.")]
Keep = Annotated[str, option("LIST", "Columns of --labels to keep for `bench report --by`.")]
Labels = Annotated[list[Path] | None, option("FILE", "A table that has the columns to keep.")]
Encoding = Annotated[str | None, option("NAME", "The table's, if it is not Unicode.")]
Pattern = Annotated[str | None, option("REGEX", "Captures the patient in a file's name; or none.")]
Share = Annotated[float, option("SHARE", "Held out if labels name no splits.", min=0.01, max=0.9)]
Replace = Annotated[bool, switch("--replace", "Replace a dataset that was added under this name.")]
Sheet = Annotated[str | None, option("NAME", "The sheet to read in an Excel file.")]

_LABELS_HELP = "A CSV, TSV or Excel table, or one per split. Without it, folder names give the grades."
_SPLIT_WORDS = {"train": "training", "crossval": "validation", "test": "test"}
_SHOWN = 10


@app.command()
def card(name: Name) -> None:
    """Show a public dataset's source, licence, citation and official counts."""
    facts = _public(name)
    output.say(facts.title, "bold")
    for heading in ("source", "licence", "citation", "obtain"):
        output.say(f"{heading.capitalize()}: {getattr(facts, heading)}")
    output.say(f"Then run: {facts.prepare_command}")
    headings = ["split", *(f"grade {grade}" for grade in range(facts.num_grades)), "all"]
    output.print_grid(headings, ([split, *counts, sum(counts)] for split, counts in facts.counts.items()))


@app.command()
def prepare(
    name: Name,
    source: Annotated[Path | None, path_option("--from", "The publisher's files, or GDRBench's bundle.")] = None,
    splits: Annotated[Path | None, path_option("--splits", "GDRBench's split lists. Downloaded by default.")] = None,
    no_crop: NoCrop = False,
    labels: Labels = None,
    keep_columns: Keep = "",
    image_column: EyeColumns = None,
    data: Data = DATA,
) -> None:
    """Crop a public dataset into the data root, with its official splits. It resumes if interrupted."""
    from drbench_datasets.prepare import prepare_public

    facts, root = _public(name), Root(data)
    with output.progress_bars() as progress:
        prepared = prepare_public(facts, source, splits, root, cache_folder(), crop=not no_crop, progress=progress)
    _show_prepared(facts.title, facts.num_grades, prepared, data)
    if labels or keep_columns:
        columns(name, labels, keep_columns, image_column, data=data)


@app.command()
def add(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that --datasets will take.")],
    images: Annotated[Path, path_option("--images", "The images, at any depth.")],
    labels: Annotated[list[Path] | None, option("FILE", _LABELS_HELP)] = None,
    image_column: EyeColumns = None,
    grade_column: GradeColumn = None,
    split_column: Column = None,
    patient_column: Column = None,
    gradable_column: Column = None,
    patient_pattern: Pattern = None,
    keep_columns: Keep = "",
    encoding: Encoding = None,
    sheet: Sheet = None,
    grades: Annotated[str, option("LIST", "The scale in order, such as none,mild,severe.")] = "",
    ungradable: Annotated[str, option("LIST", "Grades that mean ungradable, such as 5.")] = "",
    validation_share: Share = 0.2,
    seed: Annotated[int, option("N", "The seed of that split.")] = 0,
    no_crop: NoCrop = False,
    fundus: Annotated[
        bool | None, switch("--fundus/--no-fundus", "Whether they are fundus photographs. Detected by default.")
    ] = None,
    replace: Replace = False,
    data: Data = DATA,
) -> None:
    """Add your own images and grades to the data root."""
    from drbench_datasets.adding.add import AddOptions, add_dataset
    from drbench_datasets.adding.labels import TableOptions, read_list
    from drbench_datasets.adding.tables import read_labels

    named = {"image": image_column, "grade": grade_column, "split": split_column, "patient": patient_column}
    named["gradable"] = gradable_column
    columns = {role: column for role, column in named.items() if column is not None}
    if fold(patient_pattern or "none") != "none" and fold(columns.setdefault("patient", "none")) != "none":
        raise InputError("--patient-pattern and --patient-column both name the patients. Give one of them.")
    reading = TableOptions(columns, sheet, read_list(grades), read_list(ungradable), encoding, keep_columns)
    table = read_labels([*map(expand_home, labels or [])], images, reading, skip=data)
    options = AddOptions(not no_crop, validation_share, seed, replace, patient_pattern, fundus)
    with output.progress_bars() as progress:
        prepared = add_dataset(name, table, images, Root(data), options, progress)
    _show_prepared(name, table.num_grades, prepared, data)


@app.command()
def columns(
    name: Name,
    labels: Labels = None,
    keep_columns: Keep = "",
    image_column: EyeColumns = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    data: Data = DATA,
) -> None:
    """Keep columns of a label table, such as the camera, for a dataset that is already there. No run id changes."""
    from drbench_datasets.adding.kept import add_columns
    from drbench_datasets.adding.labels import TableOptions

    if not (labels and keep_columns):
        raise InputError("To keep columns, give the table with --labels, and name them with --keep-columns.")
    if not (root := Root(data)).has(fold(name)):
        raise unknown(f"dataset in {data}", name, root.names(), listed=bool(root.names()))
    options = TableOptions({"image": image_column} if image_column else {}, sheet, encoding=encoding, keep=keep_columns)
    for note in add_columns(root, fold(name), [*map(expand_home, labels)], options):
        output.say(note)


@app.command()
def audit(name: Name, data: Data = DATA, json: Json = False) -> None:
    """Look for missing, damaged, blank and copied images, leaks and rare grades. Changes nothing."""
    from drbench_datasets.dataset import RARE_BELOW, audit, scan_dataset

    root = Root(data)
    if fold(name) not in (known := dict.fromkeys([*CARDS, *root.names()])):
        raise unknown("dataset", name, known)
    with output.progress_bars() as progress:
        scan = scan_dataset(root, fold(name), cache_folder(), progress)
    found = audit(scan)
    if json:
        output.print_json(found)
        return
    facts = {entry.name: f"{entry.name} ({entry.split}, grade {entry.grade})" for entry in scan.entries}

    def groups(names: list[list[str]]) -> list[str]:
        return [" = ".join(facts[name] for name in group[:4]) + (" …" if len(group) > 4 else "") for group in names]

    rare = map("grade {grade} in {split}: {images}".format_map, found["rare_grades"])
    findings = {
        "Faulty lines in the lists": found["faulty_lines"],
        "Missing images": found["missing"],
        "Unreadable images": found["unreadable"],
        "Blank images": found["blank"],
        "Groups of copies": groups(found["duplicate_groups"]),
        "Of those, with different grades": groups(found["conflicting_groups"]),
        "Of those, on both sides of the split": groups(found["cross_split_groups"]),
        "Validation images whose patient is also in training": found["cross_split_patients"],
        f"Grades with under {RARE_BELOW} images in a split": list(rare),
        "Differences from the official counts": found["count_differences"],
    }
    output.say(f"{scan.dataset.card.title}: {count(len(scan.entries), 'listed image')}", "bold")
    for heading, items in findings.items():
        output.say(f"{heading}: {len(items):,}", "yellow" if items else "")
        for item in items[:_SHOWN]:
            output.say(f"  {item}", "dim")
        if len(items) > _SHOWN:
            output.say("  … --json lists them all", "dim")
    if not any(entry.patient for entry in scan.entries):
        output.say("This dataset names no patients, so a leak between one patient's images cannot be seen.")


@app.command()
def generate(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME...]", help="The default is the D-ODR paper's four.")
    ] = None,
    data: Data = DATA,
) -> None:
    """Write synthetic stand-ins for datasets, to try a grid before the real images arrive."""
    from drbench_datasets.prepare import generate

    for facts in [_public(name) for name in names or PAPER_DATASETS]:
        generate(Root(data), facts.name)
        output.say(f"A synthetic {facts.name} is in {data}.")


def _public(name: str) -> Card:
    if fold(name) not in CARDS:
        raise unknown("public dataset", name, CARDS)
    return CARDS[fold(name)]


def _show_prepared(title: str, num_grades: int, prepared: "Prepared", data: Path) -> None:
    for note in prepared.notes:
        output.say(note.encode(errors="replace").decode())  # a header or a folder's name need not be UTF-8
    for warning in prepared.warnings:
        output.warn(warning)
    counts = Counter(entry.split for entry in prepared.entries)
    *first, last = (f"{counts[split]:,} {word}" for split, word in _SPLIT_WORDS.items() if counts[split])
    output.say(f"{title} is ready in {data}: {', '.join(first)} and {last} images, with {num_grades} grades.")
