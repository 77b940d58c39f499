"""The commands on a results folder: `bench status`, `report`, `ui`, `import`, `pack`, `unpack` and `clean`."""

import os
import socket
import sys
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.data import Column
from drbench.cli.options import Data, Json, Results, StudyFile, expand_home, option, path_option, study_of, switch
from drbench.core import system
from drbench.core.catalogue import PROFILES
from drbench.core.fits import DEFAULT_READING, Rule
from drbench.core.settings import describe
from drbench.core.spec import UNKNOWN_BACKBONE
from drbench.core.system import DATA, RESULTS, cache_folder, tracking_server
from drbench.core.wording import count
from drbench.errors import InputError, Problems, unknown
from drbench.launch.slurm import in_queue, last_job
from drbench.plan.cells import Membership, missing_runs
from drbench.plan.study import DEFAULT_BASELINE, Study
from drbench.results.folder import Job, RunFolder, State
from drbench.results.store import Store
from drbench_datasets.cards import CARDS
from drbench_datasets.files import fold
from drbench_datasets.protocols import PROTOCOLS
from drbench_datasets.root import Root

if TYPE_CHECKING:
    from drbench.results.cleaning import Item
    from drbench.results.packs import Transfer
    from drbench.results.versions import Standing

_MARKS = ("unpacked", "superseded", "other_version")
REPORTS = Path("reports")


def status(context: typer.Context, results: Results = RESULTS, study: StudyFile = None, json: Json = False) -> None:
    """Show which runs are queued, running, interrupted, failed or done."""
    from drbench.results.reading import recorded_helpers

    asked = study_of(context)
    folders, problems = (store := Store(asked.results)).survey()
    members = Membership(asked, [folder.spec for folder in folders], recorded_helpers(folders))
    folders = [folder for folder in folders if members.swept(folder.spec) is not None]
    if missing := missing_runs(members.cells, (folder.spec for folder in folders)):
        problems.append(f"The study has not started runs of {', '.join(missing)}.")
    for problem in problems:
        output.warn(problem)
    records = run_records(store, folders)
    if json:
        output.print_json(records)
        return
    if not records:
        output.say(f"There are no runs in {store.path}.")
        return
    headings = ["run", "method", "version", "backbone", "dataset", "seed", "state", "epochs", "QWK"]
    output.print_grid(headings, map(_row, records))
    for record in records:
        if record["damage"]:
            output.say(f"{record['run_id']} is damaged: {record['damage']}", "red")
        if record["failure"]:
            output.say(f"{record['run_id']} failed: {record['failure']}\n  Log: {record['log']}", "red")
    output.say(_tally(Counter(record["state"] for record in records)))


def report(
    context: typer.Context,
    results: Results = RESULTS,
    out: Annotated[Path, path_option("--out", "Where the files go.")] = REPORTS,
    study: StudyFile = None,
    methods: Annotated[str | None, option("LIST", "Show only these, in this order.")] = None,
    select: Annotated[Rule, option("paper|code|last", "The rule that chooses each run's epoch.")] = Study.select,
    decode: Annotated[
        str, option("DECODER", "Read every run with native (its own), argmax, median, mean, rescaled or thresholds.")
    ] = Study.decode,
    as_published: Annotated[
        bool, switch("--as-published", "As the D-ODR paper: the test images may choose the epoch, and all count.")
    ] = False,
    by: Annotated[str | None, option("COLUMN", "Also split the results by a kept column.")] = None,
    method: Annotated[str | None, option("NAME", "Your method, for a table of it minus each rival.")] = None,
    baseline: Annotated[
        str, option("ROW", r"The others are tested against this METHOD\[@BACKBONE][,KEY=VALUE].")
    ] = DEFAULT_BASELINE,
    no_umap: Annotated[bool, switch("--no-umap", "Skip the slowest panels.")] = False,
    margin: Annotated[float, option("POINTS", "Methods that surely differ by less are equivalent.")] = Study.margin,
    specificity: Annotated[int, option("PERCENT", "Fixes the operating points.")] = Study.specificity,
    worst_cases: Annotated[bool, switch("--worst-cases", "Also draw the images most runs get most wrong.")] = False,
    data: Annotated[
        Path | None, path_option("--data", "For --by and --worst-cases, if the data has moved.", envvar="DRBENCH_DATA")
    ] = None,
) -> None:
    """Write the tables, statistics and figures of the finished runs, and one page that holds them all."""
    show_report(study_of(context), out, umap=not no_umap, worst_cases=worst_cases)
    if worst_cases:
        output.say(f"The worst cases are in {out.absolute() / 'worst-cases'}. Most datasets may not be passed on.")


def ui(
    results: Results = RESULTS, port: Annotated[int, option("N", "The port on 127.0.0.1.", min=1, max=65535)] = 5000
) -> None:
    """Browse and compare runs in MLflow."""
    from drbench.tracking.tracker import Tracker
    from drbench.tracking.ui import HOST, serve

    store = Store(results)
    if not tracking_server():
        store.require_runs()
    tracker = Tracker(store)
    tracker.sync()
    page = f"/#/experiments/{tracker.experiment}/runs?workflowType=machine_learning"
    if tracker.uri.startswith(("http://", "https://")):
        output.say(f"The runs are on the server that MLFLOW_TRACKING_URI names, at {page}")
        return
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Port {port} cannot be used ({cause}). Give another with --port.") from None
    output.note("MLflow is starting.")
    announce = partial(output.say, f"MLflow is at http://{HOST}:{port}{page} (Ctrl-C stops it)")
    raise typer.Exit(serve(tracker.uri, store.path / "artifacts", port, announce))


def import_predictions(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="CSV, TSV or Excel tables, one a seed.")],
    name: Annotated[str, option("NAME", "The row's name.", "--as")],
    dataset: Annotated[str, option("NAME", "The dataset that the files grade.")],
    protocol: Annotated[str, option("NAME", "They must cover its test images.")] = Study.protocol,
    backbone: Annotated[str, option("LABEL", "The backbone, as tables name it.")] = UNKNOWN_BACKBONE,
    profile: Annotated[str | None, option("NAME", "Join only this profile's tables.")] = None,
    image_column: Column = None,
    grade_column: Column = None,
    score_column: Column = None,
    probability_column: Annotated[str | None, option("LIST", "One a grade, in order.")] = None,
    sheet: Annotated[str | None, option("NAME", "The sheet to read in an Excel file.")] = None,
    encoding: Annotated[str | None, option("NAME", "The tables', if it is not Unicode.")] = None,
    data: Data = DATA,
    results: Results = RESULTS,
) -> None:
    """Put predictions that were made elsewhere in the tables, beside your runs on the same images."""
    from drbench.results.importing import Import, store_runs
    from drbench.results.prediction_files import read_predictions
    from drbench.tracking.tracker import Mirror
    from drbench_datasets.adding.labels import TableOptions
    from drbench_datasets.dataset import load_dataset

    row = Import(name.strip(), backbone.strip(), fold(dataset), fold(protocol), profile and fold(profile))
    root, store, problems, files = Root(data), Store(results), Problems(), []
    for kind, known in {"dataset": {*CARDS, *root.names()}, "protocol": {*PROTOCOLS}, "profile": {*PROFILES}}.items():
        if getattr(row, kind) not in (None, *known):
            raise unknown(kind, getattr(row, kind), sorted(known))
    named = {"image": image_column, "grade": grade_column, "score": score_column, "probability": probability_column}
    options = TableOptions({role: column for role, column in named.items() if column}, sheet, encoding=encoding)
    for path in paths:
        with problems.collect():
            files.append(read_predictions(system.expand_home(path), options, root.card(row.dataset).num_grades))
    problems.raise_any()
    warnings = [warning for file in files for warning in file.warnings]
    with output.progress_bars() as progress:
        load = cache(lambda each: load_dataset(root, each, cache_folder(), progress))
        runs = row.runs(files, store, load, warnings.append)
    folders = store_runs(runs, store, Job(str(data.absolute()), str(cache_folder()), {}, keep_weights=False))
    for columns in dict.fromkeys(file.columns for file in files):
        output.note(f"Columns: {columns}.")
    for warning in dict.fromkeys(warnings):
        output.warn(warning)
    for folder in folders:
        output.say(f"Imported {folder.run_id}: {folder.spec.label}, in the table of the profile {folder.spec.profile}.")
    Mirror(store, output.warn).sync(folders, asked={folder.run_id for folder in folders})


def pack(
    context: typer.Context,
    out: Annotated[Path, path_option("--out", "The pack's folder.")],
    study: StudyFile = None,
    results: Results = RESULTS,
    predictions: Annotated[
        bool, switch("--predictions", "Also each image's scores and true grade, for other decoders.")
    ] = False,
) -> None:
    """Write each finished run's summary as a small file, with no weights, images, patients, names or paths."""
    from drbench.results import packs

    _show_transfer(packs.pack(study_of(context), out, predictions=predictions), f"Packed into {out}")


def unpack(
    source: Annotated[Path, typer.Argument(metavar="DIR", callback=expand_home, help="What `bench pack` wrote.")],
    results: Results = RESULTS,
) -> None:
    """Add a pack's runs to a results folder. The report then shows them, and `bench run` skips them."""
    from drbench.results import packs

    _show_transfer(packs.unpack(source, Store(results)), f"Unpacked into {results}")


def clean(
    run_ids: Annotated[list[str] | None, typer.Argument(metavar="[RUN_ID...]", help="Runs to remove.")] = None,
    caches: Annotated[bool, switch("--caches", "Remove the caches. They are built again when needed.")] = False,
    superseded: Annotated[bool, switch("--superseded", "Remove the runs that a later version replaced.")] = False,
    unfinished: Annotated[bool, switch("--unfinished", "Remove failed, interrupted, queued and damaged runs.")] = False,
    weights: Annotated[bool, switch("--weights", "Remove only the weights: of the runs asked for, or of all.")] = False,
    yes: Annotated[bool, switch("--yes", "Do not ask for confirmation.")] = False,
    results: Results = RESULTS,
) -> None:
    """Show the disk space of runs and caches. Removes only what you ask for, after listing it."""
    from drbench.results.cleaning import cache_items, items_to_remove, run_items

    store = Store(results)
    if not (run_ids or caches or superseded or unfinished or weights):
        _show_sizes(f"Runs in {results}", run_items(store))
        _show_sizes(f"Caches in {cache_folder()}", cache_items(cache_folder()))
        output.say("Nothing was removed. `bench clean --help` says how to ask for that.")
        return
    kinds = {kind for kind, is_asked in {"superseded": superseded, "cache": caches}.items() if is_asked}
    if unfinished:
        kinds |= {State.FAILED, State.INTERRUPTED, State.QUEUED, State.DAMAGED}
    chosen = items_to_remove(store, cache_folder(), run_ids or (), kinds, weights, output.warn)
    states = {folder: folder.state() for folder in store.folders()}
    busy = {folder.path for folder in in_queue(list(states))}
    if State.RUNNING in states.values():  # its grid may come to any unfinished run
        busy |= {folder.path for folder in states if not folder.is_done()}
    if busy and (caches or any(path in busy for item in chosen for path in item.paths)):
        raise InputError(f"{count(len(busy), 'run')} in {results} may still need that. Wait, or stop them first.")
    if not chosen:
        output.say("There is nothing of that kind to remove.")
        return
    _show_sizes("To remove", chosen)
    if not yes:
        output.note("Remove these? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            output.say("Nothing was removed. --yes removes without asking.")
            return
    for item in chosen:
        item.remove()
    output.say("Removed.")


def run_records(store: Store, folders: list[RunFolder]) -> list[dict[str, Any]]:
    """Describe each run's state and progress, as `bench status --json` prints it."""
    from drbench.results.reading import standing_in

    try:
        queued = in_queue(folders)
    except InputError as error:
        output.warn(f"Runs that wait in Slurm's queue may show as interrupted. {error}")
        queued = set()
    found = standing_in(store, store.folders())
    return [_record(folder, folder in queued, found) for folder in folders]


def show_report(study: Study, out: Path, *, umap: bool, worst_cases: bool = False) -> None:
    """Write the report, and print its answers, what it lacks, and where it is."""
    with output.err.status("Writing the report"):
        from drbench.report.build import write_report
        from drbench.report.formats import print_chapters

        written = write_report(study, out, umap=umap, worst_cases=worst_cases)
    chapters = written.chapters
    print_chapters(chapters, output.out)
    for omission in dict.fromkeys(omission for chapter in chapters for omission in chapter.omissions):
        lacking = [chapter.title for chapter in chapters if omission in chapter.omissions]
        where = f" ({'; '.join(lacking)})" if len(lacking) < len(chapters) else ""
        output.note(f"Not shown{where}. {omission}", "dim")
    if commands := dict.fromkeys(command for chapter in chapters for command in chapter.gap_commands):
        output.say("With your --data and --results, these complete the tables, which want three seeds in each cell:")
        output.say("\n".join(f"  {command}" for command in commands))
    for warning in dict.fromkeys([*(each for chapter in chapters for each in chapter.warnings), *written.warnings]):
        output.warn(warning)
    if states := Counter(folder.state() for folder in written.unfinished):
        output.warn(f"Unfinished runs are left out: {_tally(states)}. See `bench status`.")
    output.say(
        f"The report is in {out.absolute() / written.page}, beside runs.csv, comparisons.csv, pairs.csv, "
        "settings.csv, report.tex, tables/ and figures/."
    )


def _record(folder: RunFolder, is_queued: bool, found: "Standing") -> dict[str, Any]:
    from drbench.results.loading import load_summary
    from drbench.results.versions import short_version

    spec, state = folder.spec, folder.state()
    epochs, fits, diverged = 0, 0, 0
    with suppress(InputError):  # a worker starts again without them, and a finished run is marked as damaged
        epochs, fits, diverged = len(folder.history()), len(folder.fits()), folder.diverged_fits()
    if is_queued and state is State.INTERRUPTED:
        state = State.QUEUED
    chosen = {}
    if state is State.DONE:
        with suppress(InputError):  # the report says what is damaged
            run = load_summary(folder, {}, [DEFAULT_READING])
            chosen = run.metrics | {metric: run.value(metric, DEFAULT_READING) for metric in ("qwk", "f1")}
        epochs, fits = spec.recipe.epochs if folder.is_unpacked() else epochs, spec.fit_count
    return {
        "run_id": folder.run_id,
        **{key: getattr(spec, key) for key in ("method", "backbone", "dataset", "seed", "profile", "protocol")},
        "overrides": spec.description.overrides,
        "state": str(state),
        "epochs_done": epochs,
        "epochs": spec.recipe.epochs,
        "qwk": chosen.get("qwk"),
        "f1": chosen.get("f1"),
        "failure": folder.failure() if state is State.FAILED else None,
        "log": str(folder.log_file),
        "slurm_job": last_job(folder).get("id"),
        "tune": spec.tune,
        "fits_done": fits,
        "fits": spec.fit_count,
        "diverged_fits": int(chosen.get("diverged_fits", diverged)),
        "version": short_version(spec),
        "superseded": state is State.DONE and spec.cell_id in found.superseded,
        "other_version": spec.cell_id in found.other_version,
        "data_digest": spec.data_digest,
        "unpacked": folder.is_unpacked(),
        "damage": folder.damage(),
    }


def _row(record: dict[str, Any]) -> list[object]:
    scale = [record[key] for key in ("profile", "protocol") if record[key] != getattr(Study, key)]
    trials = f"{record['tune']} trials" if record["tune"] else ""
    details = ", ".join(filter(None, [*scale, trials, describe(record["overrides"])]))
    job = f" (job {record['slurm_job']})" if record["slurm_job"] and record["state"] != "done" else ""
    progress = "{fits_done}/{fits} fits" if record["fits"] > 1 else "{epochs_done}/{epochs}"
    if record["diverged_fits"]:
        progress += ", {diverged_fits} diverged"
    return [
        record["run_id"],
        f"{record['method']} ({details})" if details else record["method"],
        *(record[key] for key in ("version", "backbone", "dataset", "seed")),
        ", ".join([record["state"] + job, *(mark.replace("_", " ") for mark in _MARKS if record[mark])]),
        progress.format_map(record),
        "" if record["qwk"] is None else f"{record['qwk']:.3f}",
    ]


def _show_transfer(done: "Transfer", what: str) -> None:
    for warning in done.warnings:
        output.warn(warning)
    output.say(f"{what}: {count(done.counts.total(), 'run')} ({_tally(done.counts)}).")


def _show_sizes(heading: str, items: "list[Item]") -> None:
    sizes = [item.size for item in items]
    if items:
        rows = ([item.title, item.kind, decimal(size)] for item, size in zip(items, sizes, strict=True))
        output.print_grid([heading, "", "size"], rows)
    output.say(f"{heading}: {decimal(sum(sizes))} in all.")


def _tally(counts: Counter[Any]) -> str:
    return ", ".join(f"{number:,} {kind}" for kind, number in counts.items())
