"""What the runs and the caches take on disk."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from drbench.errors import InputError
from drbench.plugin_text import texts_by_digest
from drbench.results import standing_in
from drbench.store import RunFolder, State, Store
from drbench.versions import short_version
from drbench.wording import count
from drbench_datasets.array_cache import title_of

_DIGEST = "[0-9a-f]" * 16
_SMALL_CACHES = {
    "digests": "what is known about image and weight files",
    "summaries": "summaries of runs that are elsewhere or read-only",
    "figures": "the figures of recent reports",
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
                shutil.rmtree(path.rename(path.with_name(f".removing-{path.name}")))  # so that no half stays in view
            else:
                path.unlink(missing_ok=True)


def cache_items(cache: Path) -> list[Item]:
    """Only what drbench can make again. Anything else in that folder is not ours to list."""
    arrays = [
        Item(title_of(folder) or f"{words}, from an earlier release", "cache", [folder])
        for name, words in {"images": "decoded images", "prefixes": "the output of frozen layers"}.items()
        for folder in sorted(cache.glob(f"{name}/{_DIGEST}"))
    ]
    small = {words: [*cache.glob(f"{name}/{_DIGEST}*")] for name, words in _SMALL_CACHES.items()}
    return arrays + [Item(words, "cache", paths) for words, paths in small.items() if paths]


def run_items(store: Store, folders: Iterable[RunFolder] | None = None) -> list[Item]:
    """The seeds of a cell together, as far as they are in the same state."""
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
            return folder.spec.method_version.rpartition("+")[2] in texts_by_digest([Path(plugin)])
    return False


def weights_of(item: Item) -> Item:
    files = [file for path in item.paths for file in path.glob("weights*.safetensors")]
    return Item(f"the weights of {item.title}", item.kind, files)
