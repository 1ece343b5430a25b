import http.server
import json
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import toys
from surestep import SurestepError
from toys import Tagger, difference, weights


@pytest.fixture
def served(tmp_path):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_kind_of_source_gives_the_same_weights(tmp_path, served):
    toys.train(tmp_path / "old")
    trained = weights(tmp_path / "old")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in trained.items()}}, tmp_path / "ddp.pt"
    )
    local = [tmp_path / name for name in ("old", "old/epoch_2", "old/final", "old/final/model.safetensors", "ddp.pt")]
    for source in [*local, f"{served}/ddp.pt", f"file://{tmp_path}/old/epoch_2"]:
        assert difference(toys.trainer(tmp_path / "new", init_from=source).model.state_dict(), trained) == 0


def test_a_partial_load_is_refused_unless_init_ignore_covers_it(tmp_path, said):
    theirs = {f"net.{name}": tensor + 1 for name, tensor in Tagger(width=5).state_dict().items() if name != "head.bias"}
    save_file(theirs | {"extra": torch.ones(1)}, tmp_path / "w.safetensors")
    options = {"init_from": tmp_path / "w.safetensors", "init_rename": {"net.": ""}, "train_only": "head"}
    left_over = {
        "embed": "embed.weight ([301, 5] there, [301, 13] here)",
        "head.bias": "1 missing there: head.bias",
        "extra": "1 not in this model: extra",
    }
    for forgotten, words in left_over.items():
        with pytest.raises(SurestepError, match="only part of the model") as refusal:
            toys.trainer(tmp_path, init_ignore=["scale", "hidden.weight", *left_over.keys() - {forgotten}], **options)
        assert words in str(refusal.value)
    made = toys.trainer(tmp_path, init_ignore=["scale", "hidden.weight", *left_over], **options)
    assert "loaded 2 of" in said[-1] and "5 ignored" in said[-1]
    assert torch.equal(made.model.head.weight, theirs["net.head.weight"])
    assert [name for name, p in made.model.named_parameters() if p in made.backend.trainable.current] == [
        "head.weight",
        "head.bias",
    ]
    with pytest.raises(SurestepError, match="would load nothing"):
        toys.trainer(tmp_path, init_from=tmp_path / "w.safetensors")


def test_nested_state_dicts_and_sharded_torch_files_are_read(tmp_path):
    given = {name: tensor + 1 for name, tensor in Tagger().state_dict().items()}
    torch.save({"model": {"state_dict": given}}, tmp_path / "nested.pt")
    for name, tensor in given.items():
        torch.save({name: tensor}, tmp_path / f"{name}.bin")
    index = {"weight_map": {name: f"{name}.bin" for name in given}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    for source in (tmp_path / "nested.pt", tmp_path):
        assert difference(weights_after_start(tmp_path / "run", source), given) == 0


def test_a_file_that_would_run_code_is_refused(tmp_path):
    torch.save(Tagger(), tmp_path / "whole.pt")
    with pytest.raises(SurestepError, match="could run code"):
        toys.trainer(tmp_path, init_from=tmp_path / "whole.pt")


def test_with_optimizer_and_step_it_continues_the_old_run_and_then_resumes_its_own(tmp_path, layout):
    toys.train(tmp_path / "old", save_step=4)
    for stop in (7, None):
        layout.train(
            tmp_path / "new", init_from=tmp_path / "old/step_4", init_optimizer=True, init_step=True, stop=stop
        )
    assert difference(weights(tmp_path / "new"), weights(tmp_path / "old")) < 1e-5
    assert [step for step, _ in toys.column(tmp_path / "new")] == list(range(5, 13))


def weights_after_start(work_dir, source):
    return toys.trainer(work_dir, init_from=source).model.state_dict()


def test_a_machine_fetches_the_source_once(tmp_path, three, served, capfd):
    torch.save(given := {name: tensor + 1 for name, tensor in Tagger().state_dict().items()}, tmp_path / "w.pt")
    weights_after_start(tmp_path / "run", f"{served}/w.pt")
    requests = capfd.readouterr().err.count("GET /w.pt")
    assert [difference(each, given) for each in three.run(weights_after_start, tmp_path / "run", f"{served}/w.pt")] == [
        0
    ] * 3
    assert capfd.readouterr().err.count("GET /w.pt") == requests > 0


@pytest.mark.slow
def test_an_adapter_of_another_kind_than_lora_starts_from_a_base_or_from_an_adapter(tmp_path):
    import peft

    def adapted():
        return peft.get_peft_model(Tagger(), peft.IA3Config(target_modules=["hidden"], feedforward_modules=[]))

    save_file(Tagger().state_dict(), tmp_path / "base.safetensors")
    toys.train(tmp_path / "old", model=adapted(), init_from=tmp_path / "base.safetensors")
    for source in (tmp_path / "old", tmp_path / "old/final"):
        loaded = peft.get_peft_model_state_dict(toys.trainer(tmp_path / "new", model=adapted(), init_from=source).model)
        assert difference(loaded, load_file(tmp_path / "old/final/adapter_model.safetensors")) == 0


@pytest.mark.slow
def test_load_refuses_an_adapter_that_was_trained_with_another_scale(tmp_path):
    import peft

    def adapted(alpha):
        return peft.get_peft_model(Tagger(), peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["hidden"]))

    toys.train(tmp_path / "old", model=adapted(4))
    with pytest.raises(SurestepError, match="trained with lora_alpha 4, but the model has 8"):
        toys.trainer(tmp_path / "new", model=adapted(8)).load(tmp_path / "old/final")
