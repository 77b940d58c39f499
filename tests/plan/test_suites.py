import csv
from importlib import resources

import pytest
from safetensors.torch import save_file

from drbench.core.backbones import backbone_card
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.training.assembly import outline_backbone
from support import grid_of, plan, train_here

PUBLISHED = resources.files("drbench.report") / "published.csv"


def runs(suite, **flags):
    return grid_of(suite=suite, **flags).runs


def pairs(suite, **flags):
    return [(run.variant.name, run.variant.backbone.name) for run in runs(suite, datasets="ddr", seeds="0", **flags)]


@pytest.mark.parametrize("profile", ["paper", "laptop", "smoke"])
def test_each_suite_plans_the_papers_number_of_runs(profile):
    sizes = {"table1": 132, "table2": 120, "fig2": 132, "paper": 324, "stage-aware": 3}
    assert {suite: len(runs(suite, profile=profile)) for suite in sizes} == sizes


@pytest.mark.parametrize("table", ["1", "2"])
def test_the_tables_cells_are_the_published_ones(table):
    rows = csv.DictReader(PUBLISHED.read_text().splitlines())
    published = {(row["method"], row["backbone"], row["dataset"]) for row in rows if row["table"] == table}
    assert {(run.variant.name, run.variant.backbone.name, run.dataset) for run in runs(f"table{table}")} == published


def test_flags_narrow_a_suite_and_add_what_it_lacks():
    assert pairs("table1", backbones="retfound") == [("mse", "retfound"), ("aordr", "retfound"), ("dodr", "retfound")]
    assert pairs("table2", methods="corn,mse", backbones="vit-b16") == [("corn", "vit-b16"), ("mse", "vit-b16")]
    assert pairs("table1", methods="corn,stage-aware") == [("corn", "vit-b16"), ("stage-aware", "resnet50")]
    assert {backbone for _, backbone in pairs("table2", backbones="tiny")} == {"tiny"}
    assert len(pairs("fig2", methods="mse")) == 4 and len(pairs("fig2", assignments=["k=25"])) == 7
    assert {run.dataset for run in runs("stage-aware", datasets="idrid")} == {"idrid"}
    with pytest.raises(InputError, match="none of these methods"):
        pairs("table1", methods="corn", backbones="retfound")


def test_stage_aware_is_three_parts_that_also_work_with_other_methods(places):
    [run, *_] = runs("stage-aware")
    recipe = run.variant.recipe
    assert (run.dataset, run.variant.backbone.name) == ("aptos", "resnet50")
    assert (recipe.preprocess, recipe.dropout, recipe.trainable_blocks) == ("green-clahe", 0.3, 1)
    folders = train_here(
        places, "stage-aware,corn,ord2seq", "preprocess=green-clahe", "dropout=0.3", backbones="resnet50"
    )
    assert len(folders) == 3 and len(list(places.cache.rglob("*.bin"))) == 2  # one cache of images, one of stages


def test_a_method_and_backbone_that_cannot_go_together_are_refused(places, tmp_path):
    model = outline_backbone(backbone_card("timm:resnet10t"), Recipe()).model.to_empty(device="cpu")
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"ord2seq cannot be built on timm:resnet10t.*gives only one"):
        plan(
            places,
            "ord2seq",
            "image_size=32",
            f"weights={tmp_path}/w.safetensors",
            backbones="timm:resnet10t",
            profile="laptop",
        )
