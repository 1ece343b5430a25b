"""transformers' models with the loss in chunks, beside the loss and gradient that they compute themselves."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import toys
from conftest import layouts
from surestep import SurestepError, Trainer
from surestep.losses.hf_caller import TokenLoss
from surestep.tasks.text.packing import collate
from surestep.tasks.text.token_cache import TokenizedExample
from tiny_lms import IS_OLDEST, Largest, small_chunks

VOCABULARY = 97
SIZE = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
LLAMA = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}
BART = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 16))}
NO_LAYERDROP = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
KINDS = {
    "Llama": LLAMA,
    "Qwen2": LLAMA | {"tie_word_embeddings": True},
    "Mistral": LLAMA | {"sliding_window": 4},
    "Gemma2": LLAMA | {"final_logit_softcapping": 1.5, "sliding_window": 4},
    "Cohere": LLAMA | {"logit_scale": 0.3},
    "Granite": LLAMA | {"logits_scaling": 3.0},
    "Phi": {"intermediate_size": 16},  # Its output layer has a bias.
    "GPT2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "Mixtral": LLAMA | {"num_local_experts": 3},
    # Its mask depends on the row's length. Under SDPA, transformers 5.17 leaves out its causal mask.
    "Doge": LLAMA | {"keep_window_size": 32} | ({"attn_implementation": "eager"} if IS_OLDEST else {}),
    "Mamba": {"state_size": 4},  # It has no attention to keep a row's examples apart.
    "Roberta": {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},  # Nor positions.
    "T5": {"d_kv": 8, "d_ff": 16, "dropout_rate": 0.0, "decoder_start_token_id": 0, "num_decoder_layers": 1},
    "Bart": BART | {"decoder_attention_heads": 2, "dropout": 0.0},  # It adds a bias after its output layer.
    "M2M100": BART | {"decoder_attention_heads": 2, "dropout": 0.0, "attention_dropout": 0.0} | NO_LAYERDROP,
}
PAIRED = ("T5", "Bart", "M2M100")
ADAPTERS = {
    "LoRA": {"target_modules": ["q_proj"]},
    "LoRA on the output layer": {"target_modules": ["q_proj", "lm_head"]},
    "DoRA on the output layer": {"target_modules": ["lm_head"], "use_dora": True},
    "a copy of the output layer": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "some tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 5]},
}
RANDOM = np.random.RandomState(0)
EXAMPLES = [TokenizedExample(RANDOM.randint(3, VOCABULARY, n), np.arange(n) > n // 4) for n in (30, 9, 17, 4, 22, 12)]


def model_of(kind, adapter=None, **settings):
    import transformers

    torch.manual_seed(0)
    loader = transformers.AutoModelForSeq2SeqLM if kind in PAIRED else transformers.AutoModelForCausalLM
    model = loader.from_config(getattr(transformers, f"{kind}Config")(**SIZE | KINDS[kind] | settings))
    for name, tensor in model.state_dict().items():
        if name in ("final_logits_bias", "lm_head.bias"):
            tensor.normal_()
    if adapter:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **ADAPTERS[adapter])
        model = peft.get_peft_model(model, config)
    return model


def with_labels(examples):
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), True, value)

    ids = padded([each.ids for each in examples], 0)
    labels = padded([np.where(each.loss_mask, each.ids, -100) for each in examples], -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def trainer(work_dir, model, as_a_task=False, **options):
    """One step of SGD at a rate of 1 moves each weight by its gradient."""
    usual = {"optimizer": "sgd", "lr": 1, "weight_decay": 0, "max_grad_norm": 0, "max_steps": 1, "log_to": "none"}
    usual |= {"batch_size": 3, "global_batch_size": 6, "eval_on_start": True, "progress": "none", "work_dir": work_dir}
    if as_a_task:
        usual |= {"collate_fn": collate, "loss_fn": TokenLoss(may_pack=True)}
    else:
        usual |= {"collate_fn": with_labels, "chunked_loss": True}
    return Trainer(model, EXAMPLES, EXAMPLES, **usual | options)


def assert_step_is_the_models_own(work_dir, model, as_a_task=False, **options):
    """Returns the most tokens whose logits one tensor has held, and the Trainer."""
    reference = copy.deepcopy(model)
    loss = reference(**with_labels(EXAMPLES)).loss
    loss.backward()
    made = trainer(work_dir, model, as_a_task, **options)
    with small_chunks(), Largest(VOCABULARY) as largest:
        made.train()
    assert toys.column(work_dir)[0][1] == pytest.approx(loss.item(), rel=1e-5)
    assert toys.column(work_dir, "eval/loss")[0][1] == pytest.approx(loss.item(), rel=1e-5)
    for (name, before), after in zip(reference.named_parameters(), model.parameters(), strict=True):
        gradient = torch.zeros_like(before) if before.grad is None else before.grad
        torch.testing.assert_close(before - after, gradient, atol=2e-5, rtol=1e-3, msg=name)
    return largest.rows, made


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_loss_and_gradient_are_the_models_own_and_no_tensor_holds_all_logits(tmp_path, kind):
    rows, _ = assert_step_is_the_models_own(tmp_path / "own", model_of(kind))
    assert rows <= 16  # As many as the weights have.
    if kind not in PAIRED:
        rows, made = assert_step_is_the_models_own(tmp_path / "task", model_of(kind), as_a_task=True)
        assert rows <= 16
        if kind in ("Llama", "Mistral", "Doge", "Mamba", "Roberta"):
            assert made.objective.call_model.packs_rows == (kind in ("Llama", "Mistral"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapted_output_layer(tmp_path, adapter):
    rows, _ = assert_step_is_the_models_own(tmp_path, model_of("Qwen2", adapter), as_a_task=True)
    assert rows <= 16


def changed(how):
    """A Llama to which `how(model, logits)` gives other logits."""
    model = model_of("Llama")

    class Changed(type(model)):
        def forward(self, input_ids, labels=None, **more):
            output = super().forward(input_ids, **more)
            logits = how(self, output.logits)
            loss = None if labels is None else self.loss_function(logits, labels, VOCABULARY)
            return type(output)(loss=loss, logits=logits)

    model.__class__, model.offset = Changed, torch.nn.Parameter(torch.zeros(VOCABULARY))
    return model


CHANGES = {
    "a bias that starts at zero": lambda model, logits: logits + model.offset,
    "a clamp that hardly shows": lambda model, logits: logits.clamp(max=20),
    "half the gradient": lambda model, logits: 0.5 * logits + (0.5 * logits).detach(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_does_more_to_its_logits_uses_the_full_logits_and_says_so(tmp_path, said, name):
    assert assert_step_is_the_models_own(tmp_path, changed(CHANGES[name]), as_a_task=True)[0] > 16
    assert sum("from the full logits" in each and "does more to its logits" in each for each in said) == 1


def without_token_77(model, arguments, batch):
    return arguments, batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 77, -100)}


def loss_without_token_77(logits, labels, **_):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:].masked_fill(labels[:, 1:] == 77, -100))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["forward", "loss_function", "hook"])
def test_a_users_code_that_a_probe_might_miss_is_given_its_labels(tmp_path, said, part):
    model = changed(lambda model, logits: logits) if part == "forward" else model_of("Llama")
    if part == "hook":
        model.register_forward_pre_hook(without_token_77, with_kwargs=True)
    elif part == "loss_function":
        model.loss_function = loss_without_token_77
    assert assert_step_is_the_models_own(tmp_path, model, batch_size=6)[0] > 16
    assert sum("from the full logits" in each and part in each for each in said) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "name", "as_a_task"),
    [
        ("Cohere", {}, "logit_scale", True),
        ("Mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.0}, "router_aux_loss_coef", False),
    ],
)
def test_a_number_that_is_scheduled_is_followed(tmp_path, said, kind, settings, name, as_a_task):
    for chunked in (False, True):
        model = model_of(kind, **settings)
        options = {"schedules": {f"model.{name}": {0: getattr(model, name), 3: 2}}, "max_steps": 3, "lr": 0.1}
        trainer(tmp_path / str(chunked), model, as_a_task, chunked_loss=chunked, **options).train()
    toys.assert_close(tmp_path / "False", tmp_path / "True")
    assert sum(f"{name} has changed since the start" in each for each in said) == 1


@pytest.mark.slow
def test_the_routers_loss_is_not_dropped(tmp_path, said):
    model = model_of("Mixtral", output_router_logits=True)
    assert_step_is_the_models_own(tmp_path, model, batch_size=6)
    assert any("from the full logits" in each for each in said)


@pytest.mark.slow
def test_what_reads_logits_gets_them_or_is_refused(tmp_path, said):
    model = model_of("Llama")
    metrics = {"top": lambda output, batch: output.logits.amax((1, 2)) > 0}
    made = trainer(tmp_path / "a", model, metrics=metrics)
    assert made.train()["eval/top"] == 1 and any("Evaluation still computes the full logits" in each for each in said)
    assert made.predict(EXAMPLES[:1])["logits"].shape == (1, 30, VOCABULARY)
    batch = with_labels(EXAMPLES)
    output = model(**batch)
    assert torch.allclose(output.loss, F.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:]))

    by_count = trainer(tmp_path / "b", model, batch_fn=lambda batch: batch | {"num_items_in_batch": 1})
    assert by_count.evaluate()["loss"] > 10 * output.loss and any("has num_items_in_batch" in each for each in said)
    with pytest.raises(SurestepError, match="no logits for loss_fn"):
        trainer(tmp_path / "c", model, loss_fn=lambda output, batch: output.logits.mean())
    with pytest.raises(SurestepError, match=r"Tagger is not one of transformers.*chunked_cross_entropy"):
        toys.trainer(tmp_path / "d", chunked_loss=True)


def train(work_dir, model, **options):
    """Returns the layout, and whether the loss was in chunks."""
    model = pickle.loads(model)  # Under ZeRO-3, one that is built after a first Trainer has other random values.
    made = trainer(
        work_dir, model, not model.config.is_encoder_decoder, max_steps=3, lr=0.1, batch_size=2, log_step=1, **options
    )
    with small_chunks():
        made.train()
    return *toys.layout_of(made), made.output.logits is None


def pickled(kind, adapter=None, **settings):
    return pickle.dumps(model_of(kind, adapter, **settings))


ADAPTED = ("Llama", "LoRA on the output layer")
IN_LAYOUTS = {
    "ddp3": [("Gemma2", None)],
    "zero3": [("Phi", None), ("Bart", None), ADAPTED],
    "fsdp3": [("Bart", None), ADAPTED],
}


@layouts(*IN_LAYOUTS)
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_every_back_end_agrees_with_the_full_logits(tmp_path, layout):
    for kind, adapter in IN_LAYOUTS[layout.name]:
        plain, chunked, model = tmp_path / kind / "plain", tmp_path / kind / "chunked", pickled(kind, adapter)
        assert train(plain, model, chunked_loss=False) == (1, 0, False)
        more = {"find_unused_parameters": True} if layout.name == "ddp3" else {}
        assert set(layout.run(train, chunked, model, **more)) == {(layout.world, layout.stage, True)}
        file = "final/adapter_model.safetensors" if adapter else "final/model.safetensors"
        assert toys.difference(load_file(plain / file), load_file(chunked / file)) < 1e-5
        for key in ("train/loss", "train/grad_norm", "eval/loss"):
            assert dict(toys.column(chunked, key)) == pytest.approx(dict(toys.column(plain, key)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_with_recomputed_blocks(tmp_path, precision):
    options = {"mixed_precision": precision, "gradient_checkpointing": True}
    train(tmp_path / "plain", pickled("Cohere"), chunked_loss=False, **options)
    assert train(tmp_path / "chunked", pickled("Cohere"), **options) == (1, 0, True)
    assert dict(toys.column(tmp_path / "chunked")) == pytest.approx(dict(toys.column(tmp_path / "plain")), rel=3e-3)
    plain, start = toys.weights(tmp_path / "plain"), model_of("Cohere").state_dict()
    moved = toys.difference(plain, {name: start[name] for name in plain})
    assert toys.difference(plain, toys.weights(tmp_path / "chunked")) < 0.05 * moved


@pytest.mark.slow
def test_compiled(tmp_path):
    model = pickled("Gemma2", num_hidden_layers=1)
    train(tmp_path / "plain", model, chunked_loss=False, eval_strategy="none", eval_on_start=False)
    assert train(tmp_path / "compiled", model, compile="eager", eval_strategy="none", eval_on_start=False) == (
        1,
        0,
        True,
    )
    assert toys.difference(toys.weights(tmp_path / "plain"), toys.weights(tmp_path / "compiled")) < 1e-5
