import io

import numpy as np
import pandas as pd
import pytest

from drbench.api import load_run
from drbench.errors import InputError
from drbench.inference.sets import least_coverage, vote
from support import FROZEN, command, predictions, train_here

ENDS = ["lowest_grade", "highest_grade"]


@pytest.mark.parametrize("method", ["mse", "ce"])
def test_the_ranges_cover_just_the_conformal_share_of_the_validation_images(places, method):
    [folder] = train_here(places, method, *FROZEN, "epochs=3", "lr=0.001")
    stored, model = predictions(folder), load_run(folder.run_id, places.store.path)
    files, truth = [places.root.images / name for name in stored["image"]], stored["truth"]
    graded = model.predict(files, crop=False, sets=0.8)
    assert list(graded) == ["path", "grade", "score", *ENDS, "problem"] and len(files) == 15
    assert graded.grade.between(graded.lowest_grade, graded.highest_grade).all()
    # ⌈16 × 0.8⌉ = 13. The thirteenth lies on the limit, and rounding may put it on either side.
    assert pd.Series(truth).between(graded.lowest_grade, graded.highest_grade).sum() in (12, 13)
    pd.testing.assert_frame_equal(graded.drop(columns=ENDS), model.predict(files, crop=False))

    for level, cause in {0.95: "0.937", 90: "between 0 and 1", 0: "between 0 and 1", np.nan: "between"}.items():
        with pytest.raises(InputError, match=cause):
            model.predict(files, sets=level)
    folder.predictions_file.unlink()
    assert "--sets" in command(
        "predict", folder.run_id, *files, "--sets", 0.8, "--results", places.store.path, status=2
    )


def test_folds_and_runs_vote_and_the_command_says_what_that_can_cost(places):
    ids = [
        train_here(places, name, *FROZEN, protocol=each)[0].run_id for name, each in (("corn", "cv"), ("ce", "paper"))
    ]
    files, results = sorted(places.root.images.rglob("*.*"))[:12], places.store.path
    first, second = (load_run(each, results).predict(files, sets=0.7) for each in ids)
    both = load_run(ids, results).predict(files, sets=0.7, probabilities=True)
    assert first.grade.between(first.lowest_grade, first.highest_grade).all()
    assert both.lowest_grade.tolist() == np.minimum(first.lowest_grade, second.lowest_grade).tolist()
    assert both.highest_grade.tolist() == np.maximum(first.highest_grade, second.highest_grade).tolist()
    np.testing.assert_allclose(both.filter(like="probability").sum(axis=1), 1, atol=1e-5)
    options = *files, "--sets", 0.7, "--results", results
    printed = command("predict", ",".join(ids), *options, "--probabilities")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(printed)), both)
    assert "to 50%" in command("predict", ids[0], *options, with_notes=True)
    assert "at worst" not in command("predict", ids[1], *options, with_notes=True)


@pytest.mark.parametrize("models", [1, 2, 3, 4, 5])
def test_the_least_coverage_is_that_of_voters_who_err_together_in_the_worst_way(models):
    """Each misses 10% of the images, and always with just enough others to carry the vote."""
    found, majority = np.zeros((models, 2, 60), int), models // 2 + 1
    for miss in range(6 * models):
        found[miss % models, :, miss // majority] = 1
    assert np.mean(vote(list(found))[0] == 0) == pytest.approx(least_coverage(0.9, [models]))
    assert np.mean(vote(list(1 - found))[1] == 1) == pytest.approx(least_coverage(0.9, [models]))
    assert least_coverage(0.9, [1] * models) == pytest.approx(least_coverage(0.9, [models]))
