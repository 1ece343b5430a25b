"""`surestep verify`."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import spiky
import toys
from command_lines import SMALL, jsonl, refused, sums, surestep
from conftest import layouts
from spiky import exit_code
from surestep.storage import checkpoints


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return spiky.run(tmp_path_factory.mktemp("runs") / "run", dropout=0.2, enable_ema=True, eval_step=7)


@pytest.fixture
def copy(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy")


def test_a_sound_run_is_verified_and_untouched(sound, said):
    before = toys.contents(sound)
    assert exit_code("verify", sound) == 0 and toys.contents(sound) == before
    # Each of 6 parameters has a weight, an average, two moments and a count. Both exports have a raw/.
    assert "Steps 1 to 10: bit-identical in all 30 tensors, and in the logged metrics." in said
    last = "Steps 31 to 40: bit-identical in all 54 tensors, including best/ and final/, and in the logged metrics."
    assert last in said
    assert exit_code("verify", sound, "--step", 20) == 0 and "from step 11 to step 20" in said[-1]


def test_the_steps_without_a_checkpoint_are_those_after_the_newest(copy, said):
    shutil.rmtree(copy / "step_40")
    assert exit_code("verify", copy, "--step", 20) == 0
    assert said[-1].endswith("to step 20. The steps after 30 have no checkpoint yet.")


def flip_a_bit(tensor):
    tensor.view(torch.int32).view(-1)[0] ^= 1


@pytest.mark.parametrize(
    ("file", "pick", "name"),
    [
        ("pytorch_model.bin", lambda content: content["head.bias"], "largest difference is in head.bias"),
        ("optimizer.bin", lambda content: content["state"][0]["exp_avg"], "exp_avg of encoder.0.weight"),
        ("callbacks.pt", lambda content: content["EMA"]["middle.bias"], "EMA/middle.bias"),
    ],
)
def test_one_wrong_bit_is_found(copy, said, file, pick, name):
    content = torch.load(path := copy / "step_20" / file)
    flip_a_bit(pick(content))
    torch.save(content, path)
    with refused(f"{path} (does not match its checksum|has .* bytes)"):
        surestep("verify", copy)
    checkpoints.update_state(path.parent, {"files": checkpoints.describe_files(path.parent, "*.[bp][it]*")})
    assert exit_code("verify", copy) == 1
    assert said[-1].startswith("Steps 11 to 20: NOT THE SAME") and "1 of " in said[-1] and name in said[-1]


def test_an_export_that_was_changed_is_found(copy, said):
    weights = {name: each.clone() for name, each in toys.weights(copy).items()}
    flip_a_bit(weights["head.weight"])
    save_file(weights, copy / "final/model.safetensors")
    assert exit_code("verify", copy, "--step", 40) == 1 and "1 of 12 tensors differ in final/" in said[-1]


def test_it_claims_only_what_it_has_compared(sound, tmp_path, said):
    run = spiky.run(tmp_path / "run", init_from=sound / "step_20", init_step=True, snapshot_step=25)
    (run / "metrics.jsonl").write_text("")
    assert exit_code("verify", run) == 0 and "from step 21 to step 40" in said[-1]
    assert any("including snapshots/step_25/. The run's log lacks 2 of its 2 lines" in each for each in said)
    (run / "snapshots/step_25/model.safetensors").unlink()
    assert exit_code("verify", run) == 1 and "missing or unreadable" in said[-1]


def test_a_fault_of_the_device_is_placed_by_the_log(tmp_path, monkeypatch, said):
    calls, squared = iter(range(10**6)), spiky.squared
    with monkeypatch.context() as patch:
        patch.setattr(spiky, "squared", lambda *given: squared(*given) * (1.001 if next(calls) == 2 * 16 else 1))
        spiky.run(tmp_path / "run", log_step=1)
    assert exit_code("verify", tmp_path / "run") == 1
    assert "The first logged step that differs is 17" in said[-1] and "device made an error" in said[-1]


@pytest.mark.slow
def test_a_changed_data_file_is_placed_by_the_log(tmp_path, said):
    data = jsonl(tmp_path / "rows.jsonl", rows := sums(40))
    surestep(
        "--train_data", data, *SMALL, "--max_length", 64, "--log_step", 1, "--work_dir", work_dir := tmp_path / "run"
    )
    place = spiky.as_json("explain", work_dir, "--step", 3, "--data_only")["examples"][0]["place"]
    row = rows[int(place.rpartition(" ")[2]) - 1]
    row["answer"] = row["answer"].replace("It is", "is It")
    jsonl(data, rows)
    assert exit_code("verify", work_dir) == 1
    assert "step that differs is 3" in said[-1] and "the training data has changed" in said[-1]
    jsonl(data, rows[:-5])
    with refused("no longer contain the examples.*dataset length was 36"):
        surestep("explain", work_dir, "--step", 3)


@layouts("zero3", "fsdp3")
def test_a_run_is_proven_in_its_own_layout_and_not_in_another(tmp_path, layout, said):
    layout.run(spiky.run, tmp_path / "run", max_steps=20, batch_size=1, global_batch_size=6, enable_ema=True)
    assert layout.team.run(exit_code, "verify", tmp_path / "run") == [0] * layout.world
    assert exit_code("verify", tmp_path / "run") == 3 and "could not be verified exactly" in said[-1]


def test_a_bitwise_run_is_proven_on_one_process(tmp_path, three):
    three.run(spiky.run, tmp_path / "run", max_steps=20, bitwise=True, fsdp=True, dropout=0.2, enable_ema=True)
    assert exit_code("verify", tmp_path / "run") == 0
