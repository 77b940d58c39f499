"""`bench clean`: what the runs and the caches take on disk, and what may be removed."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from drbench.core.sources import runs_of_todays_code
from drbench.core.wording import count
from drbench.errors import InputError, Problems
from drbench.results import migrate
from drbench.results.folder import RunFolder, State
from drbench.results.reading import recorded_helpers, standing_in
from drbench.results.store import Store
from drbench.results.versions import short_version
from drbench_datasets.caches import title_of
from drbench_datasets.files import abandoned_scratch, scratch_beside

_DIGEST = "[0-9a-f]" * 16
_SMALL_CACHES = {
    "digests": "what is known about image and weight files",
    "summaries": "summaries of runs that are elsewhere or read-only",
    **migrate.OLD_CACHES,
}


@dataclass(frozen=True)
class Item:
    title: str
    kind: str
    """What `bench clean` can be asked to remove it as."""
    paths: Sequence[Path]

    @property
    def size(self) -> int:
        files = (file for path in self.paths for file in (path.rglob("*") if path.is_dir() else [path]))
        total = 0
        for file in files:
            with suppress(FileNotFoundError):
                total += file.lstat().st_size if file.is_file() else 0
        return total

    def remove(self) -> None:
        for path in self.paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path.rename(scratch_beside(path)))  # so that no half stays in view
            else:
                path.unlink(missing_ok=True)


def items_to_remove(
    store: Store, cache: Path, run_ids: Sequence[str], kinds: Set[str], weights: bool, warn: Callable[[str], None]
) -> list[Item]:
    """The named runs and the items of these kinds or, with `weights`, only the runs' weights.

    What a killed command left is always among them, and a name that matches no run is passed over if anything else is
    there to remove. So a killed `bench clean` can be repeated.
    """
    runs, run_kinds = run_items(store), kinds - {"cache"}
    chosen = [item for item in runs if item.kind in run_kinds]
    taken, unknown_ids = {path for item in chosen for path in item.paths}, Problems()
    named = {}
    for prefix in run_ids:
        with unknown_ids.collect() if not store.matching(prefix) else nullcontext():
            folder = store.find(prefix)
            named[folder.path] = folder
    chosen += run_items(store, (folder for path, folder in named.items() if path not in taken))
    if weights:
        chosen = [own for own in map(_weights_of, chosen if run_kinds or run_ids else runs) if own.paths]
    if "cache" in kinds:
        chosen += cache_items(cache)
    places = (store.path / "runs", store.path / "damaged", cache / "images", cache / "prefixes")
    left = [path for place in places for path in abandoned_scratch(place)]
    left += [path for place in places for pattern in migrate.OLD_SCRATCH for path in place.glob(pattern)]
    if left:
        chosen.append(Item("what killed commands left", "scratch", left))
    if not chosen:
        unknown_ids.raise_any()
    for problem in unknown_ids:
        warn(problem)
    return chosen


def cache_items(cache: Path) -> list[Item]:
    """The caches that drbench can make again. Anything else in that folder is not ours to list."""
    arrays = [
        Item(title_of(folder) or f"{words}, unused", "cache", [folder])
        for name, words in {"images": "decoded images", "prefixes": "the output of frozen layers"}.items()
        for folder in sorted(cache.glob(f"{name}/{_DIGEST}"))
    ]
    small = {words: [*cache.glob(f"{name}/{_DIGEST}*")] for name, words in _SMALL_CACHES.items()}
    return arrays + [Item(words, "cache", paths) for words, paths in small.items() if paths]


def run_items(store: Store, folders: Iterable[RunFolder] | None = None) -> list[Item]:
    """An item for the seeds of each cell, as far as they are in the same state."""
    everything = store.folders()
    found, groups = standing_in(store, everything), defaultdict(list)
    for folder in everything if folders is None else folders:
        kind, cell_id = str(folder.state()), folder.spec.cell_id
        if kind == State.DONE and cell_id in found.superseded:
            kind = "superseded" if cell_id in found.replaced and not _has_todays_code(folder) else "done, in no table"
        groups[cell_id, kind].append(folder)
    items = []
    for (_, kind), own in groups.items():
        spec = own[0].spec
        title = f"{spec.label.rpartition(' · ')[0]} · {spec.profile}, {spec.protocol} · version {short_version(spec)}"
        items.append(Item(f"{title} · {count(len(own), 'seed')}", kind, [folder.path for folder in own]))
    unreadable = [path for path in store.path.glob(f"runs/{_DIGEST}") if _has_no_spec(RunFolder(path))]
    if folders is None and (damaged := sorted([*store.path.glob("damaged/*"), *unreadable])):
        items.append(Item(f"{count(len(damaged), 'run')} set aside or without a spec", State.DAMAGED, damaged))
    return items


def _has_no_spec(folder: RunFolder) -> bool:
    with suppress(InputError):
        return not folder.read(folder.spec_file) and (folder.spec_file.exists() or folder.is_done())
    return True


def _has_todays_code(folder: RunFolder) -> bool:
    """After an edit is undone, the runs from before it are the ones that a study shows."""
    with suppress(InputError, TypeError):
        if plugin := folder.job().plugin:
            return bool(runs_of_todays_code(Path(plugin), [folder.spec], recorded_helpers([folder])))
    return False


def _weights_of(item: Item) -> Item:
    files = [file for path in item.paths for file in path.glob("weights*.safetensors")]
    return Item(f"the weights of {item.title}", item.kind, files)
