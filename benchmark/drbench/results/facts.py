"""What `predictions.npz` records about a run's images, beside the predictions."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np

from drbench.core.spec import RunSpec
from drbench.results.folder import RunFolder
from drbench_datasets.caches import Array
from drbench_datasets.cards import Sample
from drbench_datasets.copies import families
from drbench_datasets.dataset import Dataset
from drbench_datasets.protocols import Split, data_digest, ranges_of, seen_images
from drbench_datasets.splitting import group_numbers

_KNOWN = ("known_pixels", "known_patients", "known_fingerprints")


def as_trained_on(spec: RunSpec, dataset: Dataset) -> Dataset | None:
    """The dataset, if the run's splits are of it. An older run's kept only identical images together."""
    versions = dataset, dataset.without_fingerprints()
    return next((each for each in versions if data_digest(each, spec.protocol) == spec.data_digest), None)


def facts_of(dataset: Dataset, images: Sequence[int] | Array) -> dict[str, Array]:
    """The name, patient and grade of each of these images, and its dataset if there are several."""
    rows = [(sample.name, sample.patient or "", sample.grade) for sample in dataset.samples]
    facts = dict(zip(("image", "patient", "truth"), map(np.array, zip(*rows, strict=True)), strict=True))
    if len(ranges := ranges_of(dataset)) > 1:
        facts["dataset"] = np.repeat(list(ranges), [len(own) for own in ranges.values()])
    return {name: values[images] for name, values in facts.items()}


def facts_of_tested(dataset: Dataset, splits: Sequence[Split]) -> dict[str, Array]:
    """The facts of the test images in the dataset's order, with each one's `group` and whether it was `seen`."""
    seen = {n: each for split in splits for n, each in zip(split.test, seen_images(dataset, split), strict=True)}
    tested, groups = sorted(seen), list[int]()
    for images in ranges_of(dataset).values():  # each dataset alone, so that its groups are the same in every run
        first = max(groups, default=-1) + 1
        groups += [first + each for each in group_numbers([dataset.samples[n] for n in tested if n in images])]
    return {**facts_of(dataset, tested), "group": np.array(groups), "seen": np.array([seen[n] for n in tested])}


@dataclass(frozen=True)
class Known:
    """The training and separate validation images of all of a run's models."""

    pixels: Set[str]
    patients: Set[str]
    """Under `dg` and `esdg`, each is prefixed with its dataset's name, as `join` does."""
    fingerprints: Set[str] = frozenset()

    @classmethod
    def recorded_in(cls, folder: RunFolder) -> "Known | None":
        stored = folder.predictions(*_KNOWN)
        return cls(*({*array.astype(str).tolist()} for array in stored.values())) if stored else None

    @classmethod
    def of_splits(cls, dataset: Dataset, splits: Sequence[Split]) -> "Known":
        samples = [dataset.samples[n] for each in splits for n in (*each.train, *(each.validation or ()))]
        patients = {each.patient for each in samples if each.patient}
        return cls({each.pixel_digest for each in samples}, patients, {each.fingerprint for each in samples} - {""})

    def arrays(self) -> dict[str, Array]:
        columns = (self.pixels, bytes), (self.patients, str), (self.fingerprints, bytes)
        return {name: np.array(sorted(own), kind) for name, (own, kind) in zip(_KNOWN, columns, strict=True)}

    def copies_among(self, samples: Sequence[Sample]) -> list[bool]:
        """Whether each sample is a copy of a known image."""
        family = families(frozenset({*self.fingerprints, *(each.fingerprint for each in samples)}))
        known = {family[each] for each in self.fingerprints}
        return [each.pixel_digest in self.pixels or family.get(each.fingerprint) in known for each in samples]
