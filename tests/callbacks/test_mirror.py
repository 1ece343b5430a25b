"""Against a real S3 server on loopback."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import nullcontext

import fsspec
import pytest

import toys
from command_lines import surestep
from conftest import layouts
from launching import ROOT, TOY, Job, free_port, kill, start
from surestep import Callback, SurestepError, Trainer
from surestep.callbacks.mirror import Mirror
from surestep.storage.checkpoints import find_damage

pytestmark = pytest.mark.slow
KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_EC2_METADATA_DISABLED": "true"}
LIMITED = {"key": "limited-key-id", "secret": "limited-secret"}  # It may only use what is inside of runs/team/run.


def identities():
    def identity(key, secret, actions):
        return {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}

    admin = identity(KEYS["AWS_ACCESS_KEY_ID"], KEYS["AWS_SECRET_ACCESS_KEY"], ["Admin"])
    limited = identity(**LIMITED, actions=[f"{action}:runs/team/run/*" for action in ("Read", "Write", "List")])
    return {"identities": [admin, limited]}


def settings(port):
    once = {"retries": {"max_attempts": 0}}
    login = {"key": KEYS["AWS_ACCESS_KEY_ID"], "secret": KEYS["AWS_SECRET_ACCESS_KEY"], "use_listings_cache": False}
    return {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": once,
        **login,
    }


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    weed = shutil.which("weed", path=f"{ROOT}/.venv/s3/bin{os.pathsep}{os.environ['PATH']}")
    if weed is None:
        pytest.skip("needs SeaweedFS: `make test` installs it where there is micromamba")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = ["-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    config = tmp_path_factory.mktemp("keys") / "s3.json"
    config.write_text(json.dumps(identities()))
    flags += [
        f"-s3.config={config}",
        f"-dir={tmp_path_factory.mktemp('s3')}",
        "-master.volumeSizeLimitMB=64",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = start([weed, "server", *flags], stdout=subprocess.DEVNULL)
        try:
            store, deadline = fsspec.filesystem("s3", **settings(ports["s3.port"])), time.monotonic() + 90
            while True:
                try:
                    store.makedirs("runs", exist_ok=True)
                    store.pipe_file("runs/ready", b"x" * 5000)
                    break
                except Exception:
                    assert time.monotonic() < deadline and server.poll() is None, "the S3 server did not start"
                    time.sleep(0.3)
            yield store, settings(ports["s3.port"])
        finally:
            kill(server)


def train(work_dir, url, storage, **options):
    toys.train(
        work_dir, callbacks=[Mirror(url, pause=0, **storage)], save_step=2, save_total_limit=2, eval_step=2, **options
    )


@layouts("single", "zero3")
def test_a_run_resumes_on_an_empty_machine(tmp_path, s3, layout, unbroken):
    (store, storage), url = s3, f"s3://runs/{layout.name}"
    expected = unbroken(layout, eval_step=2)
    layout.run(train, tmp_path / "first", url, storage, stop=7)
    layout.run(train, tmp_path / "second", url, storage)
    assert "step_7 at step 7" in (tmp_path / "second/logs/rank_0.log").read_text()
    toys.assert_same(expected, tmp_path / "second")
    assert toys.status(tmp_path / "second")["best"] == toys.status(expected)["best"]
    assert sorted({path.split("/")[2] for path in store.find(url)}) == [
        "best",
        "final",
        "metrics.jsonl",
        "run.json",
        "step_10",
        "step_12",
    ]


@pytest.mark.parametrize("trouble", ["cut", "flaky", "damaged"])
def test_a_bad_upload_never_counts_and_is_reported(tmp_path, s3, said, trouble):
    (store, storage), url = s3, f"s3://runs/{trouble}"
    failures = iter(range({"cut": 99, "flaky": 2, "damaged": 0}[trouble]))
    mirror = Mirror(url, pause=0, skip_instance_cache=True, **storage)
    put = mirror.fs.put_file

    def unreliable(source, target):
        if target.endswith("step_4/optimizer.bin") and next(failures, None) is not None:
            raise ConnectionResetError("the line went dead")
        put(source, target)

    mirror.fs.put_file = unreliable
    with pytest.raises(SurestepError, match="has stopped at step 4") if trouble == "cut" else nullcontext():
        toys.train(tmp_path / "first", callbacks=[mirror], save_step=2, stop=4)
    if trouble == "damaged":
        store.pipe_file(f"{url}/step_4/optimizer.bin", b"?")
    train(tmp_path / "second", url, storage, stop=5)
    told = "\n".join(said)
    assert f"second/step_{4 if trouble == 'flaky' else 2} at step" in told
    assert {"cut": "only on this machine", "flaky": "attempt 2 of 4", "damaged": "optimizer.bin has 1 bytes"}[
        trouble
    ] in told


def test_a_key_that_is_limited_to_one_prefix_suffices(tmp_path, s3, unbroken, monkeypatch):
    (store, storage), url = s3, "s3://runs/team/run"
    storage = storage | LIMITED
    call = type(store)._call_s3

    async def hides_what_is_missing(self, method, *arguments, **keywords):
        """AWS answers "forbidden" for a missing object, to a key that may not list the bucket."""
        try:
            return await call(self, method, *arguments, **keywords)
        except FileNotFoundError:
            if self is store or method not in ("head_object", "get_object"):
                raise
            raise PermissionError("Forbidden") from None

    monkeypatch.setattr(type(store), "_call_s3", hides_what_is_missing)
    for elsewhere in ("runs/team/other/file", "runs/file"):
        with pytest.raises(PermissionError):
            fsspec.filesystem("s3", **storage).pipe_file(elsewhere, b"?")
    train(tmp_path / "first", url, storage, stop=7)
    train(tmp_path / "second", url, storage)
    assert "step_7 at step 7" in (tmp_path / "second/logs/rank_0.log").read_text()
    toys.assert_same(unbroken(eval_step=2), tmp_path / "second")
    assert sorted(path.split("/")[3] for path in store.glob(f"{url}/*/state.json")) == ["step_10", "step_12"]
    train(tmp_path / "second", url, storage, resume="step_10", stop=11)
    assert store.exists(f"{url}/set_aside_final/model.safetensors") and not store.exists(f"{url}/final")


def test_a_failed_last_upload_fails_the_job_and_the_same_command_completes_it(tmp_path):
    run, far = tmp_path / "run", tmp_path / "far"
    flags = [*TOY, "--work_dir", run, "--task", "tests/callbacks/test_mirror.py:task", "--far", far]
    with Job(2, *flags) as job:
        assert all(job.exit_codes())
    status, trained = toys.status(run), toys.contents(run / "final")
    assert (
        status["status"] == "failed" and "finished at step 12" in status["error"] and "line is dead" in status["error"]
    )
    assert (tmp_path / "far too/final/surestep.json").exists() and not (far / "final/surestep.json").exists()

    (far / "repaired").touch()
    with Job(2, *flags) as job:
        assert job.exit_codes() == [0, 0] and "nothing was trained" in job.output
    assert toys.status(run)["status"] == "finished" and toys.contents(run / "final") == trained
    assert toys.difference(toys.weights(far), toys.weights(run)) == 0


def task(far: str = ""):
    """The toy with two mirrors, of which the first takes no final/ until it is repaired."""
    mirror = Mirror(far, pause=0, skip_instance_cache=True)
    put = mirror.fs.put_file

    def unreliable(source, target):
        if "/final/" in target and not os.path.exists(f"{far}/repaired"):
            raise ConnectionResetError("the line is dead")
        put(source, target)

    mirror.fs.put_file = unreliable
    made = toys.task()
    made.callbacks = [mirror, Mirror(f"{far} too")]
    return made


def train_with_a_slow_upload(work_dir, far):
    mirror = Mirror(str(far), skip_instance_cache=True)
    put = mirror.fs.put_file
    made = toys.trainer(work_dir, max_steps=2, callbacks=[mirror], timeout=3)

    def slow(source, target):
        if target.endswith("final/model.safetensors"):
            time.sleep(made.config.timeout + 1)
        put(source, target)

    mirror.fs.put_file = slow
    made.train()


def test_the_last_upload_may_take_longer_than_the_timeout(tmp_path, two):
    two.run(toys.train, tmp_path / "run", max_steps=2)  # The ranks' first run is slow, and so has no short timeout.
    two.run(train_with_a_slow_upload, tmp_path / "run", tmp_path / "far")
    assert toys.status(tmp_path / "run")["status"] == "finished"
    assert toys.difference(toys.weights(tmp_path / "far"), toys.weights(tmp_path / "run")) == 0


def test_an_unreachable_mirror_is_never_a_fresh_start(tmp_path, s3):
    with pytest.raises(SurestepError, match="Could not read s3://runs/x"):
        toys.trainer(tmp_path, callbacks=[Mirror("s3://runs/x", attempts=1, **settings(free_port()))])


def test_a_mistyped_bucket_is_an_error(tmp_path, s3):
    store, storage = s3
    with pytest.raises(SurestepError, match='no bucket "rnus"'):
        train(tmp_path, "s3://rnus/first", storage)
    assert "rnus" not in store.ls("")


@pytest.mark.parametrize("url", ["s3:/runs/first", "s3//runs/first"])
def test_a_mistyped_url_is_no_local_folder(tmp_path, url):
    with pytest.raises(SurestepError, match="would be a local folder"):
        toys.trainer(tmp_path, mirror=url)


def test_overwrite_and_going_back_delete_nothing_in_a_store(tmp_path, s3):
    (store, storage), url = s3, "s3://runs/again"
    train(tmp_path, url, storage, max_steps=4, lr=0.5)
    old = {path.removeprefix("runs/again/"): store.cat_file(path) for path in store.find(url)}
    aside = f"{url}/set_aside_run_{toys.record(tmp_path)['id']}"
    train(tmp_path, url, storage, max_steps=4, overwrite=True)
    assert {name: store.cat_file(f"{aside}/{name}") for name in old} == old
    final = store.cat_file(f"{url}/final/model.safetensors")
    train(tmp_path, url, storage, resume="step_2", stop=3)
    assert store.cat_file(f"{url}/set_aside_final/model.safetensors") == final and not store.exists(f"{url}/final")


@pytest.mark.parametrize(
    ("own_steps", "options", "message"),
    [
        (2, {}, "holds a different run"),
        (8, {"save_total_limit": 1}, "holds a different run"),
        (2, {"resume": "step_2"}, "holds a different run"),
        (2, {"overwrite": True}, "holds a different run"),
        (0, {"overwrite": True}, "was not trained in"),
        (0, {"lr": 0.5}, "holds a finished run"),
    ],
)
def test_another_runs_mirror_is_refused_with_both_untouched(tmp_path, own_steps, options, message):
    toys.train(tmp_path / "theirs", mirror=tmp_path / "far", max_steps=4)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/.lock").touch()
    if own_steps:
        toys.train(tmp_path / "mine", stop=own_steps)
    before = toys.contents(tmp_path)
    with pytest.raises(SurestepError, match=message):
        toys.train(tmp_path / "mine", mirror=tmp_path / "far", max_steps=12 if own_steps else 4, **options)
    assert toys.contents(tmp_path) == before


def test_of_two_runs_that_start_on_one_empty_mirror_the_second_uploads_nothing(tmp_path):
    class StartsTheOther(Callback):
        def on_train_start(self, trainer):
            toys.train(tmp_path / "first", mirror=tmp_path / "far", max_steps=2)
            self.before = toys.contents(tmp_path / "far")

    other = StartsTheOther()
    with pytest.raises(SurestepError, match="holds a different run"):
        toys.train(tmp_path / "second", mirror=tmp_path / "far", save_total_limit=1, callbacks=[other])
    assert toys.contents(tmp_path / "far") == other.before


def test_a_kill_while_best_is_replaced_leaves_the_old_or_the_new(tmp_path):
    """The mirror is copied before each change to it, as a kill at that moment would leave it."""
    far, moments, options = tmp_path / "far", [], {"noisy": False, "val": toys.Tokens(), "eval_step": 2}
    toys.train(tmp_path / "run", mirror=far, stop=2, **options)
    old, mirror = toys.weights(far, "best"), Mirror(str(far), skip_instance_cache=True)

    def copying(original):
        def operation(*arguments, **keywords):
            if "/best" in str(arguments[:2]):
                moments.append(shutil.copytree(far, tmp_path / str(len(moments))))
            return original(*arguments, **keywords)

        return operation

    for name in ("put_file", "pipe_file", "rm"):
        setattr(mirror.fs, name, copying(getattr(mirror.fs, name)))
    toys.train(tmp_path / "run", callbacks=[mirror], stop=4, **options)
    seen = []
    for moment in moments:
        made = toys.trainer(moment.with_suffix(".next machine"), mirror=moment, **options)
        made.load("best")
        seen.append([toys.difference(made.model.state_dict(), each) == 0 for each in (old, toys.weights(far, "best"))])
    assert all(map(any, seen)) and seen[0] == [True, False] and seen[-1] == [False, True]


@pytest.mark.parametrize("damaged", ["optimizer.bin", "state.json"])
def test_a_damaged_only_checkpoint_is_fetched_again(tmp_path, unbroken, said, damaged):
    toys.train(tmp_path / "run", mirror=tmp_path / "far", stop=5)
    (tmp_path / "run/step_5" / damaged).write_text("?")
    toys.train(tmp_path / "run", mirror=tmp_path / "far")
    assert any(f"step_5/{damaged}" in message and "mirror's copy is intact" in message for message in said)
    toys.assert_same(unbroken(), tmp_path / "run")


def test_a_kill_before_a_longer_runs_final_is_uploaded_does_not_pass_the_old_one_off(tmp_path):
    far = tmp_path / "far"
    toys.train(tmp_path / "first", mirror=far, max_steps=4)
    shutil.copytree(far / "final", tmp_path / "old")
    toys.train(tmp_path / "first", mirror=far, max_steps=6)
    shutil.copytree(tmp_path / "old", far / "final", dirs_exist_ok=True)
    toys.train(tmp_path / "second", mirror=far, max_steps=6)
    assert toys.difference(toys.weights(tmp_path / "first"), toys.weights(tmp_path / "second")) == 0


def test_a_damaged_export_in_the_mirror_is_rebuilt_and_new_figures_replace_no_weights(tmp_path, said):
    first, far = tmp_path / "first", tmp_path / "far"
    toys.train(first, mirror=far)
    (first / "best/notes.txt").write_text("mine")
    toys.train(tmp_path / "second", mirror=far, test_dataset=toys.Tokens(9))
    for name in ("best", "final"):
        (far / name / "model.safetensors").write_text("?")
    toys.train(first, mirror=far)
    assert (first / "best/notes.txt").exists() and "test/loss" in toys.record(first, "best")["figures"]
    toys.train(tmp_path / "third", mirror=far)
    assert any("far/final/model.safetensors has 1 bytes" in message for message in said)
    for place in (tmp_path / "third", far):
        assert toys.difference(toys.weights(first), toys.weights(place)) == 0


def test_a_mirror_without_checkpoints_still_holds_its_finished_run(tmp_path):
    toys.train(tmp_path / "first", mirror=tmp_path / "far", save_strategy="none")
    shutil.rmtree(tmp_path / "far/step_12")
    with pytest.raises(SurestepError, match="far holds a finished run, but no checkpoint"):
        toys.train(tmp_path / "second", mirror=tmp_path / "far", lr=0.5)
    assert Trainer(toys.Tagger(), work_dir=tmp_path / "second", mirror=tmp_path / "far").load("final").exists()


def test_eval_only_scores_the_mirrors_run_on_a_machine_that_has_nothing(tmp_path, said):
    surestep(*TOY, "--work_dir", tmp_path / "first", "--mirror", tmp_path / "far")
    surestep(*TOY, "--work_dir", tmp_path / "second", "--mirror", tmp_path / "far", "--lr", 1, "--eval_only")
    assert json.loads(said[-1])["eval/loss"] == toys.status(tmp_path / "first")["last"]["eval/loss"]


def test_eval_only_scores_the_mirrors_run_again_once_it_is_in_the_default_work_dir(tmp_path, said, monkeypatch):
    flags = [*TOY, "--task", f"{ROOT}/tests/toys.py:task", "--mirror", tmp_path / "far"]
    surestep(*flags, "--work_dir", tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        surestep(*flags, "--eval_only")
        assert json.loads(said[-1])["eval/loss"] == toys.status(tmp_path / "first")["last"]["eval/loss"]


def test_a_trainer_without_data_loads_from_the_mirror(tmp_path):
    toys.train(tmp_path / "run", mirror=tmp_path / "far")
    made = Trainer(toys.Tagger(), work_dir=tmp_path / "empty", mirror=tmp_path / "far")
    made.load("final")
    assert toys.difference(made.model.state_dict(), toys.weights(tmp_path / "run")) == 0


def test_the_option_takes_any_fsspec_url(tmp_path):
    toys.train(tmp_path / "first", mirror=f"file://{tmp_path}/far", stop=5)
    with pytest.raises(SurestepError, match="already holds a run"):
        toys.train(tmp_path / "second", mirror=f"file://{tmp_path}/far", resume=False)
    toys.train(tmp_path / "second", mirror=f"file://{tmp_path}/far")
    assert len(toys.column(tmp_path / "second")) == 12


def test_a_stop_during_a_slow_upload_saves_on_this_machine_first(tmp_path, unbroken):
    run, far, seen = tmp_path / "run", tmp_path / "far", []
    mirror = Mirror(f"file://{far}", skip_instance_cache=True)
    put, uploading = mirror.fs.put_file, threading.Event()

    def stalls_until_step_7_is_whole(source, target):
        if not uploading.is_set():
            uploading.set()
            deadline = time.monotonic() + 10
            while not (run / "step_7").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            seen.append((find_damage(run / "step_7"), find_damage(run / "step_2")))
        put(source, target)

    class Terminates(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 3:
                assert uploading.wait(10)
            if trainer.train_state["step"] == 7:
                signal.raise_signal(signal.SIGTERM)

    mirror.fs.put_file = stalls_until_step_7_is_whole
    toys.train(run, val=(), save_step=2, save_total_limit=1, callbacks=[mirror, Terminates()])
    assert seen == [(None, None)]  # Rotation spared the one that was being read.
    assert toys.checkpoints(run) == toys.checkpoints(far) == ["step_7"]
    toys.train(tmp_path / "next", val=(), mirror=f"file://{far}")
    assert toys.difference(toys.weights(tmp_path / "next"), toys.weights(unbroken())) == 0
