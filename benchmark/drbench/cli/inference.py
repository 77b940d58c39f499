"""`bench predict`, `bench explain`, `bench export` and `bench eval`."""

import csv
import io
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drbench.api import load_run
from drbench.cli import output
from drbench.cli.options import Data, Device, Json, Plugins, Results, option, path_option, switch
from drbench.core.system import DATA, RESULTS, cache_folder, no_breakpoints
from drbench.core.wording import path_for_csv
from drbench.errors import InputError, Problems
from drbench.plan.study import read_study
from drbench.results.folder import RunFolder
from drbench.results.store import Store
from drbench_datasets.errors import DataError

if TYPE_CHECKING:
    from drbench.inference.model import Graded, Predictor, TrainedModel

_WHICH_RUN = "From `bench status`. A unique prefix is enough."
RunId = Annotated[str, typer.Argument(metavar="RUN_ID", help=_WHICH_RUN)]
Photographs = Annotated[list[Path], typer.Argument(metavar="PATH...", readable=False, help="Photographs or folders.")]
NoCrop = Annotated[bool, switch("--no-crop", "The images are cropped already.")]
CheckFundus = Annotated[bool, typer.Option(help="A fundus model gives other pictures no grade.")]
Weights = Annotated[list[Path] | None, option("PATH", "A pretrained file or folder that has moved.", "--weights")]


@no_breakpoints()
def predict(
    run_id: Annotated[str, typer.Argument(metavar="RUN_ID[,RUN_ID...]", help=f"{_WHICH_RUN} Several are averaged.")],
    paths: Photographs,
    results: Results = RESULTS,
    no_crop: NoCrop = False,
    check_fundus: CheckFundus = True,
    probabilities: Annotated[bool, switch("--probabilities", "Add each grade's probability.")] = False,
    sets: Annotated[
        float | None, option("SHARE", "Add a range of grades, calibrated to be right this often: 0.9.")
    ] = None,
    float32: Annotated[bool, switch("--float32", "No mixed precision, as in an exported model.")] = False,
    plugins: Plugins = None,
    weights: Weights = None,
    device: Device = "auto",
) -> None:
    """Grade photographs with finished runs, and print CSV. This is a research tool, and not for diagnosis."""
    from drbench.inference.sets import least_coverage

    model = _load(run_id, results, _device(device), plugins, weights, float32)
    columns = model.columns(probabilities, sets)
    graded = model.stream(paths, crop=not no_crop, check_fundus=check_fundus, sets=sets, warn=output.warn)
    _warn_if_meaningless(model)
    if sets is not None:
        note = f"The ranges should hold the true grade for {100 * sets:g}% of images like the validation images."
        if (least := least_coverage(sets, [len(run.graders) for run in model.runs])) < sets - 1e-9:
            note += f" Here several models vote on each range, which at worst lowers that to {100 * least:.3g}%."
        output.note(note)
    _print_csv(columns, graded)


@no_breakpoints()
def explain(
    run_id: RunId,
    paths: Photographs,
    out: Annotated[Path, path_option("--out", "Gets STEM.png and STEM.npy per image.")],
    results: Results = RESULTS,
    no_crop: NoCrop = False,
    check_fundus: CheckFundus = True,
    plugins: Plugins = None,
    weights: Weights = None,
    device: Device = "auto",
) -> None:
    """Draw a saliency map for each photograph. A map does not outline lesions, and is not for diagnosis."""
    from drbench.inference import explanation
    from drbench.inference.model import Reader

    folder = _one_run(run_id, results)
    photographs, where = explanation.photographs_to_explain(paths, out, output.warn), _device(device)
    model = _load(folder.run_id, results, where, plugins, weights, explanation.needs_float32(where))
    explanation.require_explainable(model)
    _warn_if_meaningless(model)
    reader = Reader.of_photographs(folder, not no_crop, check_fundus)
    _print_csv(model.columns(), explanation.explain(model, photographs, out, reader, output.warn))


@no_breakpoints()
def export(
    run_id: RunId,
    out: Annotated[Path, path_option("--out", "The file to write.", "FILE.onnx")],
    results: Results = RESULTS,
    plugins: Plugins = None,
    weights: Weights = None,
) -> None:
    """Write a finished run as one ONNX file, which grades cropped photographs without drbench or torch."""
    from drbench.inference.export import export, require_exportable

    if out.is_dir() or out.suffix.lower() != ".onnx":
        raise InputError(f"--out takes a file whose name ends in .onnx, and {out} is none.")
    spec = _one_run(run_id, results).spec
    require_exportable(spec)
    model = _load(spec.run_id, results, "cpu", plugins, weights, float32=True)
    _warn_if_meaningless(model)
    outputs, size = export(model, out), spec.recipe.image_size
    output.say(
        f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB). It takes image, uint8 [N, {size}, {size}, 3], and gives "
        f"{', '.join(outputs[:-1])} and {outputs[-1]}."
    )
    if spec.recipe.precision != "float32":
        output.note("It computes in float32. To compare it with `bench predict`, give that --float32.")


@no_breakpoints()
def evaluate(
    run_ids: Annotated[list[str], typer.Argument(metavar="RUN_ID...", help="Unique prefixes are enough.")],
    datasets: Annotated[str, option("LIST|all", "The datasets to test on. all is the D-ODR paper's four.")],
    data: Data = DATA,
    results: Results = RESULTS,
    plugins: Plugins = None,
    weights: Weights = None,
    device: Device = "auto",
    unchecked: Annotated[bool, switch("--unchecked", "Score a run whose training images are unknown.")] = False,
    json: Json = False,
) -> None:
    """Score finished runs on other datasets. The report then has a table of these scores."""
    from drbench.inference.evaluation import SeenImages, evaluate, require_same_scale
    from drbench.plan.cells import require_datasets
    from drbench.results.facts import Known
    from drbench.results.summarising import data_of
    from drbench.tracking.tracker import Mirror
    from drbench_datasets.dataset import load_dataset
    from drbench_datasets.protocols import make_splits
    from drbench_datasets.root import Root

    store, root, problems = Store(results), Root(data), Problems()
    folders, loaded, records = {}, [], []
    skipped: list[str] = []
    with output.progress_bars() as progress:
        for prefix in run_ids:
            with problems.collect():
                folder = store.find(prefix)
                folders[folder.run_id] = folder
        for name in require_datasets(read_study(datasets=datasets).datasets, root):
            with problems.collect():
                for folder in folders.values():
                    require_same_scale(folder.spec, root.card(name))
                loaded.append(load_dataset(root, name, cache_folder(), progress))
        problems.raise_any()
        where = _device(device)
        for run_id, folder in folders.items():
            with problems.collect():
                model = _load(run_id, results, where, plugins, weights, float32=False)
                known = Known.recorded_in(folder)
                if not (known and known.fingerprints) and (trained_on := data_of(folder, data) or data_of(folder)):
                    known = Known.of_splits(trained_on, make_splits(trained_on, folder.spec.protocol, folder.spec.seed))
                if not (known or unchecked):
                    raise InputError(
                        f"The run {run_id} has no record of its training images, and its data have moved or changed. "
                        "Copies would raise its score. Put its data in the root that --data names, or give --unchecked."
                    )
                for dataset in loaded:
                    try:
                        scored = evaluate(model, dataset, cache_folder(), progress, known, output.warn)
                    except SeenImages as error:  # the runs of one grid have different sources
                        skipped += error.problems
                        continue
                    folder.add_evaluations(scored)
                    about = {"run_id": run_id, "run": folder.spec.label, "tested_on": scored.dataset}
                    counts = {"images": scored.images, "left_out_images": scored.left_out_images}
                    records.append({**about, **counts, "qwk": scored.qwk, "f1": scored.f1})
    if records:
        Mirror(store, output.warn).sync()
        for reason in skipped:
            output.warn(reason)
    else:
        problems.add(*skipped)
    if json:
        output.print_json(records)
    elif records:
        shown = (["unknown" if value is None else value for value in row.values()] for row in records)
        rows = ([f"{value:.3f}" if isinstance(value, float) else value for value in row] for row in shown)
        output.print_grid(["run", "", "tested on", "images", "left out", "QWK", "F1"], rows)
    problems.raise_any()


def _load(run: str, results: Path, device: str, plugins: Plugins, weights: Weights, float32: bool) -> "TrainedModel":
    return load_run(run, results, device=device, plugins=plugins or (), weights=weights or (), float32=float32)


def _device(asked: str) -> str:
    from drbench.launch.devices import first_slot

    return first_slot(asked, output.warn).own_device


def _one_run(run_id: str, results: Path) -> RunFolder:
    if "," in run_id:
        raise InputError(f"This command takes one run, not {run_id}. Only `bench predict` averages several.")
    return Store(results).find(run_id)


def _warn_if_meaningless(model: "Predictor") -> None:
    for spec in (run.spec for run in model.runs):
        if spec.description.synthetic or spec.profile == "smoke":
            who = "This run" if len(model.runs) == 1 else f"The run {spec.run_id}"
            output.warn(f"{who} was trained on synthetic images or in the smoke profile, so its grades mean nothing.")


def _print_csv(columns: Sequence[str], results: "Iterable[Graded | DataError]") -> None:
    """Print each row as it comes. If there were errors, the command then exits with status 2."""
    from drbench.inference.model import Ungraded, row_of

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape", line_buffering=True)  # a file's name need not be UTF-8
    rows, failed = csv.writer(sys.stdout, lineterminator="\n"), 0
    rows.writerow(columns)
    for result in results:
        if isinstance(result, DataError):
            output.complain(result.problems)
            failed += 1
        if isinstance(result, Ungraded) or not isinstance(result, DataError):
            rows.writerow([path_for_csv(str(result.path)), *row_of(result, columns)])
    if failed:
        raise typer.Exit(2)
