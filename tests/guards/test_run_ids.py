"""The run ids that 7c89499 gave. The file beside this one must never change."""

import json
from pathlib import Path

import pytest

from drbench.plan.checks import _Data, _spec
from drbench.plan.runs import plan_runs
from drbench.plan.study import read_study
from drbench_datasets.cards import Card
from drbench_datasets.dataset import Dataset
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root
from support import REPOSITORY

PACK = REPOSITORY / "results/reference"
IDS = json.loads(Path(__file__).with_name("run_ids.json").read_text())
EARLIER_RECIPE = ("start=random", "min_epoch_steps=0", "threshold_lr=1", "isolate_variance=false")
"""What the changelog gives for the profiles other than `paper`."""


@pytest.fixture(scope="module")
def digests():
    """Of the reference study's data and weights. Where it has none, a name stands in for the digest."""
    specs = [json.loads(file.read_bytes())["spec"] for file in PACK.glob("*.json")]
    data = {(spec["protocol"], spec["dataset"]): spec["data_digest"] for spec in specs}
    return data | {spec["backbone"]: spec["weights"]["weights"] for spec in specs}


@pytest.mark.parametrize("name", ["--suite paper", *sorted(file.name for file in PACK.glob("*.toml"))])
def test_a_study_keeps_its_run_ids(digests, tmp_path, name):
    generate(root := Root(tmp_path), "messidor2-part", train=5, crossval=5)
    study = read_study(PACK / name, settings=EARLIER_RECIPE) if name.endswith(".toml") else read_study(suite="paper")
    ids = []
    for run in plan_runs(study, root):
        dataset, backbone = Dataset(Card(run.dataset, run.dataset), ()), run.variant.backbone.name
        data = _Data(dataset, digests.get((run.protocol, run.dataset), run.dataset), [], [], dataset)
        files = {
            "weights": digests.get(backbone, backbone),
            **{key: key for key in run.variant.method.method.pretrained},
        }
        ids.append(_spec(run, data, files, "").run_id)
    assert sorted(ids) == IDS[name]
