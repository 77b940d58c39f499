from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drbench_datasets.errors import DataError
from drbench_datasets.protocols import PROTOCOLS, data_digest, make_splits, scored_images
from support import dataset_of


@settings(max_examples=25)
@given(st.integers(0, 1000), st.booleans())
def test_every_image_is_tested_once_by_a_model_that_shares_nothing_with_it(seed, with_patients):
    rng = np.random.default_rng(seed)
    grades = rng.choice(5, 600, p=[0.5, 0.1, 0.25, 0.1, 0.05])
    patients = [f"p{rng.integers(600)}" if with_patients else None for _ in grades]
    rows = zip(grades.tolist(), rng.choice(["train", "crossval", "test"], 600), patients, strict=True)
    dataset = dataset_of((*row, f"x{rng.integers(9000)}") for row in rows)
    splits, available = make_splits(dataset, "cv", seed), Counter(grades)
    assert len(splits) == 5 and sorted(index for split in splits for index in split.test) == list(range(600))
    for split in splits:
        parts = split.train, split.validation, split.test
        assert sorted(index for part in parts for index in part) == list(range(600))
        train, select, test = (
            {link for index in part for link in (patients[index], dataset.samples[index].pixel_digest)} - {None}
            for part in parts
        )
        assert not (train & select or train & test or select & test)
        assert all(abs(count - available[grade] / 5) <= 3 for grade, count in Counter(grades[split.test]).items())
        assert set(grades[split.validation]) == set(range(5)) and 0.12 < len(split.validation) / 480 < 0.18


def test_a_seed_has_its_own_folds_and_they_stay_the_same_between_releases():
    dataset = dataset_of((n % 2, "train", None, str(n)) for n in range(30))
    first, second = (make_splits(dataset, "cv", seed)[0] for seed in (0, 1))
    assert (first.test, first.validation) == ([3, 13, 19, 20, 22, 26], [0, 14, 21, 27])
    assert second.test != first.test


def test_the_digest_follows_which_images_share_a_patient_and_not_the_patients_names():
    def digests(patient_of):
        dataset = dataset_of((n % 2, "train", patient_of(n), str(n)) for n in range(40))
        return data_digest(dataset, "cv"), data_digest(dataset, "paper")

    found = [digests(each) for each in (lambda n: None, lambda n: f"a{n // 2}", lambda n: f"a{n // 4}")]
    assert len({cv for cv, _ in found}) == 3 and len({paper for _, paper in found}) == 1
    assert digests(lambda n: f"b{n // 2}") == found[1]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([(n % 2, f"p{n % 4}", str(n)) for n in range(200)], "too few independent patients for five folds: 4,"),
        ([(n % 2, None, str(n % 8)) for n in range(200)], "too few distinct images for five folds: 8,"),
        ([(int(n < 4), None, str(n)) for n in range(200)], "each needs 5 distinct images, and grade 1 has 4"),
        ([(int(n < 12), f"p{n // 4}", str(n)) for n in range(200)], "5 independent patients, and grade 1 has 3"),
    ],
)
def test_too_few_for_five_folds_is_refused_with_the_remedy(rows, cause):
    with pytest.raises(DataError, match=f"{cause}.*--protocol holdout"):
        make_splits(dataset_of((grade, "train", patient, pixels) for grade, patient, pixels in rows), "cv", 0)


@pytest.mark.parametrize("protocol", [name for name in PROTOCOLS if not PROTOCOLS[name].spans_datasets])
def test_the_tested_images_are_those_of_all_splits(protocol):
    dataset = dataset_of((n % 2, "train" if n < 40 else "crossval", None, str(n)) for n in range(50))
    splits = make_splits(dataset, protocol, 0)
    assert scored_images(dataset, protocol) == sorted(index for split in splits for index in split.test)
