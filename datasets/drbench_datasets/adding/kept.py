"""Keeps further columns of a label table, such as the camera, on a dataset's card. They enter no digest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from drbench_datasets.adding.columns import Layout
from drbench_datasets.adding.labels import TableOptions, split_named_in
from drbench_datasets.adding.sheets import find_header
from drbench_datasets.cards import Entry
from drbench_datasets.errors import DataError, Faults
from drbench_datasets.files import fold
from drbench_datasets.images import name_key
from drbench_datasets.root import Columns, Root


def add_columns(root: Root, name: str, tables: Sequence[Path], options: TableOptions) -> list[str]:
    """Adds the columns `options.keep` to a dataset that is in the root, and returns notes on them."""
    entries, namesakes = root.entries(name)[0], defaultdict(list)
    for entry in entries:  # GDRBench adds `_train` where two of IDRiD's names would collide
        namesakes[name_key(entry.name).removesuffix("_train" if name == "idrid" else "")].append(entry)
    for listed, alias in root.card(name).aliases.items():
        namesakes.setdefault(alias, namesakes[listed])
    cells, problems = dict[str, dict[str, str]](), Faults()
    for table in tables:
        for origin, image, kept in _rows(table, options):
            found = _narrowed(namesakes[name_key(image)], image, split_named_in(table.stem))
            if len(found) > 1:
                problems.append(
                    f"{origin}: {image} could mean {found[0].name} or {found[1].name}. Write its folder too, or give "
                    "one table for each split, with train, val or test in its name."
                )
            elif found and cells.setdefault(found[0].name, kept) != kept:
                problems.append(f"{origin}: an earlier row gives {found[0].name} other values. Keep the right one.")
    problems.raise_any("faulty rows")
    if not cells:
        raise DataError(f"No row names an image of {name}. See --image-column.")
    root.add_columns(name, columns := by_column(cells))
    return describe_columns(columns, len(entries))


def by_column(cells: Mapping[str, Mapping[str, str]]) -> Columns:
    """Rearranges each image's cells by their header, and drops the empty ones."""
    headers = dict.fromkeys(header for kept in cells.values() for header in kept)
    return {header: {image: kept[header] for image, kept in cells.items() if kept.get(header)} for header in headers}


def describe_columns(columns: Columns, images: int) -> list[str]:
    return [
        f"The column '{header}' is kept for {len(values):,} of {images:,} images. "
        f"Distinct values: {len(set(values.values())):,}."
        for header, values in columns.items()
    ]


def _rows(table: Path, options: TableOptions) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yields the place, the name and the kept cells of each image in a table, which needs no grades."""
    named = {**dict.fromkeys(("split", "patient", "gradable"), "none"), **options.columns}
    header = find_header(table, replace(options, columns={**options.columns, "grade": options.keep}))
    layout = Layout(table, header, named, options.scale, options.keep, graded=False)
    for line, cells in header.rows():
        if any(cells[len(header.cells) :]):
            raise DataError(f"{table}, line {line}: the row has more cells than the header. Quote any separator.")
        if errors := layout.errors(line, cells):
            raise DataError(*errors)
        yield from ((f"{table}, line {line}", cells[index], layout.kept(cells)) for index in layout.indices["image"])


def _narrowed(found: list[Entry], image: str, split: str | None) -> list[Entry]:
    """Tells images of one name apart by their folders, and then by the split that their table is named after."""
    for folder in PureWindowsPath(fold(image)).parts[-2::-1]:
        found = [entry for entry in found if folder in fold(entry.name).split("/")] or found
    for wanted in (split, "crossval") if split == "test" else (split,):  # test images may serve for validation
        found = [entry for entry in found if entry.split == wanted] or found
    return found
