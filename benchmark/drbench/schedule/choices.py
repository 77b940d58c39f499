"""Looks up the names in a request. It needs no torch, so that a mistyped one is refused at once."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import TypeVar

from drbench.backbones import backbone_card
from drbench.dataset_groups import added_targets, expand_groups
from drbench.errors import InputError, Problems, unknown
from drbench.plugin_text import ENTRY_POINT_GROUP
from drbench.profiles import PROFILES, Profile
from drbench.schedule.assignments import Assignment, read_assignment
from drbench.schedule.catalogue import built_in_settings
from drbench.schedule.request import Request
from drbench.settings import parse_seeds, split_list
from drbench.spec import LATER_KEYS, MAX_TRIALS
from drbench.suites import SUITES, Suite
from drbench_datasets.cards import CARDS, PAPER_DATASETS
from drbench_datasets.domains import GDRBENCH, require_one_scale
from drbench_datasets.errors import DataError
from drbench_datasets.files import fold
from drbench_datasets.protocols import CROSS_DATASET, PROTOCOLS, has_selecting_images
from drbench_datasets.root import Root

MAX_RUNS = 100_000

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Choices:
    methods: list[str]
    backbones: list[str]
    datasets: dict[str, tuple[str, ...]]
    """With the others that each one's runs train or test on."""
    seeds: list[int]
    profile: Profile
    suite: Suite | None
    assignments: list[Assignment]


def refuse_mistyped(request: Request, root: Root) -> None:
    """Only running a plugin tells which names it adds, so a request with one is left to `grid.expand`."""
    if not (request.plugins or entry_points(group=ENTRY_POINT_GROUP)):
        look_up(request, root, built_in_settings())


def look_up(request: Request, root: Root, known: Mapping[str, Collection[str]]) -> Choices:
    """`known` has each method's own settings, by its lower-case name. Raises `InputError` with all that is wrong."""
    problems = Problems()

    def each(items: Iterable[str], parse: Callable[[str], Parsed]) -> list[Parsed]:
        parsed = []
        for item in items:
            with problems.collect():
                parsed.append(parse(item))
        return parsed

    def listed(flag: str, text: str | None, everything: Iterable[str] = ()) -> list[str]:
        with problems.collect():
            return [] if text is None else _listed(flag, text, everything)
        return []

    if request.methods is None and request.suite is None:
        problems.add(
            "Say what to train, such as --methods dodr,corn or --suite table1. `bench list` shows the choices."
        )
    methods = each(listed("--methods", request.methods, known), _chooser("method", {name: name for name in known}))
    datasets: Sequence[str] = []
    with problems.collect():
        datasets = [] if request.datasets is None else dataset_names(request.datasets, root)
    backbones = [card.name for card in each(listed("--backbone", request.backbones), backbone_card)]
    seeds = each(listed("--seeds", request.seeds), parse_seeds)
    if sum(map(len, seeds)) > MAX_RUNS:
        problems.add(f"--seeds names {sum(map(len, seeds)):,} seeds, and the limit is {MAX_RUNS:,} runs. Give fewer.")
    profiles = each([request.profile], _chooser("profile", PROFILES))
    if request.protocol not in PROTOCOLS:
        problems.add(*unknown("protocol", request.protocol, PROTOCOLS).problems)
    with problems.collect():
        _check_tune(request)
    suites = each([] if request.suite is None else [request.suite], _chooser("suite", SUITES))
    suite = suites[0] if suites else None
    asked = methods or ([cell.method for cell in suite.cells] if suite else list(known))
    assignments = each(request.assignments, lambda text: read_assignment(text, known, asked))
    problems.raise_any()
    taken = {key for method in methods for key in known[method] if key in LATER_KEYS}
    assignments = [replace(each, is_own=each.key in taken) for each in assignments]
    domains = _with_others(datasets or (suite.datasets if suite else PAPER_DATASETS), request, root)
    distinct_seeds = list(dict.fromkeys(itertools.chain.from_iterable(seeds)))
    return Choices(methods, backbones, domains, distinct_seeds, profiles[0], suite, assignments)


def dataset_names(text: str, root: Root) -> list[str]:
    """What `--datasets` names."""
    known = dict.fromkeys([*CARDS, *root.names()])
    names = expand_groups(_listed("--datasets", text), known)
    if strays := [name for name in names if fold(name) not in known]:
        raise InputError(*(str(unknown("dataset", name, {**known, GDRBENCH: None})) for name in strays))
    return list(dict.fromkeys(map(fold, names)))


def require_selecting_images(protocol: str, complaint: str) -> None:
    if not has_selecting_images(protocol):
        raise InputError(
            f"{complaint}: under the protocol {protocol}, the only images that are held out are the reported ones. "
            "Add --protocol cv or --protocol holdout."
        )


def _with_others(names: Sequence[str], request: Request, root: Root) -> dict[str, tuple[str, ...]]:
    if request.protocol not in CROSS_DATASET:
        return dict.fromkeys(names, ())
    if len(names) < 2:
        raise InputError(
            f"--protocol {request.protocol} tests on other datasets than it trains on. Name two or more in --datasets."
        )
    targets = added_targets(split_list(request.datasets or ""), request.protocol, names)
    everything = {*names, *filter(root.has, targets)}
    try:
        require_one_scale([root.card(name) for name in everything])
    except DataError as error:
        raise InputError(*error.problems) from None
    return {name: tuple(sorted(everything - {name})) for name in names}


def _listed(flag: str, text: str, everything: Iterable[str] = ()) -> list[str]:
    if not split_list(text):
        raise InputError(f"{flag} is empty. Give one or more, separated by commas.")
    groups = (list(everything) or [item] if fold(item) == "all" else [item] for item in split_list(text))
    return list(itertools.chain.from_iterable(groups))


def _check_tune(request: Request) -> None:
    if request.tune is None:
        return
    if type(request.tune) is not int or not 1 <= request.tune <= MAX_TRIALS:
        raise InputError(f"--tune takes a number of trials from 1 to {MAX_TRIALS:,}, not {request.tune!r}.")
    require_selecting_images(request.protocol, "--tune has nothing to select on")


def _chooser(kind: str, choices: Mapping[str, Parsed]) -> Callable[[str], Parsed]:
    def choose(name: str) -> Parsed:
        if fold(name) not in choices:
            raise unknown(kind, name, choices)
        return choices[fold(name)]

    return choose
