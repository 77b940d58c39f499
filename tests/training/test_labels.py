"""`train_fraction` and `label_noise`."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from drbench.metrics import qwk
from drbench.results.summarising import note_corrections, stored_predictions
from drbench.training.draws import noisy_grades, with_fraction
from drbench_datasets.dataset import load_dataset
from drbench_datasets.protocols import Split
from support import FROZEN, dataset_of, plan, predictions, train_here

PATIENTS = dataset_of([(n // 2 % 5 if n < 400 else 0, "train", f"p{n // 2}", f"pixels{n}") for n in range(1000)])
SPLIT = Split(list(range(300)) + list(range(400, 900)), list(range(300, 400)), list(range(900, 1000)))


@given(st.floats(0.01, 1), st.floats(0.01, 1), st.integers(0, 99))
def test_fractions_nest_keep_patients_whole_and_are_stratified(one, other, seed):
    small, large = (with_fraction(SPLIT, PATIENTS, each, seed) for each in sorted([one, other]))
    assert small.test == SPLIT.test
    for part in ("train", "validation"):
        few, more, whole = (getattr(each, part) for each in (small, large, SPLIT))
        assert set(few) <= set(more) <= set(whole) and {index ^ 1 for index in few} == set(few)
        counts, totals = (Counter(PATIENTS.samples[n].grade for n in each) for each in (few, whole))
        assert all(counts[grade] > 0 and abs(counts[grade] - min(one, other) * totals[grade]) <= 2 for grade in totals)


def test_seeds_draw_other_patients():
    assert with_fraction(SPLIT, PATIENTS, 0.5, 0).train != with_fraction(SPLIT, PATIENTS, 0.5, 1).train


def test_noise_moves_that_share_of_the_grades_to_a_neighbour():
    truth, some, more = (noisy_grades(PATIENTS, share, 3) for share in (0, 0.1, 0.3))
    assert truth.tolist() == [sample.grade for sample in PATIENTS.samples]
    assert set(more - truth) == {-1, 0, 1} and set(more) == set(range(5))
    assert 0.26 < np.mean(more != truth) < 0.34 and np.array_equal(more[some != truth], some[some != truth])


def test_all_methods_get_the_same_labels_and_the_test_images_keep_theirs(places):
    [plain] = train_here(places, "mse", *FROZEN, protocol="cv")
    changed = train_here(places, "mse,ridge", *FROZEN, "train_fraction=0.5", "label_noise=0.5", protocol="cv")
    clean, first, second = map(predictions, (plain, *changed))
    assert all(np.array_equal(clean[key], first[key]) for key in ("image", "truth", "split", "seen"))
    assert all(np.array_equal(first[key], second[key]) for key in ("select_image", "select_truth"))
    truth = dict(zip(clean["image"], clean["truth"], strict=True))
    assert set(np.abs(first["select_truth"] - [truth[name] for name in first["select_image"]])) == {0, 1}
    counts = [[fit.grade_counts for fit in folder.fits()] for folder in (plain, *changed)]
    assert counts[1] == counts[2] and np.sum(counts[1]) < 0.65 * np.sum(counts[0])
    metrics = changed[0].history()[-1].metrics
    for prefix in ("", "select_"):
        assert np.isclose(metrics[f"{prefix}qwk"], qwk(first[f"{prefix}truth"], first[f"{prefix}grade"][-1]))


def test_validation_images_that_are_the_test_images_stay_as_they_are(places):
    [plain], [changed] = (
        train_here(places, "mse", *FROZEN, *own) for own in ([], ["train_fraction=0.3", "label_noise=1"])
    )
    clean, found = predictions(plain), predictions(changed)
    assert np.array_equal(clean["truth"], found["truth"])
    assert np.isclose(changed.history()[-1].metrics["qwk"], qwk(clean["truth"], found["grade"][-1]))


def test_naming_the_patients_gives_a_fraction_a_new_id(places):
    def ids():
        return [run.spec.run_id for run in plan(places, "mse", "train_fraction=1,0.5")]

    before, names = ids(), [each.name for each in load_dataset(places.root, "aptos", places.cache).samples]
    card = places.root.path / "cards/aptos.json"
    patients = {name: str(index // 2) for index, name in enumerate(names)}
    card.write_text(json.dumps({**json.loads(card.read_text()), "patients": patients}))
    assert [old == new for old, new in zip(before, ids(), strict=True)] == [True, False]


def test_a_correction_leaves_a_fractions_validation_images_aligned(places):
    [folder] = train_here(places, "mse", *FROZEN, "train_fraction=0.3", protocol="holdout")
    dataset = load_dataset(places.root, "aptos", places.cache)
    assert note_corrections(places.store, {"aptos": replace(dataset, card=replace(dataset.card, fundus=False))}) == 1
    stored = stored_predictions(folder)
    assert len(stored["select_patient"]) == len(stored["select_truth"])
