"""A researcher's own study, from its file to her table."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from drbench import api
from drbench.errors import InputError
from drbench.report.build import write_report
from drbench.results import read_results
from drbench.schedule.grid import Request, expand
from drbench.schedule.preflight import check
from drbench.study_file import read_study
from drbench.summary.anonymity import public_spec
from drbench_datasets.domains import GDRBENCH_DOMAINS
from drbench_datasets.files import sha256_of
from drbench_datasets.root import Root
from drbench_datasets.synthetic import generate
from support import EXAMPLE, command, made_up_spec, simulate_run, snapshot, store_run, train_here

STUDY = """
methods = ["mine", "dodr-no-fc", "corn"]
plugins = ["code/mine.py"]
datasets = ["ddr", "aptos"]
backbone = "tiny"
profile = "smoke"
seeds = [0, 1]
[set]
epochs = 2
dodr-no-fc.k = 15
[report]
baseline = "corn"
titles = { mine = "SoftCon & co (ours)" }
"""


def written(folder, text):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/mine.py").write_text(EXAMPLE)
    (folder / "study.toml").write_bytes(text.encode())
    return folder / "study.toml"


def test_the_report_shows_exactly_the_studys_runs_in_its_order_and_under_its_titles(places, store, tmp_path):
    study, out = written(tmp_path, STUDY), tmp_path / "out"
    own = {"plugins": [tmp_path / "code/mine.py"], "datasets": "ddr,aptos", "seeds": "0,1"}
    ids = {folder.run_id for folder in train_here(places, "mine,dodr-no-fc,corn", "dodr-no-fc.k=15", **own)}
    train_here(places, "mse,dodr-no-fc")
    train_here(places, "corn", "lr=0.01")
    train_here(places, "corn", seeds="2")
    where = ("--data", places.root.path, "--results", store.path)
    assert {run["run_id"] for run in json.loads(command("run", "--study", study, *where, "--json"))} == ids

    command("report", "--study", study, "--results", store.path, "--out", out, "--no-umap")
    assert set(pd.read_csv(out / "runs.csv").run_id) == ids and not list(out.glob("tables/table2*"))
    table = pd.read_csv(out / "tables/table1-smoke.csv")
    assert list(table.model) == ["SoftCon & co (ours)", "D-ODR w/o FC (k=15)", "CORN"]
    assert [name for name in table if name.endswith("QWK")] == ["DDR (synthetic) QWK", "APTOS (synthetic) QWK"]
    found = api.compare(store.path, study=study).query("dataset == 'all' and metric == 'f1'")
    assert list(found.method) == ["mine", "dodr-no-fc"] and set(found.baseline) == {"corn"}
    assert found.p.min() == pytest.approx(min(1, 2 * found.p_uncorrected.min()))
    assert len(list(out.glob("figures/figure3-*.png"))) == 2

    before = snapshot(store.path / "runs")
    written(tmp_path, STUDY.replace("SoftCon & co", "Renamed").replace("[0, 1]", '"0-2"'))
    planned = json.loads(command("run", "--study", study, *where, "--seeds", "0,1", "--dry-run", "--json"))
    assert {run["run_id"] for run in planned if run["finished"]} == ids and snapshot(store.path / "runs") == before
    report = write_report(store, out, study=read_study(study), umap=False)
    assert "Renamed (ours)" in (out / "index.html").read_text()
    assert "mine on ddr (1 of its runs)" in report.chapters[0].warnings[0]

    (tmp_path / "code/mine.py").write_text(EXAMPLE.replace("1.0", "2.0"))
    write_report(store, out, study=read_study(study), umap=False)
    assert "Renamed (ours) (other version" in (out / "tables/table1-smoke.md").read_text()


def test_methods_narrow_the_report_without_a_file(store, tmp_path):
    for method in ("mse", "corn", "gol", "dodr"):
        for seed in range(2):
            simulate_run(store, made_up_spec(method, seed=seed))
    command("report", "--methods", "GOL,corn", "--results", store.path, "--out", tmp_path, "--no-umap")
    table = pd.read_csv(tmp_path / "tables/table1-paper.csv")
    assert list(table.model) == ["GOL", "CORN"] and not any("DDR" in name for name in table)
    assert set(pd.read_csv(tmp_path / "comparisons.csv").baseline) == {"gol"}
    assert list(api.compare(store.path, "mse", methods=["dodr"]).method.unique()) == ["dodr"]
    assert "Did you mean 'corn'" in command("report", "--methods", "mse,cron", "--results", store.path, status=2)


@pytest.mark.parametrize(
    "text",
    [
        'methods = "all"\n[set]\nlambda = [0.5, 1]\n"tiny.lr" = 1e-2\n"dodr.lambda" = 2',
        'suite = "paper"\nbackbone = "vit-b16"\nmethods = ["mse", "dodr"]',
        'suite = "table2"',
        'methods = ["dodr", "stage-aware"]\nprotocol = "holdout"\ntune = 3\n[set]\nk = 25\ndirected = false',
        'methods = ["dodr", "stage-aware"]\nprotocol = "holdout"\ntune = 3',
    ],
)
def test_a_study_knows_its_own_runs_among_others_without_planning_them(places, tmp_path, text):
    def specs(study):
        grid = expand(Request.of(study.flags, (), (), study), places.root)
        return {run.spec.run_id: run for run in check(grid.runs, places, rehearses=False)}

    common = 'datasets = "aptos"\nseeds = 0\nprofile = "smoke"\n'
    others = {}
    for other in ('methods = "dodr,mse"\nbackbone = "tiny,vit-b16"\n[set]\nk = [5, 25]', 'suite = "fig2"'):
        others |= specs(read_study(written(tmp_path, common + other)))
    study = read_study(written(tmp_path, common + text))
    own = specs(study)
    planned = [run.spec for run in own.values()]
    assert not study.missing(planned) and (study.missing(planned[1:]) or "all" in text)
    found = {name: study.swept_in(run.spec) for name, run in {**others, **own}.items()}
    assert {name: swept for name, swept in found.items() if swept is not None} == {
        name: list(run.variant.swept) for name, run in own.items()
    }


@pytest.mark.parametrize("own", [[], ["gdrbench"]])
def test_a_study_and_the_planner_agree_on_what_gdrbench_means(store, tmp_path, own):
    root = Root(tmp_path / "data")
    for name in own:
        generate(root, name, train=5, crossval=5)
    study = read_study(written(tmp_path, "methods = 'mse'\ndatasets = 'GDRBench'\nseeds = 0"))
    planned = [run.dataset for run in expand(Request.of(study.flags, (), (), study), root).runs]
    for name in {*planned, "aptos", "ddr"}:
        store_run(store, made_up_spec(dataset=name), [(0.5, 0.5)])
    specs = [run.spec for run in read_results(store, study).runs]
    assert sorted(spec.dataset for spec in specs) == planned == (own or list(GDRBENCH_DOMAINS))
    assert not study.missing(specs)


def test_a_study_takes_only_the_runs_on_its_own_files(tmp_path):
    def takes(setting, spec):
        return read_study(written(tmp_path, f"methods = 'mse'\n[set]\n{setting}")).swept_in(spec) is not None

    (tmp_path / "own.safetensors").write_bytes(b"own")
    digest = sha256_of(tmp_path / "own.safetensors")
    hub, own, other = (
        made_up_spec(overrides={"weights": each[:8]}, weights={"weights": each}) for each in ("hub", digest, "other")
    )
    hub = replace(hub, description=replace(hub.description, overrides={}))
    assert [takes("weights = 'own.safetensors'", spec) for spec in (hub, own, other)] == [False, True, False]
    assert not takes("weights = 'absent.pth'", hub)
    packed = public_spec(made_up_spec(overrides={"prior": "priors/a.npy"}))
    assert (
        "priors" not in str(packed)
        and takes("prior = 'priors/a.npy'", packed)
        and not takes("prior = 'priors/b.npy'", packed)
    )


def test_flags_override_the_file_and_a_file_from_windows_reads_the_same(tmp_path):
    def planned(text, *flags):
        return json.loads(command("run", "--study", written(tmp_path, text), *flags, "--dry-run", "--json"))

    assert planned("\ufeff" + STUDY.replace("\n", "\r\n")) == planned(STUDY)
    [run] = planned(STUDY, "--methods", "dodr-no-fc", "--datasets", "idrid", "--seeds", 7, "--set", "k=3")
    assert (run["dataset"], run["seed"], run["settings"]["k"], run["settings"]["epochs"]) == ("idrid", 7, 3, 2)
    assert len(api.run(study=tmp_path / "study.toml", seeds=[0], dry_run=True)) == 6


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("methods =", "method =", "Did you mean 'methods'"),
        ('"tiny"', "tiny", "not valid TOML.*line 5"),
        ("[0, 1]", "[]", "seeds must be a value, or a list"),
        ("[0, 1]", "[-1]", "takes whole numbers"),
        ('profile = "smoke"', "tune = '8'", "tune must be a whole number"),
        ("epochs = 2", "protocol = 'cv'", r"protocol stands below \[set\]"),
        ("{ mine =", "{ mien =", "Did you mean 'mine'"),
        ("baseline", "basline", "Did you mean 'baseline'"),
        ('baseline = "corn"', 'select = "best"', "Unknown rule"),
    ],
)
def test_a_faulty_study_is_refused_with_its_name_and_the_cause(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=rf"study\.toml.*{cause}"):
        read_study(written(tmp_path, STUDY.replace(old, new)))
