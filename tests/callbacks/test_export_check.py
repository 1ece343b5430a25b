"""A damaged export is rebuilt or refused, and weights with NaN are never exported."""

import json
import shutil

import pytest
import torch

import toys
from command_lines import ROWS, classify, refused, surestep, table
from conftest import layouts
from surestep import Callback, SurestepError
from toys import Tagger, Tokens, contents, difference, weights

pytestmark = pytest.mark.slow

# The loss falls, so best/ is from step 2, and every later model counts as worse.
OPTIONS = {"noisy": False, "eval_step": 2, "monitor_mode": "max", "enable_ema": True, "val": Tokens(48)}


def damage(export, how):
    path = export / ("surestep.json" if how.endswith("record") else "model.safetensors")
    data = path.read_bytes()
    if how.startswith("no"):
        path.unlink()
    else:
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if how == "flip" else data[: len(data) // 2])


def weight_files(export):
    return {path.relative_to(export): path.read_bytes() for path in export.rglob("*.safetensors")}


def without_checksums(work_dir):
    for path in work_dir.rglob("surestep.json"):
        record = json.loads(path.read_text())
        del record["checksums"]
        path.write_text(json.dumps(record))


@pytest.mark.parametrize("how", ["cut", "flip", "no weights", "cut record", "no record"])
@pytest.mark.parametrize("source", ["checkpoint", "snapshot", "set aside", "mirror"])
def test_a_resume_rebuilds_a_damaged_best(tmp_path, source, how):
    run = tmp_path / "run"
    sources = {"checkpoint": {"save_step": 2}, "snapshot": {"snapshot_step": 2}, "mirror": {"mirror": tmp_path / "far"}}
    options = OPTIONS | sources.get(source, {}) | {"max_steps": 5}
    toys.train(run, stop=4, **options)
    good, best = weight_files(run / "best"), toys.record(run, "best")["best"]
    if source == "set aside":
        shutil.copytree(run / "best", run / "set_aside_best")
    damage(run / "best", how)
    damaged = weight_files(run / "best")
    toys.train(run, **options)
    assert weight_files(run / "best") == good and len(good) == 2 and best["step"] == 2
    assert toys.status(run)["best"] == best and damaged in map(weight_files, run.glob("set_aside_best*"))


@layouts("zero3", "fsdp")
def test_a_sharded_run_rebuilds_from_an_earlier_checkpoint_and_trains_on_unchanged(tmp_path, layout, unbroken):
    layout.train(tmp_path, stop=4, save_step=2, **OPTIONS)
    good = weight_files(tmp_path / "best")
    damage(tmp_path / "best", "cut")
    layout.train(tmp_path, **OPTIONS)
    assert weight_files(tmp_path / "best") == good
    toys.assert_same(unbroken(layout, **OPTIONS), tmp_path)


@pytest.mark.parametrize(("how", "is_older"), [("cut", False), ("cut", True), ("cut record", False), ("flip", False)])
def test_without_a_source_the_run_is_refused_until_best_is_moved_away(tmp_path, how, is_older):
    run = tmp_path / "run"
    toys.train(run, stop=4, **OPTIONS)
    if is_older:
        without_checksums(run)
    damage(run / "best", how)
    before = contents(run / "best")
    with pytest.raises(SurestepError, match=r"run/best/.*no checkpoint or copy.*move it out"):
        toys.train(run, **OPTIONS)
    assert contents(run / "best") == before and toys.status(run)["status"] == "failed"
    (run / "best").rename(tmp_path / "best")
    toys.train(run, **OPTIONS)
    assert toys.status(run)["status"] == "finished"


@pytest.mark.parametrize("how", ["cut", "cut record"])
def test_a_damaged_best_from_after_the_checkpoint_is_trained_again(tmp_path, how, unbroken):
    with pytest.raises(toys.Crash):
        toys.train(tmp_path, save_step=1000, eval_step=2, callbacks=[toys.CrashAt(5)])
    damage(tmp_path / "best", how)
    toys.train(tmp_path, eval_step=2)
    assert difference(weights(tmp_path, "best"), weights(unbroken(eval_step=2), "best")) == 0


@pytest.mark.parametrize(
    ("name", "how"),
    [("final", "flip"), ("final", "cut record"), ("snapshots/step_4", "cut"), ("snapshots/best_2", "cut record")],
)
def test_a_finished_run_that_is_launched_again_rebuilds_its_exports(tmp_path, name, how):
    options = OPTIONS | {"save_step": 4, "snapshot_step": 4, "keep_every_best": True, "max_steps": 6}
    toys.train(tmp_path, **options)
    good, record = weight_files(tmp_path / name), toys.record(tmp_path, name)
    damage(tmp_path / name, how)
    toys.train(tmp_path, **options)
    assert weight_files(tmp_path / name) == good and toys.record(tmp_path, name) == record


def test_a_checkpoint_with_other_weights_than_the_export_had_rebuilds_nothing(tmp_path):
    class Shrinks(Callback):
        def on_log(self, trainer, figures):
            trainer.model.head.bias.data.mul_(0.5)

    options = OPTIONS | {"enable_ema": False, "save_step": 2, "callbacks": [Shrinks()]}
    toys.train(tmp_path, stop=4, **options)
    damage(tmp_path / "best", "cut")
    with pytest.raises(SurestepError, match="no checkpoint or copy has the same weights"):
        toys.train(tmp_path, **options)


@pytest.mark.parametrize("how", ["flip", "cut record"])
def test_load_and_test_take_the_same_weights_from_elsewhere_or_refuse(tmp_path, how):
    run = tmp_path / "run"
    trained = toys.trainer(run, keep_every_best=True, mirror=tmp_path / "far", **OPTIONS)
    trained.train()
    good, score = weights(tmp_path / "far", "best"), trained.test(Tokens(9))
    damage(run / "best", how)
    before = contents(run / "best")
    made = toys.trainer(run, **OPTIONS)
    assert made.test(Tokens(9)) == trained.test(Tokens(9)) == score
    assert made.load("best") == run / "snapshots/best_2" and contents(run / "best") == before

    shutil.rmtree(run / "snapshots")
    made = toys.trainer(run, **OPTIONS)
    for use in (
        made.load,
        lambda: made.test(Tokens(9)),
        lambda: made.load(run / "best"),
        lambda: toys.trainer(tmp_path / "next", init_from=run / "best"),
    ):
        with pytest.raises(SurestepError, match=r"run/best/\w+\.\w+ (is damaged|does not match).*Restore"):
            use()

    made = toys.trainer(run, mirror=tmp_path / "far", **OPTIONS)
    assert made.load("best") == run / "best" and difference(made.model.state_dict(), good) == 0


def test_a_built_in_task_may_have_its_export_edited_but_not_damaged(tmp_path, tiny_models, said):
    run, data = tmp_path / "run", table(tmp_path / "a.csv", ROWS)
    flags = ["--train_data", data, "--max_steps", 2, "--lora_rank", 2, "--lora_export", "merged"]
    classify(tiny_models, run, *flags)
    good = weight_files(run / "best")
    config = json.loads((run / "best/config.json").read_text())
    (run / "best/config.json").write_text(json.dumps(config | {"note": "mine"}))
    (run / "best/README.md").write_text("mine")
    (run / "best/extra.safetensors").write_text("mine")
    before = contents(run / "best")
    classify(tiny_models, run, *flags)
    surestep("--model", run / "best", "--predict", data, "--predict_to", tmp_path / "out.csv")
    assert contents(run / "best") == before

    damage(run / "best", "flip")
    with refused("best/model.safetensors does not match its checksum"):
        surestep("--model", run / "best", "--predict", data, "--predict_to", tmp_path / "out.csv")
    damage(run / "best", "cut record")
    with refused("best/surestep.json is damaged"):  # And not the predictions of final/.
        surestep("--work_dir", run, "--predict", data)

    shutil.rmtree(run / "best")
    (run / "final/tokenizer.json").write_text('{"version": ')
    classify(tiny_models, run, *flags)
    assert weight_files(run / "final") == good and json.loads((run / "final/tokenizer.json").read_text())


def test_a_damaged_export_never_replaces_the_mirrors(tmp_path):
    options = {"mirror": tmp_path / "far", **OPTIONS, "monitor_mode": "min"}
    toys.train(tmp_path / "run", stop=2, **options)
    good = weight_files(tmp_path / "far/best")

    class Damages(Callback):
        def on_log(self, trainer, figures):
            if "eval/loss" in figures:
                damage(trainer.work_dir / "best", "flip")

    with pytest.raises(SurestepError, match="does not match its checksum, so that exported model was not uploaded"):
        toys.train(tmp_path / "run", stop=4, callbacks=[Damages()], **options)
    assert weight_files(tmp_path / "far/best") == good and "step_4" in toys.checkpoints(tmp_path / "far")


# NaN


def with_buffers():
    model = Tagger()
    for name, value in {"statistic": 0.0, "mask": -torch.inf, "unset": torch.nan}.items():
        model.register_buffer(name, torch.full((3,), value))
    return model


def export_nan(work_dir, **options):
    made = toys.trainer(work_dir, model=with_buffers(), max_steps=2, **options)
    made.train()
    before = contents(work_dir)
    made.model.statistic[1] = torch.nan
    with pytest.raises(SurestepError, match=r"step 2 holds NaN in statistic, so .*final is not written"):
        made.export()
    return contents(work_dir / "final").items() <= before.items()


@layouts("single", "fsdp")
def test_nan_is_not_exported_unless_the_model_came_with_it_in_a_buffer(tmp_path, layout):
    assert all(layout.run(export_nan, tmp_path))
    exported = weights(tmp_path)
    assert exported["unset"].isnan().all() and exported["mask"].isinf().all() and not exported["statistic"].any()
    assert not list(tmp_path.glob(".writing*")) and not list(tmp_path.glob("set_aside*"))


def test_a_run_whose_weights_hold_nan_fails_and_keeps_its_best(tmp_path):
    class Spoils(Callback):
        def on_step_end(self, trainer):
            if trainer.train_state["step"] == 3:
                trainer.model.embed.weight.data[0] = torch.nan

    with pytest.raises(SurestepError, match=r"holds NaN in embed\.weight"):
        toys.train(tmp_path, max_steps=3, eval_step=2, callbacks=[Spoils()])
    assert toys.record(tmp_path, "best")["step"] == 2 and not (tmp_path / "final").exists()
