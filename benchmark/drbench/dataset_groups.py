"""The names in `--datasets` that stand for several datasets."""

from collections.abc import Collection, Iterable

from drbench_datasets.cards import PAPER_DATASETS
from drbench_datasets.domains import GDRBENCH, GDRBENCH_DOMAINS, GDRBENCH_TARGETS
from drbench_datasets.files import fold


def expand_groups(names: Iterable[str], existing: Collection[str]) -> list[str]:
    """A user's own dataset named gdrbench, if it is among the `existing`, wins over the group."""
    groups = {"all": PAPER_DATASETS, GDRBENCH: (GDRBENCH,) if GDRBENCH in existing else GDRBENCH_DOMAINS}
    return [each for name in names for each in groups.get(fold(name), (name,))]


def added_targets(names: Iterable[str], protocol: str, existing: Collection[str]) -> tuple[str, ...]:
    """The datasets that runs only test on, as far as the data root has them."""
    names_group = GDRBENCH in map(fold, names) and GDRBENCH not in existing
    return GDRBENCH_TARGETS if protocol == "esdg" and names_group else ()
