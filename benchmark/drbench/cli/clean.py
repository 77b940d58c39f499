"""`bench clean`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.options import Results
from drbench.errors import InputError
from drbench.locations import RESULTS, cache_folder

if TYPE_CHECKING:
    from drbench.housekeeping import Item


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def clean(
    run_ids: Annotated[list[str] | None, typer.Argument(metavar="[RUN_ID...]", help="Runs to remove.")] = None,
    caches: Annotated[bool, _switch("--caches", "Remove the caches. They are built again when needed.")] = False,
    superseded: Annotated[bool, _switch("--superseded", "Remove the runs that a later version replaced.")] = False,
    unfinished: Annotated[
        bool, _switch("--unfinished", "Remove failed, interrupted, queued and damaged runs.")
    ] = False,
    weights: Annotated[
        bool, _switch("--weights", "Remove only the weights: of the runs asked for, or of all.")
    ] = False,
    yes: Annotated[bool, _switch("--yes", "Do not ask for confirmation.")] = False,
    results: Results = RESULTS,
) -> None:
    """Show the disk space of runs and caches. Removes only what you ask for, after listing it."""
    from drbench.housekeeping import cache_items, run_items, weights_of
    from drbench.schedule.slurm.queue import in_queue
    from drbench.store import State, Store

    store = Store(results)
    runs, cached = run_items(store), cache_items(cache_folder())
    if not (run_ids or caches or superseded or unfinished or weights):
        _show(f"Runs in {results}", runs)
        _show(f"Caches in {cache_folder()}", cached)
        output.say("Nothing was removed. `bench clean --help` says how to ask for that.")
        return
    kinds = {"superseded"} if superseded else set()
    if unfinished:
        kinds |= {State.FAILED, State.INTERRUPTED, State.QUEUED, State.DAMAGED}
    chosen = [item for item in runs if item.kind in kinds]
    taken = {path for item in chosen for path in item.paths}
    named = {folder.path: folder for folder in map(store.find, run_ids or ()) if folder.path not in taken}
    chosen += run_items(store, named.values())
    if weights:
        chosen = [own for own in map(weights_of, chosen if kinds or run_ids else runs) if own.paths]
    states = {folder: folder.state() for folder in store.folders()}
    busy = {folder.path for folder in in_queue(list(states))}
    if State.RUNNING in states.values():  # its grid may come to any unfinished run
        busy |= {folder.path for folder in states if not folder.is_done()}
    if busy and (caches or any(path in busy for item in chosen for path in item.paths)):
        raise InputError(
            f"{output.count(len(busy), 'run')} in {results} may still need that. Wait, or stop them first."
        )
    if caches:
        chosen += cached
    if not chosen:
        output.say("There is nothing of that kind to remove.")
        return
    _show("To remove", chosen)
    if not yes and not _is_confirmed():
        output.say("Nothing was removed. --yes removes without asking.")
        return
    for item in chosen:
        item.remove()
    output.say("Removed.")


def _is_confirmed() -> bool:
    output.note("Remove these? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _show(heading: str, items: "list[Item]") -> None:
    sizes = [item.size for item in items]
    if items:
        rows = ([item.title, item.kind, decimal(size)] for item, size in zip(items, sizes, strict=True))
        output.print_grid([heading, "", "size"], rows)
    output.say(f"{heading}: {decimal(sum(sizes))} in all.")
