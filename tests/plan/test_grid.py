from pathlib import Path
from types import SimpleNamespace

import pytest

from drbench.errors import InputError
from drbench.plan.runs import plan_runs
from drbench.plan.study import read_study
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root
from support import EXAMPLE, command


def grid(methods="dodr", *assignments, backbones=None, **flags):
    study, warnings = read_study(methods=methods, settings=assignments, backbone=backbones, **flags), []
    return SimpleNamespace(runs=plan_runs(study, Root(Path("absent")), warn=warnings.append), warnings=warnings)


def variants(*arguments, **flags):
    return [run.variant for run in grid(*arguments, datasets="aptos", seeds="0", **flags).runs]


def test_the_default_is_the_papers_recipe_on_its_four_datasets():
    runs = grid("dodr,corn").runs
    assert {(run.variant.name, run.variant.backbone.name, run.dataset, run.seed) for run in runs} == {
        (method, "vit-b16", dataset, seed)
        for method in ("dodr", "corn")
        for dataset in ("aptos", "messidor", "deepdr", "ddr")
        for seed in (0, 1, 2)
    }
    recipe = {"epochs": 100, "lr": 1e-4, "batch_size": 128, "trainable_blocks": "all", "lambda": 1, "k": 25}
    assert len(runs) == 24 and runs[0].variant.settings.items() >= recipe.items()


def test_lists_as_people_type_them():
    runs = grid(" DODR, corn,dodr,", datasets="IDRiD,all,aptos", seeds="0, 00,1", backbones="tiny,Tiny").runs
    assert len(runs) == 2 * 5 * 2


def test_seeds_may_be_ranges():
    assert [run.seed for run in grid(datasets="aptos", seeds="0-2, 7,1 - 3").runs] == [0, 1, 2, 7, 3]


def test_a_setting_that_a_method_lacks_does_not_multiply_its_runs():
    found = [(each.name, each.overrides) for each in variants("mse,dodr", "lambda=0.5,1,1.0")]
    assert found == [("mse", {}), ("dodr", {"lambda": 0.5}), ("dodr", {})]


def test_flags_beat_the_profile_and_scoped_flags_beat_general_ones():
    found = variants("mse,dodr", "dodr.epochs=7", "epochs=5", "tiny.lr=0.5", profile="laptop", backbones="tiny,vit-b16")
    assert [(each.recipe.epochs, each.recipe.lr, each.recipe.trainable_blocks) for each in found] == [
        (5, 0.5, 1),
        (5, 1e-3, 1),
        (7, 0.5, 1),
        (7, 1e-3, 1),
    ]


def test_a_setting_without_effect_is_pointed_out():
    assert grid("mse", "lambda=2").warnings == ["--set lambda has no effect on these methods and backbones."]


def test_every_unknown_name_gets_a_suggestion_at_once():
    with pytest.raises(InputError) as raised:
        grid("dodrr", "lamda=1", "dorr.k=3", datasets="aptso", backbones="vit-b17", profile="labtop")
    for guess, problem in zip(
        ["dodr", "aptos", "vit-b16", "laptop", "lambda", "dodr"], raised.value.problems, strict=True
    ):
        assert f"Did you mean '{guess}'?" in problem


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epochs", "KEY=VALUE"),
        ("epochs=", "KEY=VALUE"),
        ("epochs=0", "epochs must be between 1 and"),
        ("epochs=2.5", "epochs must be a whole number"),
        ("lr=nan", "lr must be a number"),
        ("lr=0", "lr must be above 0"),
        ("k=0", "k must be at least 1"),
        ("lambda=-1", "lambda must be at least 0"),
        ("directed=maybe", "directed must be true or false"),
        ("trainable_blocks=some", "a whole number or all"),
        ("mse.k=3", "Unknown setting of mse 'k'"),
        ("k=" + ",".join(map(str, range(1, 9000))), "the limit is 100,000"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_setting_names_its_cause(assignment, message):
    with pytest.raises(InputError, match=message):
        grid("dodr", assignment)


@pytest.mark.parametrize("seeds", ["-1", "a", "1.5", ",", "all", "4-0", "0-", "0-2-4", "0-999999999"])
def test_bad_seeds_are_refused(seeds):
    with pytest.raises(InputError, match="--seeds"):
        grid(seeds=seeds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--methods mse --set decode=mean", "needs probabilities"),
        ("--methods mse --backbone tiny --set trainable_blocks=4", "at most 3"),
        ("--methods mse --datasets few --protocol cv", "too few"),
        ("--methods mse --datasets broken", "is missing"),
        ("--methods mse --devices first", "--devices"),
        ("--methods mine --plugin mine.py", "breaks the method contract"),
    ],
)
def test_a_dry_run_refuses_what_the_real_run_refuses(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("aptos", "few", "broken"):
        generate(Root(Path("data")), name, train=5, crossval=2 if name == "few" else 5)
    next(Path("data/images/broken").rglob("*.png")).unlink()
    Path("mine.py").write_text(EXAMPLE.replace("features.pooled", "features.pooled.detach()"))
    words = ["run", "--profile", "smoke", *([] if "--datasets" in flags else ["--datasets", "aptos"]), *flags.split()]
    said = [command(*words, *mode, status=2) for mode in ([], ["--dry-run"], ["--dry-run", "--json"])]
    assert all(cause in each for each in said) and not Path("results").exists()


def test_a_dry_run_checks_the_models_without_data_or_weights_and_slurms_options_without_slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["run", "--methods", "mse", "--backbone", "retfound", "--dry-run", "--json"]
    assert "needs probabilities" in command(*words, "--set", "decode=mean", status=2)
    assert "--time" in command(*words, "--executor", "slurm", "--time", "soon", status=2)
