import math

import pytest

from drbench.errors import InputError
from drbench.plan.runs import plan_runs
from drbench.plan.study import read_study
from drbench.training.tuning import draw_trials
from drbench_methods.registry import registry
from support import ABSENT, grid_of, plan, train_here

PLUGIN = """
from dataclasses import dataclass
from drbench_methods import Range, mse

class Mine(mse.Mse):
    name = "mine"
    search_space = SPACE

    @dataclass(frozen=True)
    class Config:
        delta: float = 1.0
        steps: int = 2
        kind: str = "a"

        def __post_init__(self):
            if self.delta < 0:
                raise ValueError("delta must not be negative")
            assert self.delta < 1000

    def __init__(self, task, config):
        super().__init__(task, config)
        assert config.kind != "broken"
"""


def grid(methods="dodr", *assignments, **flags):
    flags = {"datasets": "aptos", "seeds": "0", "profile": "frozen", "protocol": "cv", "tune": 8, **flags}
    return grid_of(methods, assignments=assignments, **flags)


def trials(*arguments, **flags):
    variants = [run.variant for run in grid(*arguments, **flags).runs]
    return [list(draw_trials(variant.search_space, variant.tune).values()) for variant in variants]


def plugin(folder, space):
    (folder / "mine.py").write_text(PLUGIN.replace("SPACE", space))
    return [folder / "mine.py"]


def test_the_draws_stay_the_same_between_releases_and_more_trials_add_to_fewer():
    assert trials(tune=3) == [
        [
            {},
            {"lr": 0.00316, "weight_decay": 0.001, "dropout": 0.125, "lambda": 0.316, "k": 32},
            {"lr": 0.000316, "weight_decay": 0.1, "dropout": 0.375, "lambda": 3.16, "k": 18},
        ]
    ]
    assert trials(tune=20)[0][:8] == trials(tune=8)[0]


def test_every_method_gets_the_same_shared_draws_and_they_cover_the_space():
    [shared] = trials("mse")
    for found in trials(",".join(registry().keys() - {"stage-aware", "ridge", "logistic"})):
        assert [{key: trial[key] for key in shared[1]} for trial in found[1:]] == shared[1:] and found[0] == {}
    assert {math.floor(2 * math.log10(trial["lr"]) + 0.01) for trial in shared[1:]} == {-8, -7, -6, -5}


def test_what_a_flag_a_suite_or_a_preset_fixes_is_not_drawn_and_moves_no_other_draw():
    def without(key, found):
        return [{name: value for name, value in trial.items() if name != key} for trial in found]

    [whole], [mse] = trials("dodr"), trials("mse")
    assert trials("dodr", "lr=0.001") == [without("lr", whole)]
    assert trials("dodr-no-msd") == [whole] and trials("stage-aware") == [without("dropout", mse)]
    swept = trials(None, suite="fig2")
    assert swept.count(without("lambda", whole)) == 4 and swept.count(without("k", whole)) == 5


def test_a_setting_fixed_at_its_default_still_sets_a_tuned_run_apart(places):
    flags = {"protocol": "holdout", "tune": 3}
    specs = [plan(places, "dodr", *given, **flags)[0].spec for given in ([], ["k=25"])]
    assert specs[0].run_id != specs[1].run_id and specs[1].description.overrides == {"epochs": 2, "k": 25}
    ids = [plan(places, "dodr", protocol="holdout", tune=tune)[0].spec.run_id for tune in (None, 1, 2)]
    assert ids[0] == ids[1] != ids[2] != specs[0].run_id


def test_with_nothing_left_to_draw_it_says_so_and_trains_once(places):
    fixed = ("lr=0.01", "weight_decay=0", "dropout=0")
    assert "nothing to draw for mse" in grid("mse", *fixed).warnings[0]
    assert len(train_here(places, "mse", *fixed, protocol="holdout", tune=4)[0].fits()) == 1


def test_a_plugin_declares_ranges_and_lists(tmp_path):
    space = '{"delta": Range(1, 1.001), "steps": Range(1, 100, log=True), "kind": ["a", "b"]}'
    [[_, *drawn]] = trials("mine", plugins=plugin(tmp_path, space))
    assert len({trial["delta"] for trial in drawn}) == 7 and all(1 < trial["delta"] < 1.001 for trial in drawn)
    assert all(type(trial["steps"]) is int for trial in drawn) and {trial["kind"] for trial in drawn} == {"a", "b"}


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ('["delta"]', "must be a dict"),
        ('{"detla": [1, 2]}', "Did you mean 'delta'"),
        ('{"lr": Range(1e-4, 1)}', "lr is not the method's to tune"),
        ('{"delta": (0.1, 10)}', r"a Range\(low, high\) or a list"),
        ('{"delta": []}', "or a list of values"),
        ('{"delta": Range(2, 1)}', "from low to high"),
        ('{"delta": Range(0, 1, log=True)}', "above 0"),
        ('{"delta": Range(0, float("inf"))}', "delta must be a number"),
        ('{"delta": Range(-1, 1)}', "must not be negative"),
        ('{"delta": Range(1, 2000)}', "its Config raised AssertionError"),
        ('{"steps": Range(0.5, 3)}', "steps must be a whole number"),
        ('{"kind": Range(0, 1)}', "kind is no number"),
        ('{"kind": ["a", "broken"]}', "with kind=broken from its search_space"),
    ],
)
def test_a_bad_search_space_is_refused_before_training_and_only_when_tuning(places, tmp_path, space, cause):
    flags = {"plugins": plugin(tmp_path, space), "protocol": "holdout"}
    with pytest.raises(InputError, match=rf"mine\.py, line \d+: mine .*{cause}"):
        plan(places, "mine", tune=4, **flags)
    assert not places.store.path.exists() and plan(places, "mine", **flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"protocol": "paper"}, "nothing to select on.*--protocol cv"),
        *(({"tune": n}, "from 1 to") for n in (0, 1001)),
        ({"tune": 2.5}, "integer"),
    ],
)
def test_tuning_that_cannot_work_is_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        plan_runs(read_study(**{"methods": "dodr", "protocol": "cv", "tune": 8, **flags}), ABSENT)


def test_a_plugin_keeps_a_name_and_a_field_that_are_also_ours(places, tmp_path):
    text = PLUGIN.replace("SPACE", "{}").replace('"mine"', '"dinov2-s"').replace("steps: int = 2", 'neck: str = "thin"')
    (tmp_path / "mine.py").write_text(text)
    planned = grid("dinov2-s", "neck=wide", plugins=[tmp_path / "mine.py"], tune=None)
    assert (planned.runs[0].variant.config.neck, planned.runs[0].variant.recipe.neck) == ("wide", 256)
    mixed = grid("mse,corn,dinov2-s", "neck=wide", "corn.neck=8", plugins=[tmp_path / "mine.py"], tune=None)
    assert [run.variant.recipe.neck for run in mixed.runs] == [256, 8, 256]
    assert "its own setting neck" in planned.warnings[1] and "also the name of a backbone" in planned.warnings[0]
    [folder] = train_here(places, "dinov2-s", "neck=wide", plugins=[tmp_path / "mine.py"])
    assert folder.spec.config == {"neck": "wide"} and folder.spec.recipe.neck == 0
