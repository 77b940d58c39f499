"""The run ids and the numbers that 7c89499 gave. The files beside this one must never change."""

import gzip
import io
import json
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from drbench.plan.checks import _Data, _spec
from drbench.plan.runs import plan_runs
from drbench.plan.study import read_study
from drbench_datasets.cards import Card
from drbench_datasets.dataset import Dataset
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root
from support import command, unpack_release

IDS = json.loads(Path(__file__).with_name("run_ids.json").read_text())
EARLIER_RECIPE = ("start=random", "min_epoch_steps=0", "threshold_lr=1", "isolate_variance=false")
"""What the changelog gives for the profiles other than `paper`."""


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """That release's reference study."""
    try:
        return unpack_release(tmp_path_factory.mktemp("release") / "files", "7c89499", "results") / "results/reference"
    except subprocess.CalledProcessError:
        pytest.skip("needs the repository's history")


@pytest.fixture(scope="module")
def digests(pack):
    """Of the reference study's data and weights. Where it has none, a name stands in for the digest."""
    specs = [json.loads(file.read_bytes())["spec"] for file in pack.glob("*.json")]
    data = {(spec["protocol"], spec["dataset"]): spec["data_digest"] for spec in specs}
    return data | {spec["backbone"]: spec["weights"]["weights"] for spec in specs}


@pytest.mark.parametrize("name", IDS)
def test_a_study_keeps_its_run_ids(pack, digests, tmp_path, name):
    generate(root := Root(tmp_path), "messidor2-part", train=5, crossval=5)
    study = read_study(pack / name, settings=EARLIER_RECIPE) if name.endswith(".toml") else read_study(suite="paper")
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


def test_as_published_every_csv_file_has_the_rows_and_numbers_that_7c89499_gave(pack, tmp_path):
    """But for the corrected p-values, the verdicts that follow from them, and the ranks, which have been redefined."""
    frozen = json.loads(gzip.decompress(Path(__file__).with_name("reference_numbers.json.gz").read_bytes()))
    command("report", "--results", pack, "--out", tmp_path, "--as-published")
    for name, text in ((name, text) for name, text in frozen.items() if "/ranks-" not in name):
        expected, found = pd.read_csv(io.StringIO(text)), pd.read_csv(tmp_path / name)
        if "metric" in expected:
            found = found[found.metric.isin(expected.metric)].reset_index(drop=True)
        if "differences-by-dataset" in name:
            found = found.rename(columns=lambda column: column.replace(" Difference", ""))
        kept = [column for column in expected if not re.fullmatch(r"p|.*([Vv]erdict|\(Holm\)|Needs more)", column)]
        pd.testing.assert_frame_equal(found[kept], expected[kept], check_dtype=False, rtol=1e-6, atol=1e-12, obj=name)
