"""`bench import`."""

from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from drbench.cli import output
from drbench.cli.data import Column
from drbench.cli.options import Data, Results
from drbench.core.catalogue import PROFILES
from drbench.core.spec import UNKNOWN_BACKBONE
from drbench.core.system import DATA, RESULTS, cache_folder, expand_home
from drbench.errors import Problems, unknown
from drbench.plan.study import Study
from drbench.results.folder import Job
from drbench.results.store import Store
from drbench_datasets.files import fold
from drbench_datasets.root import Root


def import_predictions(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="CSV, TSV or Excel tables, one a seed.")],
    name: Annotated[str, typer.Option("--as", metavar="NAME", help="The row's name.")],
    dataset: Annotated[str, typer.Option(metavar="NAME", help="The dataset that the files grade.")],
    protocol: Annotated[str, typer.Option(metavar="NAME", help="They must cover its test images.")] = Study.protocol,
    backbone: Annotated[str, typer.Option(metavar="LABEL", help="The backbone, as tables name it.")] = UNKNOWN_BACKBONE,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="Join only this profile's tables.")] = None,
    image_column: Column = None,
    grade_column: Column = None,
    score_column: Column = None,
    probability_column: Annotated[str | None, typer.Option(metavar="LIST", help="One a grade, in order.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet to read in an Excel file.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="The tables', if it is not Unicode.")] = None,
    data: Data = DATA,
    results: Results = RESULTS,
) -> None:
    """Put predictions that were made elsewhere in the tables, beside your runs on the same images."""
    from drbench.results.importing import Import, store_runs
    from drbench.results.prediction_files import read_predictions
    from drbench.tracking.tracker import Mirror
    from drbench_datasets.adding.labels import TableOptions
    from drbench_datasets.cards import CARDS
    from drbench_datasets.dataset import load_dataset
    from drbench_datasets.protocols import PROTOCOLS

    row = Import(name.strip(), backbone.strip(), fold(dataset), fold(protocol), profile and fold(profile))
    root, store, problems, files = Root(data), Store(results), Problems(), []
    for kind, known in {"dataset": {*CARDS, *root.names()}, "protocol": {*PROTOCOLS}, "profile": {*PROFILES}}.items():
        if getattr(row, kind) not in (None, *known):
            raise unknown(kind, getattr(row, kind), sorted(known))
    named = {"image": image_column, "grade": grade_column, "score": score_column, "probability": probability_column}
    options = TableOptions({role: column for role, column in named.items() if column}, sheet, encoding=encoding)
    for path in paths:
        with problems.collect():
            files.append(read_predictions(expand_home(path), options, root.card(row.dataset).num_grades))
    problems.raise_any()
    warnings = [warning for file in files for warning in file.warnings]
    with output.progress_bars() as progress:
        runs = row.runs(
            files, store, cache(lambda each: load_dataset(root, each, cache_folder(), progress)), warnings.append
        )
    folders = store_runs(runs, store, Job(str(data.absolute()), str(cache_folder()), {}, keep_weights=False))
    for columns in dict.fromkeys(file.columns for file in files):
        output.note(f"Columns: {columns}.")
    for warning in dict.fromkeys(warnings):
        output.warn(warning)
    for folder in folders:
        output.say(f"Imported {folder.run_id}: {folder.spec.label}, in the table of the profile {folder.spec.profile}.")
    Mirror(store, output.warn).sync(folders, asked={folder.run_id for folder in folders})
