import getpass
import itertools
import json
import re
import shutil
from dataclasses import replace

import pytest

from drbench import api
from drbench.core.fits import Evaluation
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.plan.study import Study
from drbench.results import packs
from drbench.results.store import Store
from drbench.results.summary import Summary
from support import (
    FROZEN,
    command,
    made_up_spec,
    mirrored,
    report_on,
    request,
    simulate_run,
    snapshot,
    store_run,
    summary_of,
    train_here,
)


def pack(store, out, *flags):
    return command("pack", "--results", store.path, "--out", out, *flags)


def unpack(source, store, status=0):
    return command("unpack", source, "--results", store.path, status=status)


def report(store, out):
    """All but what holds times and memory."""
    report_on(store, out)
    files = [out / "comparisons.csv", *out.glob("tables/*.csv")]
    return {path.name: path.read_bytes() for path in files if not path.name.startswith("cost")}


def test_two_folders_packed_and_merged_equal_one_that_ran_all_the_seeds(places, tmp_path):
    grid, flags = ("mse,corn", *FROZEN), {"protocol": "cv", "tune": 2}
    for name, seeds in {"all": "0,1,2", "hers": "0", "his": "1,2"}.items():
        train_here(replace(places, store=Store(tmp_path / name)), *grid, seeds=seeds, **flags)
    merged = Store(tmp_path / "merged")
    for name in ("hers", "his"):
        pack(Store(tmp_path / name), tmp_path / "pack")
    assert "6 runs (6 new)" in unpack(tmp_path / "pack", merged)
    expected = report(Store(tmp_path / "all"), tmp_path / "a")
    assert "trials-smoke-cv-tune2.csv" in expected and report(merged, tmp_path / "b") == expected
    unpack(tmp_path / "pack", Store(tmp_path / "hers"))
    assert report(Store(tmp_path / "hers"), tmp_path / "c") == expected

    before = snapshot(merged.path), snapshot(tmp_path / "pack")
    assert "6 there already" in unpack(tmp_path / "pack", merged) and "6 there already" in pack(
        merged, tmp_path / "pack"
    )
    assert (snapshot(merged.path), snapshot(tmp_path / "pack")) == before
    settings = dict(text.split("=") for text in (*FROZEN, "epochs=2"))
    again = api.run(
        "mse,corn",
        "aptos",
        backbone="tiny",
        profile="smoke",
        settings=settings,
        **flags,
        data=places.root.path,
        results=merged.path,
    )
    assert len(again) == 6 and not list(merged.path.glob("runs/*/log.txt"))
    statuses = json.loads(command("status", "--results", merged.path, "--json"))
    assert {(run["state"], run["qwk"]) for run in statuses} == {("done", kappa) for kappa in again.qwk}
    assert sorted(run.data.metrics["qwk"] for run in mirrored(merged)[1]) == sorted(again.qwk)
    with pytest.raises(InputError, match="came from a pack"):
        api.load_run(again.run_id[0], merged.path)


def test_a_pack_names_no_image_patient_user_or_path_and_keeps_the_id(places, tmp_path):
    entries = places.root.entries("aptos")[0]
    places.root.register(places.root.card("aptos"), entries, {e.name: f"Patient{n}" for n, e in enumerate(entries)})
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "from dataclasses import dataclass\nfrom drbench_methods import mse\nclass Mine(mse.Mse):\n    name = 'mine'\n"
        "    @dataclass(frozen=True)\n    class Config:\n        table: str = ''\n"
    )
    [folder] = train_here(places, "mine", f"table={tmp_path}/prior.csv", plugins=[plugin])
    stored = folder.read(folder.spec_file)
    stored["spec"]["description"]["command"] = (
        f"bench run --methods mine --data={tmp_path} --account lab7 --plugin {plugin} --set table={tmp_path}/x"
    )
    folder.spec_file.write_text(json.dumps(stored))
    folder.note_environment({"user_git_commit": "c0ffee", "git_commit": "c0ffee", "slurm_job_id": "424242"})
    pack(places.store, tmp_path / "pack")
    [file] = (tmp_path / "pack").iterdir()
    run = Summary.from_text(file.read_bytes(), file)
    text = json.dumps({**json.loads(file.read_text()), "evidence": None})
    secrets = ("Patient", ".png", "pytest", "prior.csv", "mine.py", "lab7", "c0ffee", "424242", f"/{getpass.getuser()}")
    assert [secret for secret in secrets if secret in text] == [] and run.run_id == folder.run_id
    unpack(file, other := Store(tmp_path / "other"))
    assert [each.run_id for each in other.folders()] == [folder.run_id]


def test_a_summary_stays_small_however_many_epochs_and_images(store):
    folder = simulate_run(store, made_up_spec(recipe=Recipe(epochs=1500)), images=2000, epochs=1500, patients=True)
    assert 10_000 < len(summary_of(folder).to_text()) < 150_000


def test_the_same_id_with_other_numbers_is_named_and_overwrites_nothing(store, tmp_path):
    other = Store(tmp_path / "other")
    for each, noise in ((store, 0.5), (other, 1.5)):
        run_id = simulate_run(each, made_up_spec(), noise=noise).run_id
    pack(other, tmp_path / "pack")
    kappa, packed = api.load_results(store.path).qwk.item(), snapshot(tmp_path / "pack")
    for done in (packs.unpack(tmp_path / "pack", store), packs.pack(Study(results=store.path), tmp_path / "pack")):
        assert done.counts == {"left alone": 1} and f"({run_id}) has other numbers" in done.warnings[0]
    assert api.load_results(store.path).qwk.item() == kappa and snapshot(tmp_path / "pack") == packed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:500], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"seed":1', '"seed":"../../x"'), "is damaged"),
        (lambda text: text.replace('"summary_format":2', '"summary_format":3'), "newer drbench"),
        (lambda text: text.replace('"recipe":{', '"recipe":{"mixup":3,'), "has the setting mixup"),
        (lambda text: text + " " * 1_000_000, "too large"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: re.sub(r'"qwk":([0-9.]+)', r'"qwk":"\1"', text), "metrics.qwk"),
        (lambda text: re.sub(r'"qwk":[0-9.]+', '"qwk":7', text), "qwk is 7"),
        (lambda text: re.sub(r'"f1_last":[0-9.]+', '"f1_last":NaN', text), "is damaged"),
        (lambda text: re.sub(r'"accuracy":[0-9.]+', '"accuracy":88', text), "accuracy is 88"),
        (lambda text: re.sub(r'"resampled":\[4,"[^"]*"', '"resampled":[2,"eJwDAAAAAAE="', text), "resampled"),
        (lambda text: text.replace('"num_grades":5', '"num_grades":"5"'), "num_grades"),
        (lambda text: text.replace('"test_f1":[', '"test_f1":[0.5,'), "curves"),
        (lambda text: re.sub(r'"test_qwk":\[[0-9.]+', '"test_qwk":[7', text), "test_qwk is 7"),
        (lambda text: re.sub(r'"reported_images":[0-9.]+', '"reported_images":0.5', text), "whole number"),
        (lambda text: re.sub(r'"optimism":\[[^]]*', '"optimism":[7,7', text), "optimism is 7"),
        (lambda text: re.sub(r'"mae":[0-9.]+', '"mae":-1', text), "mae is -1"),
    ],
)
def test_a_pack_with_a_bad_file_is_refused_whole(store, tmp_path, change, cause):
    run_id = [simulate_run(store, made_up_spec(seed=seed)).run_id for seed in range(2)][1]
    pack(store, tmp_path / "pack")
    file = tmp_path / "pack" / f"{run_id}.json"
    file.write_text(change(file.read_text()))
    said = unpack(tmp_path / "pack", Store(tmp_path / "new"), status=2)
    assert cause in said and run_id in said and not (tmp_path / "new").exists()


def test_an_older_pack_shows_a_dash_for_what_it_lacks_and_a_checkout_on_windows_reads_the_same(store, tmp_path):
    simulate_run(store, made_up_spec(), epochs=40)
    pack(store, tmp_path / "pack")
    [file] = (tmp_path / "pack").iterdir()
    stored = json.loads(file.read_text())
    stored["evidence"] = {rule: stored["evidence"][rule] for rule in ("paper", "code", "last")}
    older = stored["evidence"]["paper"]
    del stored["seen_images"], stored["trials"], older["measures"]["score_auc"], older["measures"]["spearman"]
    del older["screening"], older["calibration"]
    file.write_bytes(("\ufeff" + json.dumps({**stored, "later": 1}, indent=1).replace("\n", "\r\n")).encode())
    shutil.rmtree(store.path / "runs")
    unpack(file.parent, store)
    report_on(store, tmp_path / "out")
    assert "(n=1) | – | – | – |\n" in (tmp_path / "out/tables/measures-paper.md").read_text()
    assert "MSE† (not re-read)" in (tmp_path / "out/tables/table1-paper.md").read_text()
    assert api.load_results(store.path).qwk.item() == older["tested"][0] != stored["metrics"]["qwk"]
    assert "their summaries lack them" in (tmp_path / "out/index.html").read_text()
    assert api.load_results(store.path)[["accuracy", "auc", "score_auc"]].notna().values.tolist() == [[1, 0, 0]]


def test_a_newer_summary_replaces_an_older_one_and_never_the_reverse(store, tmp_path):
    simulate_run(store, made_up_spec())
    pack(store, tmp_path / "new")
    [file] = shutil.copytree(tmp_path / "new", tmp_path / "old").iterdir()
    stored = json.loads(file.read_text())
    for evidence in stored["evidence"].values():
        del evidence["measures"]["score_auc"], evidence["screening"]
    file.write_text(json.dumps(stored))
    merged = Store(tmp_path / "merged")
    counts = [packs.unpack(tmp_path / name, merged).counts for name in ("old", "new", "old")]
    assert counts == [{"new": 1}, {"updated": 1}, {"there already": 1}]
    assert packs.pack(Study(results=store.path), tmp_path / "old").counts == {"updated": 1}


def test_a_run_that_was_asked_for_as_a_row_stays_one_in_whatever_order_it_is_merged(tmp_path):
    row, sweep = Store(tmp_path / "row"), Store(tmp_path / "sweep")
    run_id = simulate_run(row, made_up_spec("dodr", overrides={"lambda": 0.5})).run_id
    shutil.copytree(row.path, sweep.path)
    for store, swept in ((row, []), (sweep, ["lambda"])):
        request(store, store.folder(run_id).spec, swept)
        packs.pack(Study(results=store.path), store.path / "pack")

    for first, second in itertools.permutations([row, sweep]):
        shared, merged = first.path / "shared", Store(first.path / "merged")
        for store in (first, second):
            packs.pack(Study(results=store.path), shared)
            packs.unpack(store.path / "pack", merged)
        assert json.loads((shared / f"{run_id}.json").read_text())["swept"] == []
        assert summary_of(merged.folder(run_id)).swept == []
        for store in (first, second):
            assert packs.pack(Study(results=store.path), shared).counts == {"there already": 1}
            assert packs.unpack(store.path / "pack", merged).counts == {"there already": 1}
        request(merged, merged.folder(run_id).spec, ["lambda"])
        assert summary_of(merged.folder(run_id)).swept == []

    assert packs.unpack(row.path / "pack", sweep).counts == {"updated": 1}
    assert summary_of(sweep.folder(run_id)).swept == []


def test_a_bad_summary_that_is_in_a_results_folder_already_stops_no_command(store, tmp_path):
    ids = [simulate_run(store, made_up_spec(seed=seed)).run_id for seed in range(2)]
    pack(store, tmp_path / "pack")
    unpack(tmp_path / "pack", other := Store(tmp_path / "other"))
    file = other.folder(ids[0]).packed_file
    file.write_text(re.sub(r'"qwk":([0-9.]+)', r'"qwk":"\1"', file.read_text()))
    states = {run["run_id"]: run["state"] for run in json.loads(command("status", "--results", other.path, "--json"))}
    assert (
        states == dict(zip(ids, ["damaged", "done"], strict=True))
        and str(file) in report_on(other, tmp_path).warnings[0]
    )
    assert "1 left alone" in unpack(tmp_path / "pack", other)


@pytest.mark.parametrize("unpacks_each_time", [False, True])
def test_after_an_edit_is_undone_the_recipient_sees_the_authors_table(store, tmp_path, unpacks_each_time):
    def shown(results):
        return api.load_results(results.path).query("not superseded").qwk.item()

    recipient = Store(tmp_path / "recipient")
    for version, kappa in (("1+first", 0.687), ("1+edited", 0.929), ("1+first", 0.687)):
        spec = made_up_spec("mine", method_version=version)
        store_run(store, spec, [(kappa, 0.5)])
        request(store, spec)
        pack(store, tmp_path / "pack")
        if unpacks_each_time:
            unpack(tmp_path / "pack", recipient)
    unpack(tmp_path / "pack", recipient)
    assert shown(recipient) == shown(store) == 0.687
    request(store, spec)
    assert "2 there already" in pack(store, tmp_path / "pack")


def test_a_pack_keeps_the_authors_table_although_a_later_version_was_unpacked_beside_it(store, tmp_path):
    theirs, recipient = Store(tmp_path / "theirs"), Store(tmp_path / "recipient")
    for results, version, kappa in ((store, "1+ours", 0.6), (theirs, "1+theirs", 0.9)):
        request(results, store_run(results, made_up_spec("mine", method_version=version), [(kappa, 0.5)]).spec)
    pack(theirs, tmp_path / "in")
    unpack(tmp_path / "in", store)
    pack(store, tmp_path / "out")
    unpack(tmp_path / "out", recipient)
    assert [api.load_results(each.path).query("not superseded").qwk.item() for each in (store, recipient)] == [0.6] * 2


def test_merging_two_packs_of_one_run_keeps_what_bench_eval_found_in_both(store, tmp_path):
    run_id, other = simulate_run(store, made_up_spec()).run_id, Store(tmp_path / "other")
    shutil.copytree(store.path / "runs", other.path / "runs")
    merged = Store(tmp_path / "merged")
    for results, name in ((store, "ddr"), (other, "idrid")):
        results.folder(run_id).add_evaluations(Evaluation(name, name, False, "data", [], 10, 0.5, 0.5, ended=1))
        for out in (tmp_path / "shared", tmp_path / name):
            pack(results, out)
        unpack(tmp_path / name, merged)
    unpack(tmp_path / "shared", fresh := Store(tmp_path / "fresh"))
    unpack(tmp_path / "idrid", store)
    for results in (merged, fresh, store):
        assert [each.dataset for each in summary_of(results.folder(run_id)).evaluations] == ["ddr", "idrid"]
