from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from drbench.core.fits import choose_epoch, chosen_epoch
from drbench_datasets.protocols import make_splits
from support import dataset_of, plan, predictions, train_here


@given(st.integers(0, 1000), st.booleans())
def test_the_held_out_part_is_stratified_and_shares_nothing_with_the_rest(seed, with_patients):
    rng = np.random.default_rng(seed)
    grades = rng.choice(5, 600, p=[0.5, 0.1, 0.25, 0.1, 0.05])
    dataset = dataset_of(
        (
            int(grade),
            "train" if n < 500 else "crossval",
            f"p{rng.integers(600)}" * with_patients or None,
            f"x{rng.integers(9000)}",
        )
        for n, grade in enumerate(grades)
    )
    split = make_splits(dataset, "holdout", 0)[0]
    assert sorted(split.train + split.validation) == list(range(500)) and split.test == list(range(500, 600))

    def links(indices):
        return {
            link for index in indices for link in (dataset.samples[index].patient, dataset.samples[index].pixel_digest)
        }

    assert links(split.validation) & links(split.train + split.test) <= {None}
    held, available = Counter(grades[split.validation]), Counter(grades[:500])
    assert all(0.06 < held[grade] / available[grade] < 0.21 for grade in range(5))


def test_the_held_out_part_stays_the_same_between_releases():
    assert make_splits(dataset_of((n % 2, "train", None, str(n)) for n in range(40)), "holdout", 0)[0].validation == [
        7,
        15,
        18,
        20,
        25,
        36,
    ]


def test_a_real_test_split_is_used():
    split = make_splits(dataset_of((0, split, None, split) for split in ("train", "crossval", "test")), "holdout", 0)[0]
    assert (split.train, split.validation, split.test) == ([0], [1], [2])


def test_a_holdout_run_chooses_on_the_held_out_images_and_never_trains_on_them(places):
    settings = ("mse", "epochs=12", "batch_size=8", "lr=3e-3")
    [folder] = train_here(places, *settings, protocol="holdout")
    stored, history = predictions(folder), folder.history()
    assert all("/train-" in name for name in stored["select_image"]) and all(
        "/crossval-" in name for name in stored["image"]
    )
    curves = {key: [epoch.metrics[key] for epoch in history] for key in history[0].metrics}
    assert (
        chosen_epoch(history).epoch
        == choose_epoch(curves["select_qwk"], curves["select_f1"])
        != choose_epoch(curves["qwk"], curves["f1"])
    )
    assert plan(places, *settings)[0].folder.run_id != folder.run_id

    train_list = places.root.split_lists("aptos")["train"]
    lines = train_list.read_text().splitlines(keepends=True)
    train_list.write_text("".join(line for line in lines if line.split()[0] not in stored["select_image"]))
    np.testing.assert_allclose(predictions(train_here(places, *settings)[0])["score"], stored["score"], atol=1e-4)
