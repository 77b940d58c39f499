"""Which images train, which choose the epoch, and which are reported."""

from dataclasses import dataclass

from drbench_datasets.dataset import Dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import digest_of
from drbench_datasets.splitting import choose_groups, linked_groups

PROTOCOLS = ("paper", "holdout")
HOLDOUT_SHARE = 0.15


@dataclass(frozen=True)
class Roles:
    """Indices into a dataset's samples."""

    train: list[int]
    select: list[int] | None
    """None where the reported images also choose the epoch."""
    report: list[int]
    digest: str
    """Of the data and of these roles."""


def assign_roles(dataset: Dataset, protocol: str) -> Roles:
    train, crossval, test = map(dataset.indices, ("train", "crossval", "test"))
    if protocol == "paper":
        return Roles(train, None, crossval, dataset.digest)
    if test:
        return Roles(train, crossval, test, dataset.digest)
    # The epoch is chosen on nothing that is linked to a trained or a reported image.
    samples = dataset.samples
    groups = [group for group in linked_groups(samples) if all(samples[index].split == "train" for index in group)]
    held = choose_groups(groups, [samples[index].grade for index in train], HOLDOUT_SHARE, seed=0)
    if not 0 < len(held) < len(train):
        raise DataError(
            f"{dataset.card.title} has too few independent training images to hold some out. Use --protocol paper."
        )
    select = sorted(held)
    return Roles([index for index in train if index not in held], select, crossval, digest_of([dataset.digest, select]))
