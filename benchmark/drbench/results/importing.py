"""`bench import`: stores predictions that were made elsewhere as finished runs of one epoch, one for each file."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from drbench.core.backbones import BACKBONES
from drbench.core.catalogue import METHODS
from drbench.core.fits import COSTS, Chosen, Epoch, Rule
from drbench.core.spec import Description, Recipe, RunSpec
from drbench.core.wording import Tell
from drbench.errors import InputError, Problems
from drbench.metrics import agreement
from drbench.plan.study import Study
from drbench.results.facts import facts_of_tested
from drbench.results.folder import Job, RunFolder, State, save_arrays
from drbench.results.prediction_files import PredictionFile
from drbench.results.reading import standing_in
from drbench.results.store import Store
from drbench.results.versions import table_of
from drbench_datasets.caches import Array
from drbench_datasets.dataset import Dataset, departures_of
from drbench_datasets.files import digest_of, fold, remove_scratch_files, scratch_beside, write_json
from drbench_datasets.protocols import data_digest, join, make_splits, parts_of, protocol_of

Runs = list[tuple[RunSpec, dict[str, Array]]]
"""Each run with the arrays of its `predictions.npz`."""


@dataclass(frozen=True)
class Import:
    """The row that the files are to become."""

    name: str
    backbone: str
    dataset: str
    protocol: str
    profile: str | None
    """Without one, the row joins every table that has runs on its dataset and protocol."""

    def __post_init__(self) -> None:
        for flag, text in {"--as": self.name, "--backbone": self.backbone}.items():
            if not 0 < len(text) <= 60 or not text.isprintable() or "," in text:
                raise InputError(f"{flag} takes from 1 to 60 printable characters, without a comma.")

    def runs(self, files: Sequence[PredictionFile], store: Store, load: Callable[[str], Dataset], warn: Tell) -> Runs:
        """Raises `InputError` with every problem, and writes nothing."""
        folders = store.folders()
        superseded = standing_in(store, folders).superseded
        trained = {fold(each.spec.method) for each in folders if not each.spec.description.imported}
        if fold(self.name) in {"all", *METHODS, *trained}:
            raise InputError(f"{self.name} names a method that is trained here. Try --as '{self.name} (theirs)'.")
        current = [each.spec for each in folders if each.spec.cell_id not in superseded]
        peers = [spec for spec in current if (spec.dataset, spec.protocol) == (self.dataset, self.protocol)]
        peers = [spec for spec in peers if self.profile in (None, spec.profile)]
        if not peers and protocol_of(self.protocol).spans_datasets:
            raise InputError(f"Under {self.protocol}, the row takes its datasets from yours. Use `bench run` first.")
        runs: Runs = []
        for table in dict.fromkeys(map(table_of, peers)) or [(self.profile or Study.profile, self.protocol, 0, ())]:
            profile, _, tune, domains = table
            dataset = join(load(self.dataset), [load(name) for name in domains if name != self.dataset])
            by_seed = _predictions(files, dataset, self.protocol, warn)
            spec = self._spec(dataset, profile, tune, by_seed)
            self._check_beside(spec, [each for each in peers if table_of(each) == table], warn)
            runs += [(replace(spec, seed=seed), arrays) for seed, arrays in enumerate(by_seed)]
        return runs

    def _spec(self, dataset: Dataset, profile: str, tune: int, by_seed: Sequence[Mapping[str, Array]]) -> RunSpec:
        """All files enter each run's id, so that the seeds of two imports never share a row."""
        card, parts, known = dataset.card, parts_of(dataset), BACKBONES.get(fold(self.backbone))
        description = Description(
            method_title=self.name,
            backbone_title=known.title if known else self.backbone,
            dataset_title=card.title,
            num_grades=card.num_grades,
            synthetic=card.synthetic,
            settings={},
            overrides={},
            data_departures=[sentence for part in parts for sentence in departures_of(part)],
            uncropped=[part.card.name for part in parts if part.card.preparation == "uncropped"],
            other_titles=[part.card.title for part in parts[1:]],
            fundus=all(part.card.fundus for part in parts),
            imported=True,
        )
        return RunSpec(
            method=fold(self.name),
            backbone=known.name if known else self.backbone,
            dataset=self.dataset,
            seed=0,
            profile=profile,
            protocol=self.protocol,
            recipe=Recipe(epochs=1),
            config={"predictions": digest_of([*map(_digest, by_seed)])[:16]},
            method_version="imported",
            weights={},
            data_digest=data_digest(dataset, self.protocol),
            description=description,
            tune=tune,
            others=[part.card.name for part in parts[1:]],
        )

    def _check_beside(self, spec: RunSpec, peers: Sequence[RunSpec], warn: Tell) -> None:
        digests = {each.data_digest for each in peers if not each.description.imported}
        if digests and spec.data_digest not in digests:  # the newer data would push those runs out of the table
            raise InputError(
                f"Your {spec.profile} runs on {self.dataset} had other images, grades or splits. Give their --data, "
                "or train them again first."
            )
        if not digests:
            warn(
                f"No trained run on {self.dataset} has the profile {spec.profile} and the protocol {self.protocol}. "
                "To join other runs, import again with their --protocol, --profile and --results."
            )
        earlier = {each.cell_id for each in peers if (each.method, each.backbone) == (spec.method, spec.backbone)}
        if earlier - {spec.cell_id}:
            warn(
                f"These files replace the earlier import of {self.name}, whose runs stay as superseded. "
                "For a row of several seeds, give all of its files in one command."
            )


def store_runs(runs: Runs, store: Store, job: Job) -> list[RunFolder]:
    """Write those that are not there yet, and make them current. Each folder appears whole or not at all."""
    remove_scratch_files(store.path / "runs")
    folders = [store.folder(spec.run_id) for spec, _ in runs]
    for folder, (spec, arrays) in zip(folders, runs, strict=True):
        if folder.state() is State.DONE:
            continue
        if folder.path.exists():
            store.set_aside(folder)
        scratch = RunFolder(scratch_beside(folder.path))
        metrics = agreement(arrays["truth"], arrays["grade"][0], spec.description.num_grades)
        scratch.enqueue(spec, job)
        save_arrays(scratch.predictions_file, arrays)
        scratch.write_history([Epoch(1, {}, metrics, 0.0, time.time())])
        scratch.write_fits([])
        scratch.write_chosen(dict.fromkeys(Rule, Chosen([1], metrics)))
        write_json(scratch.result_file, dict.fromkeys(COSTS, 0))
        scratch.path.rename(folder.path)
    store.note_requests({spec.cell_id: () for spec, _ in runs})
    return folders


def _predictions(
    files: Sequence[PredictionFile], dataset: Dataset, protocol: str, warn: Tell
) -> list[dict[str, Array]]:
    """Each distinct file's arrays, beside the facts that a trained run has about the same test images."""
    splits = make_splits(dataset, protocol, seed=0)
    facts, tested = facts_of_tested(dataset, splits), sorted(n for split in splits for n in split.test)
    problems, distinct = Problems(), dict[str, tuple[PredictionFile, dict[str, Array]]]()
    for file in files:
        with problems.collect():
            arrays = {**facts, **{name: array[None] for name, array in file.at(dataset.samples, tested).items()}}
            if (twin := distinct.setdefault(_digest(arrays), (file, arrays))[0]) is not file:
                warn(f"{file.path} has the predictions of {twin.path}, so they count as one seed.")
            if (arrays["grade"] == facts["truth"]).all() and not file.is_named:
                raise InputError(
                    f"{file.path} grades every image rightly, so these may be the true grades ({file.columns}). "
                    "Name the column of predictions with --grade-column or --score-column."
                )
    problems.raise_any()
    return [arrays for _, arrays in distinct.values()]


def _digest(arrays: Mapping[str, Array]) -> str:
    return digest_of([arrays[name].tolist() for name in ("grade", "score", "probabilities") if name in arrays])
