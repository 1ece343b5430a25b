"""Small models and files for the built-in tasks, and running those tasks from a command line."""

import json

import torch

import tiny_lms
import toys
from command_lines import jsonl, surestep
from surestep.cli.build import build_trainer
from surestep.cli.flags import parse

NO_DROPOUT = ["--model_kwargs", "hidden_dropout_prob=0", "attention_probs_dropout_prob=0"]


def trainer(*flags, stop=None):
    words = list(map(str, [*flags, "--log_to", "none", "--log_step", 1]))
    return build_trainer(parse(words), lambda given: [*given, *([toys.StopAt(stop)] if stop else [])])


def train(*flags, stop=None):
    (made := trainer(*flags, stop=stop)).train()
    return toys.layout_of(made)


def predicted(work_dir, data, *flags):
    (out := data.with_name("out.jsonl")).unlink(missing_ok=True)  # It may be another input's.
    surestep("--work_dir", work_dir, "--predict", data, "--predict_to", out, *flags)
    return [json.loads(line) for line in out.read_text().splitlines()]


def figures(folder):
    return json.loads((folder / "surestep.json").read_text())["figures"]


def one_sgd_step(examples):
    """After it, the weights have moved by minus the gradient of all examples, which came in micro-batches of 3."""
    flags = ["--optimizer", "sgd", "--lr", 1, "--lr_scheduler", "constant", "--warmup_steps", 0, "--weight_decay", 0]
    return [*flags, "--max_grad_norm", 0, "--max_steps", 1, "--global_batch_size", examples, "--batch_size", 3]


def assert_step_is_that_of(made, reference, loss, tolerance=1e-5):
    """`reference` is a plain model with the starting weights, and `loss` its loss on all examples."""
    loss.backward()
    assert abs(made.train()["train/loss"] - loss.item()) < tolerance * max(1, loss.item())
    trained = dict(made.model.named_parameters())
    gradients = {name: each for name, each in reference.named_parameters() if each.grad is not None}
    largest = max(each.grad.abs().max().item() for each in gradients.values())
    assert largest > 1e-3
    for name, each in gradients.items():
        assert (each - each.grad - trained[name]).abs().max() < tolerance * max(1, largest), name


def plain_copy(made):
    """The same weights, without the hooks that tasks put on a model."""
    model = type(made.model)(made.model.config)
    model.load_state_dict(made.model.state_dict())
    return model.eval()


def encoder_decoder(folder, kind="T5", **settings):
    import transformers
    from tokenizers import processors

    tokenizer = tiny_lms.llama_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.pad_token, tokenizer.model_input_names = "<|end|>", ["input_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names  # transformers 4 saves only these.
    tokenizer.save_pretrained(folder)
    size = {"vocab_size": len(tokenizer), "d_model": 16, "pad_token_id": 3, "eos_token_id": 2}
    if kind == "T5":
        size |= {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 3}
    else:
        for side in ("encoder", "decoder"):
            size |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16, f"{side}_layerdrop": 0.0}
        size |= {"max_position_embeddings": 128, "init_std": 0.3, "decoder_start_token_id": 1, "bos_token_id": 1}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**size | settings)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    return folder


def descriptions(sources):
    """Each source has one to three targets, in rows that lie apart."""
    return [
        {"source": f"item {i}{' big' * (i % 3)}", "target": f"a {'big ' * take}cat is {i % 2}"}
        for take in range(3)
        for i in range(sources)
        if take <= i % 3
    ]


def preferences(count):
    return [
        {"prompt": f"What is {i}{'0' * (i % 3)}?", "chosen": f" Yes, {i}.", "rejected": " No" + "o" * (i % 5)}
        for i in range(count)
    ]


def tagged(count):
    """Words of one token and of several."""
    parts = [
        (["good", "Assistant", "film"], ["O", "B-PER", "I-PER"]),
        (["Quixote", "is", "bad"], ["B-WORK", "O", "O"]),
        (["two", "Zanzibar"], ["O", "B-LOC"]),
        (["User"], ["B-PER"]),
    ]
    chosen = [[parts[(i + k * (i % 3 + 1)) % 4] for k in range(i % 3 + 1)] for i in range(count)]
    return [{"tokens": [w for p in each for w in p[0]], "ner_tags": [t for p in each for t in p[1]]} for each in chosen]


def scores(count):
    return [
        {"text": "good " * (i % 5) + "film " + "bad " * (i % 3), "score": i % 5 - 0.75 * (i % 3)} for i in range(count)
    ]


def label_sets(count):
    words = [[word for at, word in enumerate(("good", "bad", "sum")) if i % (at + 2) == 0] for i in range(count)]
    return [{"text": " ".join(["film", *each]), "labels": each} for each in words]


def flags_of(name, folder, tiny_models):
    """A small run of each new kind, and its file."""
    generated = ["--eval_generate", "--max_new_tokens", 6]
    task, model, records, more = {
        "tags": ("token_classification", lambda: tiny_models / "bert", tagged(21), []),
        # No text comes twice: rounding would decide whether its two predictions tie, and Spearman's figure jumps there.
        "scores": ("classification", lambda: tiny_models / "bert", scores(15), []),
        "label sets": ("classification", lambda: tiny_models / "bert", label_sets(21), ["--class_weights", "balanced"]),
        "seq2seq": ("seq2seq", lambda: encoder_decoder(folder / "base"), descriptions(10), generated),
        "answers": ("causal_lm", lambda: tiny_models / "gpt", descriptions(10), [*generated, "--sample_tokens", 0]),
        "preference": ("preference", lambda: tiny_models / "gpt", preferences(21), []),
    }[name]
    data = jsonl(folder / "rows.jsonl", records)
    flags = [
        "--task",
        task,
        "--model",
        model(),
        "--train_data",
        data,
        "--test_data",
        jsonl(folder / "t.jsonl", records),
    ]
    flags += ["--val_share", 0.25, "--max_steps", 4, "--eval_step", 2, "--batch_size", 2, "--global_batch_size", 6]
    return [*flags, "--keep_overlap", "--lr", 0.01, *more], data
