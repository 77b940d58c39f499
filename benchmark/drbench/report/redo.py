"""The studies and commands that make a report again from nothing, or that complete it. They name no path."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from drbench.core.settings import public_value, show
from drbench.core.spec import SHARED_KEYS, WEIGHTS
from drbench.plan.study import WORDS, Assignment, Study
from drbench.report.cells import FULL_SEEDS, Overrides
from drbench.report.domains import current_evaluations, transfer_scores
from drbench.report.grid import Comparison
from drbench.report.paper import expected_rows, follows_paper, table_datasets
from drbench.report.verdicts import Verdicts
from drbench.results.versions import earlier_defaults
from drbench_datasets.cards import CARDS
from drbench_datasets.protocols import GDRBENCH, GDRBENCH_DOMAINS

_ID_PREFIX = 8
_Grid = tuple[str, tuple[str, ...], tuple[int, ...]]
"""A backbone, datasets and seeds."""
_Settings = tuple[tuple[str, tuple[str, ...]], ...]
"""The values that each setting takes."""


def redo(all_verdicts: Sequence[Verdicts]) -> tuple[dict[str, str], list[str]]:
    """Return the study files, by their names, and the commands that make the report again."""
    comparisons, study = [each.comparison for each in all_verdicts], all_verdicts[0].comparison.study
    options, report = study.report_options(), ["--study", "study.toml"]
    if study.file:
        titles = {name: title for name, title in study.titles.items() if name in (study.named_methods or study.titles)}
        settings = tuple(replace(each, values=_public(each.key, each.values)) for each in study.settings)
        texts, words = [replace(study, titles=titles, settings=settings).to_toml()], {}
    else:
        texts = [each.to_toml() for comparison in comparisons for each in _studies_of(comparison)]
        words = {key: options.pop(key) for key in WORDS if key in options}
        flags, report = {"methods": ",".join(study.named_methods), **options, "study": words and "report.toml"}, []
        for key, value in flags.items():
            if value:
                report += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    studies = {"study.toml" if len(texts) == 1 else f"study-{n}.toml": text for n, text in enumerate(texts, 1)}
    commands = [
        *_data_commands(comparisons),
        *(f"bench run --study {name}" for name in studies),
        *_imports(comparisons),
        *_evaluations(comparisons),
        shlex.join(["bench", "report", *report]),
    ]
    return studies | ({"report.toml": Study(**words).to_toml()} if words else {}), commands


def commands_for_gaps(comparison: Comparison) -> list[str]:
    """The commands that would fill the tables' empty and short cells, without --data and --results."""
    if comparison.study.file:
        return ["bench run --study FILE"] if comparison.missing else []
    used = sorted({run.spec.seed for run in comparison.runs if not run.spec.description.imported})
    seeds, methods = tuple(sorted([*dict.fromkeys([*used, *range(FULL_SEEDS)])][:FULL_SEEDS])), defaultdict(list)
    datasets = table_datasets(comparison) if follows_paper(comparison) or comparison.domains else comparison.datasets
    for row in (row for row in expected_rows(comparison) if not row.version):
        cells = {name: comparison.cells.get((row, name)) for name in datasets}
        if short := tuple(name for name, cell in cells.items() if cell is None or len(cell.runs) < FULL_SEEDS):
            overrides = tuple(sorted({**comparison.shared_overrides[row.backbone], **dict(row.overrides)}.items()))
            methods[(row.backbone, _datasets_flag(comparison, short), seeds), overrides].append(row.method)
    return [
        _study(comparison, grid, dict.fromkeys(names, _settings_of(overrides))).run_command()
        for (grid, overrides), names in methods.items()
    ]


def _data_commands(comparisons: Sequence[Comparison]) -> list[str]:
    commands: dict[str, str] = {}
    specs = [cell.spec for each in comparisons for cell in each.cells_of(each.rows)]
    uncropped = {name for spec in specs for name in spec.description.uncropped}
    for spec in sorted(specs, key=lambda spec: bool(spec.others)):  # a run on one dataset knows most about it
        for name, title in spec.dataset_titles.items():
            commands.setdefault(name, _data_command(name, title, spec.description.synthetic, name in uncropped))
    for name, each in (pair for comparison in comparisons for pair in current_evaluations(comparison).items()):
        commands.setdefault(name, _data_command(name, each.title, each.synthetic))
    return list(commands.values())


def _data_command(name: str, title: str, synthetic: bool, is_uncropped: bool = False) -> str:
    no_crop = " --no-crop" if is_uncropped else ""
    if synthetic:
        return f"bench data generate {name}" if name in CARDS else "bench demo  # then add --data results/demo/data"
    if name in CARDS:
        return CARDS[name].prepare_command + (no_crop if CARDS[name].digests else "")
    return f"bench data add {shlex.quote(title)} --images DIR --labels FILE{no_crop}"


def _imports(comparisons: Sequence[Comparison]) -> Iterator[str]:
    for spec in (cell.spec for each in comparisons for cell in each.cells.values() if cell.spec.description.imported):
        flags = (w for key in ("dataset", "protocol", "profile", "backbone") for w in (f"--{key}", getattr(spec, key)))
        yield shlex.join(["bench", "import", "FILE...", "--as", spec.description.method_title, *flags])


def _evaluations(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Yield the commands of `bench eval` that test the same runs on the same datasets."""
    tested_on, runs = defaultdict(list), defaultdict(list)
    for comparison in comparisons:
        for (cell, name), scores in transfer_scores(comparison).items():
            for run, _ in scores if name != cell.spec.dataset else ():
                tested_on[run.run_id].append(name)
    for run_id, names in tested_on.items():
        runs[",".join(sorted(names))].append(run_id[:_ID_PREFIX])
    for datasets, ids in runs.items():
        yield shlex.join(["bench", "eval", *ids, "--datasets", datasets])


def _studies_of(comparison: Comparison) -> Iterator[Study]:
    """Yield studies that ask for a comparison's runs. A study is a full grid, so other shapes need several."""
    for grid, asked in _grids(comparison).items():
        studies: dict[int, dict[str, _Settings]] = defaultdict(dict)
        for method, settings in asked:  # a method stands in a study once
            studies[sum(method in study for study in studies.values())][method] = settings
        yield from (_study(comparison, grid, each) for each in studies.values())


def _study(comparison: Comparison, grid: _Grid, methods: Mapping[str, _Settings]) -> Study:
    methods = {name: tuple(dict((*_earlier_recipe(comparison, name), *own)).items()) for name, own in methods.items()}
    (backbone, datasets, seeds), shared = grid, set.intersection(*map(set, methods.values()))
    settings = dict.fromkeys(
        Assignment("" if (key, values) in shared else method, key, _public(key, values))
        for method, own in methods.items()
        for key, values in own
    )
    has_plugin = any(cell.spec.is_plugin and cell.spec.method in methods for cell in comparison.cells.values())
    study = Study(tuple(methods), datasets, (backbone,), seeds, None, comparison.profile, comparison.protocol.name)
    plugins = (Path("FILE"),) if has_plugin else ()
    return replace(study, tune=comparison.tune or None, settings=tuple(settings), plugins=plugins)


def _earlier_recipe(comparison: Comparison, method: str) -> _Settings:
    """The earlier defaults that all runs of a method have. One without runs takes the shared ones of the others."""
    cells = comparison.cells_of(comparison.trained_rows)
    own = [cell for cell in cells if cell.row.method == method]
    earlier = set.intersection(*[{*earlier_defaults(cell.spec).items()} for cell in own or cells] or [set()])
    return _settings_of(tuple(sorted(pair for pair in earlier if own or pair[0] in SHARED_KEYS)))


def _public(key: str, values: Iterable[str]) -> tuple[str, ...]:
    """Replace the values that are paths with a placeholder."""
    return tuple("PATH" if key.endswith(WEIGHTS) or public_value(each) != each else each for each in values)


def _settings_of(overrides: Overrides) -> _Settings:
    return tuple((key, (show(value),)) for key, value in overrides)


def _datasets_flag(comparison: Comparison, wanted: Sequence[str]) -> tuple[str, ...]:
    """What `--datasets` must name for runs on these. Under `dg` and `esdg`, another set would give other runs."""
    asked = comparison.asked_datasets
    if len(asked) < len(comparison.domains):  # only this name adds targets that are no sources
        return (GDRBENCH, *(name for name in asked if name not in GDRBENCH_DOMAINS))
    return tuple(asked or wanted)


def _grids(comparison: Comparison) -> dict[_Grid, list[tuple[str, _Settings]]]:
    """List each method with its settings, by backbone, datasets and seeds. The rows of a sweep come as one."""
    grids: dict[_Grid, list[tuple[str, _Settings]]] = defaultdict(list)
    sweeps: dict[Any, list[str]] = defaultdict(list)
    for row in (row for row in comparison.trained_rows if not row.version):
        by_seeds: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for cell in comparison.cells_of([row]):
            by_seeds[tuple(run.spec.seed for run in cell.runs)].append(cell.spec.dataset)
        if comparison.domains:
            by_seeds = {tuple(sorted(set().union(*by_seeds))): []}
        for seeds, datasets in by_seeds.items():
            grid = row.backbone, _datasets_flag(comparison, datasets), seeds
            if row in comparison.rows:
                grids[grid].append((row.method, _settings_of(row.overrides)))
            else:
                centres = (other for other in comparison.rows_on(row.backbone) if other.method == row.method)
                held = {pair for other in centres for pair in other.overrides}
                key, value = next((pair for pair in row.overrides if pair not in held), row.overrides[0])
                centre = replace(row, overrides=tuple(pair for pair in row.overrides if pair[0] != key))
                sweeps[grid, centre, key].append(show(value))
    for (grid, centre, key), values in sweeps.items():
        if len(values) == 1:  # alone, it would ask for a row of Table 1, which the verdicts' correction counts
            usual = [cell.spec.settings for cell in comparison.cells_of([centre])[:1]]
            values[:0] = [show(each[key]) for each in usual if key in each]
        grids[grid].append((centre.method, (*_settings_of(centre.overrides), (key, tuple(values)))))
    return grids
