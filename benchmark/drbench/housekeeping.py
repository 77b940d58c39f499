"""What the runs and the caches take on disk."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from drbench.results import standing_in
from drbench.store import RunFolder, State, Store
from drbench.versions import short_version
from drbench.wording import count
from drbench_datasets.array_cache import title_of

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
        for folder in sorted(cache.glob(f"{name}/{'[0-9a-f]' * 16}"))
    ]
    small = {words: [*cache.glob(f"{name}/{'[0-9a-f]' * 16}*")] for name, words in _SMALL_CACHES.items()}
    return arrays + [Item(words, "cache", paths) for words, paths in small.items() if paths]


def run_items(store: Store, folders: Iterable[RunFolder] | None = None) -> list[Item]:
    """The seeds of a cell together, as far as they are in the same state."""
    everything = store.folders()
    superseded, groups = standing_in(store, everything).superseded, defaultdict(list)
    for folder in everything if folders is None else folders:
        state = folder.state()
        is_superseded = state is State.DONE and folder.spec.cell_id in superseded
        groups[folder.spec.cell_id, "superseded" if is_superseded else str(state)].append(folder)
    items = []
    for (_, kind), own in groups.items():
        spec = own[0].spec
        title = f"{spec.label.rpartition(' · ')[0]} · {spec.profile}, {spec.protocol} · version {short_version(spec)}"
        items.append(Item(f"{title} · {count(len(own), 'seed')}", kind, [folder.path for folder in own]))
    if aside := sorted(store.path.glob("damaged/*")):
        items += [] if folders is not None else [Item(f"{count(len(aside), 'run')} set aside", State.DAMAGED, aside)]
    return items


def weights_of(item: Item) -> Item:
    files = [file for path in item.paths for file in path.glob("weights*.safetensors")]
    return Item(f"the weights of {item.title}", item.kind, files)
