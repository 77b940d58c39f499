"""A researcher's own study, from its file to her table."""

import json
from dataclasses import fields, replace

import pandas as pd
import pytest
from typer.main import get_command

from drbench import api
from drbench.cli import app
from drbench.errors import InputError
from drbench.plan.cells import Membership, missing_runs
from drbench.plan.checks import check
from drbench.plan.runs import plan_runs
from drbench.plan.study import Study, read_study
from drbench.report.verdicts import judge
from drbench.results.reading import read_results
from drbench.results.store import Store
from drbench.results.summary import public_spec
from drbench_datasets.files import sha256_of
from drbench_datasets.prepare import generate
from drbench_datasets.protocols import GDRBENCH_DOMAINS
from drbench_datasets.root import Root
from support import (
    EXAMPLE,
    command,
    made_up_spec,
    plan,
    report_on,
    request,
    simulate_run,
    snapshot,
    store_run,
    train_here,
)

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

    command("report", "--study", study, "--results", store.path, "--out", out, "--no-umap", figures=True)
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
    report = report_on(store, out, study=study)
    assert "Renamed (ours)" in (out / "index.html").read_text()
    assert "mine on ddr (1 of its runs)" in report.chapters[0].warnings[0]

    (tmp_path / "code/mine.py").write_text(EXAMPLE.replace("1.0", "2.0"))
    report_on(store, out, study=study)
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
        ready = check(plan_runs(study, places.root), places, study, builds_models=False)
        return {run.spec.run_id: run for run in ready.values()}

    common = 'datasets = "aptos"\nseeds = 0\nprofile = "smoke"\n'
    others = {}
    for other in ('methods = "dodr,mse"\nbackbone = "tiny,vit-b16"\n[set]\nk = [5, 25]', 'suite = "fig2"'):
        others |= specs(read_study(written(tmp_path, common + other)))
    study = read_study(written(tmp_path, common + text))
    own = specs(study)
    planned = [run.spec for run in own.values()]
    members = Membership(study, planned)
    assert not missing_runs(members.cells, planned) and len(missing_runs(members.cells, planned[1:])) == 1
    found = {name: members.swept(run.spec) for name, run in {**others, **own}.items()}
    assert {name: swept for name, swept in found.items() if swept is not None} == {
        name: list(run.variant.swept) for name, run in own.items()
    }


@pytest.mark.parametrize("own", [[], ["gdrbench"]])
def test_a_study_and_the_planner_agree_on_what_gdrbench_means(store, tmp_path, own):
    root = Root(tmp_path / "data")
    for name in own:
        generate(root, name, train=5, crossval=5)
    study = read_study(written(tmp_path, "methods = 'mse'\ndatasets = 'GDRBench'\nseeds = 0"))
    planned = [run.dataset for run in plan_runs(study, root)]
    for name in {*planned, "aptos", "ddr"}:
        store_run(store, made_up_spec(dataset=name), [(0.5, 0.5)])
    results = read_results(replace(study, results=store.path))
    specs = [run.spec for run in results.runs]
    assert sorted(spec.dataset for spec in specs) == planned == (own or list(GDRBENCH_DOMAINS))
    assert not missing_runs(results.cells, specs)


def test_a_study_takes_only_the_runs_on_its_own_files(tmp_path):
    def takes(setting, spec):
        study = read_study(written(tmp_path, f"methods = 'mse'\n[set]\n{setting}"))
        return Membership(study, [spec]).swept(spec) is not None

    (tmp_path / "own.safetensors").write_bytes(b"own")
    digest = sha256_of(tmp_path / "own.safetensors")
    hub, own, other = (
        made_up_spec(overrides={"weights": each[:8]}, weights={"weights": each}) for each in ("hub", digest, "other")
    )
    hub = replace(hub, description=replace(hub.description, overrides={}))
    assert [takes("weights = 'own.safetensors'", spec) for spec in (hub, own, other)] == [False, True, False]
    assert not takes("weights = 'absent.pth'", hub)
    packed = public_spec(made_up_spec(overrides={"prior": "priors/a.npy"}, method_version="1+plugin"))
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
        ("[0, 1]", "[]", "seeds is empty"),
        ("[0, 1]", "[-1]", "takes whole numbers"),
        ('profile = "smoke"', "tune = '8'", "tune must be a valid integer"),
        ("epochs = 2", "protocol = 'cv'", r"protocol stands below \[set\]"),
        ("{ mine =", "{ mien =", "Did you mean 'mine'"),
        ("baseline", "basline", "Did you mean 'baseline'"),
        ('baseline = "corn"', 'select = "best"', "select takes paper, code, last"),
        ("[0, 1]", "[" * 5000 + "]" * 5000, "too deeply|not valid TOML"),
        ("epochs = 2", "a." * 900 + "b" + ".c" * 900 + " = 2", "too deeply|not valid TOML"),
        ("epochs = 2", "epochs = [[2]]", "no list or table inside"),
        ('baseline = "corn"', "margin = '1'", "margin must be a valid number"),
    ],
    ids=lambda text: text[:30],
)
def test_a_faulty_study_is_refused_with_its_name_and_the_cause(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=rf"study\.toml.*{cause}"):
        read_study(written(tmp_path, STUDY.replace(old, new)))


@pytest.mark.parametrize("comment", ['# name = "ce"', '# Preset("ce", "CE", "")', '"""\nname = "ce"\n"""'])
def test_a_plugin_that_only_mentions_a_built_in_method_leaves_it_in_the_study(places, tmp_path, comment):
    study = written(
        tmp_path, 'methods="ce,mine"\nplugins="code/mine.py"\nprofile="smoke"\nbackbone="tiny"\nset.epochs=2'
    )
    (tmp_path / "code/mine.py").write_text(f"{EXAMPLE}{comment}\n")
    for run in plan(places, "ce,mine", plugins=[tmp_path / "code/mine.py"]):
        store_run(places.store, run.spec, [(0.5, 0.5)])
    [chapter] = report_on(places.store, tmp_path / "out", study=study).chapters
    assert [(row.method, row.version) for row in chapter.comparison.rows] == [("ce", ""), ("mine", "")]


def test_another_studys_plugin_does_not_stand_in_for_the_built_in_method_of_its_name(places, tmp_path):
    (tmp_path / "theirs.py").write_text(EXAMPLE.replace('"mine"', '"ce"'))
    specs = [plan(places, "ce", plugins=plugins)[0].spec for plugins in ([], [tmp_path / "theirs.py"])]
    study = read_study(written(tmp_path, 'methods="ce"\nprofile="smoke"\nbackbone="tiny"\nset.epochs=2'))
    assert [Membership(study, specs).swept(spec) for spec in specs] == [[], None]


def test_every_command_and_the_api_find_the_results_that_the_study_names(tmp_path):
    study = written(tmp_path, 'methods = "mse,corn"\ndatasets = "aptos"\nseeds = "0-2"\nresults = "elsewhere"')
    for method in ("mse", "corn", "gol"):
        for seed in range(2):
            simulate_run(Store(tmp_path / "elsewhere"), made_up_spec(method, seed=seed))
    assert set(api.compare(study=study).method) == {"corn"}
    assert "4 runs" in command("pack", "--study", study, "--out", tmp_path / "pack")
    assert {run["method"] for run in json.loads(command("status", "--study", study, "--json"))} == {"mse", "corn"}


def test_every_option_of_a_study_is_a_flag_of_run_or_report():
    commands = get_command(app).commands
    flags = {param.name for name in ("run", "report") for param in commands[name].params}
    assert {each.name for each in fields(Study)} - flags == {"title", "titles", "sections", "about", "file"}


SMOKE = 'plugins="code/mine.py"\nprofile="smoke"\nbackbone="tiny"\nset.epochs=2\n'


def finished(places, method, plugin, kappa):
    spec = plan(places, method, plugins=[plugin] if plugin else [])[0].spec
    store_run(places.store, spec, [(kappa, 0.5)])
    request(places.store, spec)


def shown(study, store):
    [verdicts] = judge(read_study(study, results=store.path, as_published=True))[1]
    table = verdicts.comparison
    return {table.label(cell.row).strip("†"): cell.runs[0].metrics["qwk"] for cell in table.cells.values()}


def test_a_study_shows_its_own_plugin_and_not_a_later_copy_in_another_file(places, tmp_path):
    study = written(tmp_path, f'methods="mine"\n{SMOKE}')
    (tmp_path / "variant.py").write_text(f"{EXAMPLE}EDITED = True\n")
    finished(places, "mine", tmp_path / "code/mine.py", 0.6)
    finished(places, "mine", tmp_path / "variant.py", 0.9)
    assert [*shown(study, places.store).values()] == [0.6]


@pytest.mark.parametrize("identity", ["text", "version"])
def test_a_built_in_method_never_takes_the_title_of_a_plugin_with_its_name(places, tmp_path, identity):
    study = written(tmp_path, f'methods="ce"\n{SMOKE}titles.ce="Ours"')
    plugin = tmp_path / "code/mine.py"
    plugin.write_text(EXAMPLE.replace('"mine"', f'"ce"\n    identified_by = "{identity}"'))
    finished(places, "ce", None, 0.6)
    assert shown(study, places.store) == {"CE": 0.6}
    assert "No run came from mine.py" in read_results(read_study(study, results=places.store.path)).warnings[0]
    finished(places, "ce", plugin, 0.9)
    finished(places, "ce", None, 0.6)
    assert shown(study, places.store) == {"Ours": 0.9}

    plugin.write_text(plugin.read_text().replace('"ce"', '"renamed"'))
    finished(places, "renamed", plugin, 0.8)
    assert shown(study, places.store)["Ours"] == 0.6


def test_a_pack_follows_the_author_from_one_version_to_the_other_and_back(places, tmp_path):
    study, recipient = written(tmp_path, f'methods="mine"\n{SMOKE}'), Store(tmp_path / "recipient")
    plugin, texts = tmp_path / "code/mine.py", {0.6: EXAMPLE, 0.9: f"{EXAMPLE}EDITED = True\n"}
    for kappa, text in texts.items():
        plugin.write_text(text)
        finished(places, "mine", plugin, kappa)
    for kappa in (0.6, 0.9, 0.6):
        plugin.write_text(texts[kappa])
        command("pack", "--study", study, "--results", places.store.path, "--out", tmp_path / "pack")
        command("unpack", tmp_path / "pack", "--results", recipient.path)
        assert [*shown(None, recipient).values()] == [kappa]
