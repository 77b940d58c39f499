from dataclasses import asdict, dataclass, replace

import pytest

from drbench.core.spec import Recipe, RunSpec
from support import made_up_spec

BASE = made_up_spec()


def test_ids_stay_the_same_between_releases():
    assert BASE.run_id == "b0c82c8f71aa37e0"


@pytest.mark.parametrize(
    "change",
    [
        {"recipe": Recipe(lr=1e-3)},
        {"config": {"k": 3}},
        {"method_version": "2"},
        {"pipeline_version": 99},
        {"weights": {"weights": "other"}},
        {"data_digest": "other"},
        {"tune": 4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_whatever_changes_results_changes_the_cell_and_the_id(change):
    changed = replace(BASE, **change)
    assert changed.cell_id != BASE.cell_id and changed.run_id != BASE.run_id


def test_seeds_share_a_cell():
    assert replace(BASE, seed=1).cell_id == BASE.cell_id and replace(BASE, seed=1).run_id != BASE.run_id


def test_a_setting_added_later_leaves_old_ids_alone():
    @dataclass(frozen=True)
    class Later(Recipe):
        later: int = 0

    assert replace(BASE, recipe=Later()).run_id == BASE.run_id != replace(BASE, recipe=Later(later=5)).run_id


def test_titles_are_stored_but_not_hashed():
    renamed = made_up_spec(title="Another title")
    assert renamed.run_id == BASE.run_id
    assert RunSpec.from_dict(asdict(renamed)).description.method_title == "Another title"
