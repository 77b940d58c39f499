"""What a method's author does between edits, and how she tidies up."""

import io
import json
import subprocess

import pytest

from drbench.errors import InputError
from drbench.training.worker import work
from support import BENCH, EXAMPLE, SMALL, bench, command, made_up_spec, mirrored, plan, store_run, train_here

LOSS = '        return {"huber"'


def plugin(folder, line="pass", old="", new=""):
    (folder / "mine.py").write_text(EXAMPLE.replace(LOSS, f"        {line}\n{LOSS}").replace(old, new))
    return folder / "mine.py"


def test_debug_stops_on_a_real_batch_and_keeps_nothing(generated, tmp_path):
    plugin(tmp_path, "print('batch of', len(grades)); breakpoint()")
    words = [BENCH, "run", "--plugin", "mine.py", "--methods", "mine", "--datasets", "ddr,aptos", *SMALL, "--debug"]
    words += ["--set", "epochs=1", "--set", "dodr.k=5", "--data", generated.path]
    done = subprocess.run(words, cwd=tmp_path, input="p features.pooled.shape\nc\nc\n", capture_output=True, text=True)
    assert done.returncode == 0 and "batch of 32" in done.stdout and "torch.Size([32, 48])" in done.stdout
    assert "only the first of these 2" in done.stderr and "Epoch 1: huber" in done.stderr and "QWK" in done.stderr
    assert "--set dodr.k has no effect" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_elsewhere_a_breakpoint_fails_at_once_and_points_to_debug(places, tmp_path, stop):
    flags = [
        "--methods",
        "mine",
        "--datasets",
        "aptos",
        *SMALL,
        "--data",
        places.root.path,
        "--results",
        places.store.path,
    ]
    assert "bench run --debug" in command("run", "--plugin", plugin(tmp_path, stop), *flags, status=2)
    [run] = plan(places, "mine", plugins=[plugin(tmp_path, f"if len(grades) == 32: {stop}")])
    assert (
        work(run.folder, "cpu") == 1
        and "mine.py, line 23" in run.folder.failure()
        and "--debug" in run.folder.failure()
    )


def test_a_logged_value_is_averaged_and_is_no_part_of_the_loss(places, store, tmp_path):
    [plain] = train_here(places, "mine", plugins=[plugin(tmp_path)])
    [logging] = train_here(
        places, "mine", plugins=[plugin(tmp_path, "self.log('size', len(grades)); self.log('mean', scores)")]
    )
    assert [epoch.losses for epoch in logging.history()] == [epoch.losses for epoch in plain.history()]
    assert [epoch.logged["size"] for epoch in logging.history()] == [20, 20]
    assert sum("logged_mean" in run.data.metrics for run in mirrored(store)[1]) == 1


def test_a_plugin_can_be_identified_by_its_version_alone(places, tmp_path):
    def run_id(line, version):
        file = plugin(tmp_path, line, 'name = "mine"', f'name = "mine"; identified_by = "version"; version = {version}')
        return plan(places, "mine", plugins=[file])[0].spec.run_id

    assert run_id("pass", 1) == run_id("edited = True", 1) != run_id("pass", 2)


@pytest.mark.parametrize(
    "declaration", ["presets = {'a': {'delta': 2}}", "presets = 3", "profiles = {'smoke': 2}", "identified_by = 'x'"]
)
def test_a_declaration_of_the_wrong_shape_is_refused(places, tmp_path, declaration):
    with pytest.raises(InputError, match=rf"mine\.py.*{declaration.split()[0]}.* must be"):
        plan(places, "mine", plugins=[plugin(tmp_path, "pass", 'name = "mine"', f'name = "mine"; {declaration}')])


def test_presets_may_come_from_a_generator(places, tmp_path):
    presets = "from drbench_methods import Preset as P; presets = map(P, ['mine-2'], 'T', 'S', [{'delta': 2}])"
    file = plugin(tmp_path, "pass", 'name = "mine"', f'name = "mine"; {presets}')
    assert plan(places, "mine-2", plugins=[file])[0].spec.config == {"delta": 2}


def test_a_run_records_the_commit_of_the_plugins_repository(places, tmp_path):
    (repository := tmp_path / "hers").mkdir()
    file, git = plugin(repository), ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Add"], ["rev-parse", "HEAD"]):
        commit = subprocess.run([*git, *words], capture_output=True, text=True, check=True).stdout.strip()
    [folder] = train_here(places, "mine", plugins=[file])
    assert folder.read(folder.environment_file)["user_git_commit"] == commit


def test_a_dry_run_says_which_runs_are_finished_where_it_has_the_data(places):
    train_here(places, "corn")
    words = ["run", "--methods", "mse,corn", "--datasets", "aptos,idrid", "--backbone", "tiny", *SMALL, "--dry-run"]
    words += ["--set", "epochs=2", "--data", places.root.path, "--results", places.store.path]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRBENCH_CACHE", str(places.cache))
        assert [run["finished"] for run in json.loads(command(*words, "--json"))] == [False, True, None, None]
        assert "4 runs, of which 1 finished" in command(*words)


def test_clean_shows_sizes_in_words_and_removes_only_what_is_asked_for_and_confirmed(places, monkeypatch):
    store, where = places.store, ("--results", places.store.path)
    monkeypatch.setenv("DRBENCH_CACHE", str(places.cache))
    kept, named = train_here(places, "mse,corn", "trainable_blocks=1")
    old, new = (store_run(store, made_up_spec("gol", method_version=v), [(0.5, 0.5)], ended=float(v)) for v in "12")
    failed = store_run(store, made_up_spec("poes"), [], done=False)
    (places.cache / "notes.txt").write_text("mine")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    said = command("clean", *where)
    assert "the frozen layers of tiny on APTOS" in said and "superseded" in said and kept.run_id not in said
    assert "Nothing was removed" in command("clean", *where, "--superseded") and old.path.exists()
    assert "version 1" in command("clean", *where, "--superseded") and not old.path.exists()
    with failed.lock:
        assert "may still need" in command("clean", *where, "--caches", "--yes", status=2)
    command("clean", *where, named.run_id[:6], "--weights", "--yes")
    assert kept.weights_file.exists() and not named.weights_file.exists() and named.is_done()
    command("clean", *where, named.run_id, "--unfinished", "--caches", "--yes")
    assert {folder.run_id for folder in store.folders()} == {kept.run_id, new.run_id}
    assert [path.name for path in places.cache.rglob("*") if path.is_file()] == ["notes.txt"]


def test_the_version():
    assert bench("--version").stdout.startswith("drbench 0.")
