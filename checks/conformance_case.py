"""Checks one architecture in one task against plain transformers and peft. conformance.py runs this for all of them.

The `Reference` comes first, and uses nothing of surestep. If it cannot train the tiny checkpoint, the architecture is
not covered. Otherwise each of the `Case`'s checks runs surestep with a user's flags, and compares what it logged and
exported with the reference.
"""

import io
import json
import logging
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import peft
import tiny_architectures
import torch
import torch.nn.functional as F
from safetensors import safe_open
from transformers import AutoTokenizer, PreTrainedModel

from surestep import Callback, SurestepError, Trainer
from surestep.cli import main
from surestep.cli.build import build_trainer
from surestep.cli.flags import parse

PASS, REFUSED, CRASHED, WRONG = "pass", "refused", "crashed", "WRONG"
COUNTED = (PASS, REFUSED, CRASHED, WRONG)  # From the best verdict to the worst.
NO_CONFIG, NOT_TRAINABLE = "no tiny config", "not trainable in plain transformers"

# A character is a token, so the longer texts pass the tiny models' attention windows and chunks of 16 tokens.
PAIRS = [
    ("Who wrote to Ann from Rome?", " It was her brother Max."),
    ("2 + 5?", " Seven."),
    ("Name a big cat.", " A lion, or else a tiger from India."),
    ("Where did Eva Lind go in May?", " Oslo."),
]
TAGS = ["O O O B-PER O O", "O O O", "O O O O", "O O B-PER I-PER O O O"]
RECORDS = {
    "causal_lm": [{"prompt": question, "completion": answer} for question, answer in PAIRS],
    "seq2seq": [{"source": question, "target": answer.strip()} for question, answer in PAIRS],
    "classification": [
        {"text": question + answer, "label": label}
        for (question, answer), label in zip(PAIRS, ["good", "bad", "fair", "good"], strict=True)
    ],
    "token_classification": [
        {"tokens": question.split(), "tags": tags.split()} for (question, _), tags in zip(PAIRS, TAGS, strict=True)
    ],
}
PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_SETTINGS = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 28}}

# After this step, the weights have changed by exactly the gradient.
ONE_SGD_STEP = ["--optimizer", "sgd", "--lr", 1, "--weight_decay", 0, "--max_grad_norm", 0, "--max_steps", 1]
LOSS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 2e-3  # This is a share of the largest value in the parameter's gradient.
IGNORED = -100
TOWER = re.compile(r"vision|visual|image|audio|speech|vqmodel|tower")
ONE_EXPERT = re.compile(r"experts\.(expert_)?\d+\.")

Example = dict[str, list[int]]


@dataclass
class Result:
    """What became of one architecture in one task.

    Attributes:
        verdict: One of `COUNTED`, or `NO_CONFIG` or `NOT_TRAINABLE`.
        reason: Why the verdict is not a pass.
        findings: The verdict and the whole message or traceback of each check that did not pass.
        reads_padding: Whether surestep agreed with transformers only on the padded batch.
        unused_parameters: The trainable parameters that got no gradient, for each check that had some.
    """

    task: str
    model_type: str
    verdict: str = PASS
    reason: str = ""
    findings: dict[str, dict[str, str]] = field(default_factory=dict)
    reads_padding: bool = False
    unused_parameters: dict[str, list[str]] = field(default_factory=dict)
    seconds: float = 0.0


class MismatchError(Exception):
    """surestep's result is not the reference's."""


def check_architecture(task: str, model_type: str, folder: Path) -> Result:
    """Run all checks on one architecture, with `folder` for the files."""
    result = Result(task, model_type)
    base = folder / "base"
    try:
        result.verdict = NO_CONFIG
        tiny_architectures.save_tiny(model_type, task, base)
        result.verdict = NOT_TRAINABLE
        reference = Reference(task, model_type, base)
    except Exception as error:
        result.reason = str(error) if isinstance(error, MismatchError) else describe(error)
        result.findings["reference"] = {"verdict": result.verdict, "details": traceback.format_exc()}
        return result
    result.verdict = PASS
    Case(reference, folder, result).run()
    return result


def describe(error: BaseException) -> str:
    """Return an error's type and message on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


# What plain transformers computes


class Reference:
    """The loss and the gradient of a checkpoint on the records. It raises if transformers cannot compute them."""

    def __init__(self, task: str, model_type: str, checkpoint: Path) -> None:
        self.task = task
        self.checkpoint = checkpoint
        self.model_class = tiny_architectures.model_class(model_type, task)
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self.examples = [self._encode(record) for record in RECORDS[task]]
        self.model = self.load(checkpoint)
        self.is_padded = False
        self.loss, self.gradients = self._train()
        if not all(tensor.isfinite().all() for tensor in (torch.tensor(self.loss), *self.gradients.values())):
            raise ValueError("the loss or the gradient is not finite")
        with torch.no_grad():
            if not is_close(self._compute_loss(self.model).item(), self.loss):
                raise ValueError("the loss is random, even without dropout")

    def load(self, folder: Path) -> PreTrainedModel:
        """Open a folder with the checkpoint's own class. It has to fill every weight, and use every tensor."""
        model, report = self.model_class.from_pretrained(folder, output_loading_info=True)
        for problem, names in report.items():
            if names:
                raise MismatchError(f"{folder.name}/ loads with {problem}, such as {min(map(str, names))}")
        return model

    @torch.no_grad()
    def weights_after_step(self, folder: Path) -> dict[str, torch.Tensor]:
        """Return the weights less their gradients, after saving them in `folder` and loading them again.

        Loading resets a few values, such as Marian's sinusoidal positions and Youtu's padding row.
        """
        stepped = self.load(self.checkpoint)
        for name, parameter in stepped.named_parameters():
            parameter -= self.gradients[name]
        stepped.save_pretrained(folder, save_original_format=False)
        return self.load(folder).state_dict()

    def use_padded_batch(self) -> None:
        """From now on, run the examples as one padded batch instead of one by one."""
        self.is_padded = True
        self.loss, self.gradients = self._train()

    @torch.no_grad()
    def evaluate(self, model: torch.nn.Module) -> float:
        """Return a model's loss on the records, in eval mode."""
        return self._compute_loss(model.eval()).item()

    @torch.no_grad()
    def sees_later_tokens(self) -> bool:
        """Tell whether the logits of a text's start change with its end."""
        example = self.examples[0]
        kept = len(example["input_ids"]) // 2
        changed = example | {"input_ids": example["input_ids"][:kept] + example["input_ids"][kept:][::-1]}
        first, second = (self._forward(self.model, [variant])[0][:, :kept] for variant in (example, changed))
        return not torch.allclose(first, second, atol=1e-4, rtol=1e-4)

    def _encode(self, record: dict) -> Example:
        tokenizer = self.tokenizer
        if self.task == "causal_lm":
            prompt = tokenizer(record["prompt"]).input_ids
            answer = [*tokenizer(record["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
            # Each position's label is the next token.
            return {"input_ids": prompt + answer, "labels": [IGNORED] * (len(prompt) - 1) + answer + [IGNORED]}
        if self.task == "seq2seq":
            return {"input_ids": tokenizer(record["source"]).input_ids, "labels": tokenizer(record["target"]).input_ids}
        names = tiny_architectures.LABELS[self.task]
        if self.task == "classification":
            return {"input_ids": tokenizer(record["text"]).input_ids, "labels": [names.index(record["label"])]}
        return self._encode_tags(record["tokens"], [names.index(tag) for tag in record["tags"]])

    def _encode_tags(self, words: list[str], tags: list[int]) -> Example:
        """Tokenize the words, and put each word's tag on its first token."""
        encoding = self.tokenizer(words, is_split_into_words=True)
        labels = [IGNORED] * len(encoding.input_ids)
        for word, tag in enumerate(tags):
            labels[encoding.word_ids().index(word)] = tag
        return {"input_ids": encoding.input_ids, "labels": labels}

    def _train(self) -> tuple[float, dict[str, torch.Tensor]]:
        self.model.train().zero_grad()
        loss = self._compute_loss(self.model)
        loss.backward()
        gradients = {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            for name, parameter in self.model.named_parameters()
        }
        return loss.item(), gradients

    def _compute_loss(self, model: torch.nn.Module) -> torch.Tensor:
        """Return the mean cross-entropy over the labels of all examples."""
        batches = [self.examples] if self.is_padded else [[example] for example in self.examples]
        total, count = 0, 0
        for batch in batches:
            logits, labels = self._forward(model, batch)
            total += F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum")
            count += (labels != IGNORED).sum()
        return total / count

    def _forward(self, model: torch.nn.Module, batch: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits and the labels of a batch."""

        def pad(rows: list[list[int]], value: int) -> torch.Tensor:
            tensors = [torch.tensor(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, True, value, self.tokenizer.padding_side)

        ids = [example["input_ids"] for example in batch]
        labels = pad([example["labels"] for example in batch], IGNORED)
        inputs = {
            "input_ids": pad(ids, self.tokenizer.pad_token_id),
            "attention_mask": pad([[1] * len(row) for row in ids], 0),
        }
        if self.task == "causal_lm":
            inputs["use_cache"] = False
        if self.model.config.model_type == "molmo2":  # It insists on being told that no token belongs to an image.
            inputs["mm_token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        if self.task == "seq2seq":
            # These are the inputs that DataCollatorForSeq2Seq makes. Some models change the labels in place.
            inputs["labels"] = labels.clone()
            if hasattr(model, "prepare_decoder_input_ids_from_labels"):
                inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
        return model(**inputs).logits, labels


# What surestep computes


class UnusedParameters(Callback):
    """Collects the trainable parameters without a gradient, other than experts to which no token was routed."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def on_before_update(self, trainer: Trainer) -> None:
        for name, parameter in trainer.model.named_parameters():
            if parameter.requires_grad and parameter.grad is None and not ONE_EXPERT.search(name):
                self.names.add(name)


class Case:
    """The checks of one architecture, which write what they find into `result`."""

    def __init__(self, reference: Reference, folder: Path, result: Result) -> None:
        self.reference = reference
        self.folder = folder
        self.result = result
        self.data = folder / "records.jsonl"
        self.data.write_text("".join(json.dumps(record) + "\n" for record in RECORDS[result.task]))
        self.saved = folder / "saved"
        reference.model.save_pretrained(self.saved)
        if tiny_architectures.is_image_text(result.model_type):
            (reference.checkpoint / PROCESSOR_FILE).write_text(json.dumps(PROCESSOR_SETTINGS))

    def run(self) -> None:
        """Run the checks. The result gets the worst of their verdicts."""
        if not self._attempt("training", self.check_training):
            return
        self._attempt("export", self.check_export)
        self._attempt("LoRA", self.check_lora)
        if self.result.task == "causal_lm":
            self._attempt("packing", self.check_packing)

    def check_training(self) -> None:
        """One step has the reference's loss and gradient."""
        run = self._train_and_watch("training", *ONE_SGD_STEP)
        if self.result.task == "causal_lm" and self.reference.sees_later_tokens():
            raise MismatchError("the model sees later tokens, and was trained anyway")
        try:
            self._compare_step(run)
        except MismatchError as unpadded_mismatch:
            if self.result.task == "causal_lm":
                raise
            self.reference.use_padded_batch()
            try:
                self._compare_step(run)
            except MismatchError as padded_mismatch:
                raise MismatchError(f"{unpadded_mismatch}; on a padded batch, {padded_mismatch}") from None
            self.result.reads_padding = True

    def check_export(self) -> None:
        """final/ is laid out as `save_pretrained` does it, and surestep reads it back as transformers does."""
        final = self.folder / "training/final"
        model = self._open_whole_model(final)
        flags = ["--task", self.result.task, "--model", self.reference.checkpoint, "--test_data", self.data]
        output = run_command(*flags, "--eval_only", final)
        scores = json.loads(re.findall(r'\{[^{}]*"test/loss"[^{}]*\}', output)[-1])
        expect_loss("the loss of --eval_only", scores["test/loss"], self.reference.evaluate(model))

    def check_lora(self) -> None:
        """peft gets the logged test loss from the adapter, and so does transformers from a merged model."""
        run = self._train_and_watch("LoRA", "--lora_rank", 2, "--max_steps", 2, "--lr", 0.01, "--test_data", self.data)
        logged = read_metric(run, "test/loss")
        adapter = run / "final"
        is_merged = (adapter / "adapter").is_dir()
        if is_merged:
            merged = self._open_whole_model(adapter)
            expect_loss("the merged model's test loss", logged, self.reference.evaluate(merged))
            adapter /= "adapter"
        in_tower = [name for name in read_tensor_layout(adapter) if TOWER.search(name)]
        if in_tower:
            raise MismatchError(f"the adapter has weights in a tower, such as {in_tower[0]}")
        base = self.reference.load(self.reference.checkpoint)
        if is_close(logged, self.reference.evaluate(base)):
            raise MismatchError("the adapter's test loss is the base model's")
        with readable("the adapter"):
            loss = self.reference.evaluate(peft.PeftModel.from_pretrained(base, adapter))
        if not is_close(logged, loss) and is_merged and not self._peft_reloads_its_own(adapter):
            return  # The merged model, which was checked above, is then the only way to use the result.
        expect_loss("the adapter's test loss", logged, loss)

    def _peft_reloads_its_own(self, adapter: Path) -> bool:
        """Tell whether peft alone can save such an adapter and load it again. For a few architectures it cannot."""
        settings = peft.LoraConfig.from_pretrained(adapter)
        settings.init_lora_weights = False
        own = peft.get_peft_model(self.reference.load(self.reference.checkpoint), settings)
        own.save_pretrained(self.folder / "pefts_own")
        again = peft.PeftModel.from_pretrained(
            self.reference.load(self.reference.checkpoint), self.folder / "pefts_own"
        )
        return is_close(self.reference.evaluate(own), self.reference.evaluate(again))

    def check_packing(self) -> None:
        """A step of packed rows has the loss and the gradient of the examples alone. The run also writes a sample."""
        run = self.folder / "packing"
        run_command(*self._flags(run), *ONE_SGD_STEP, "--packing", "--max_length", 128, "--sample_tokens", 2)
        self._compare_step(run)

    def _attempt(self, name: str, check: Callable[[], None]) -> bool:
        """Run a check, record its verdict, and tell whether it passed."""
        try:
            check()
        except MismatchError as error:
            verdict, reason, details = WRONG, str(error), traceback.format_exc()
        except SurestepError as error:
            verdict, reason, details = REFUSED, " ".join(str(error).split()), traceback.format_exc()
        except (Exception, SystemExit) as error:
            verdict, reason, details = CRASHED, describe(error), traceback.format_exc()
        else:
            return True
        self.result.findings[name] = {"verdict": verdict, "details": details}
        if COUNTED.index(verdict) > COUNTED.index(self.result.verdict):
            self.result.verdict, self.result.reason = verdict, f"{name}: {reason}"
        return False

    def _flags(self, run: Path) -> list[object]:
        flags = ["--task", self.result.task, "--model", self.reference.checkpoint, "--train_data", self.data]
        flags += ["--keep_overlap"]  # The same few records are trained on and scored.
        flags += ["--batch_size", len(PAIRS), "--drop_last", "false", "--val_share", 0]
        return [*flags, "--log_to", "none", "--work_dir", run]

    def _train_and_watch(self, name: str, *more_flags: object) -> Path:
        """Train with these flags, note the parameters that got no gradient, and return the run's folder."""
        run = self.folder / name
        flags = [*self._flags(run), *more_flags]
        if self.result.task == "causal_lm":
            flags += ["--sample_tokens", 0]
        unused = UnusedParameters()
        build_trainer(parse([str(flag) for flag in flags]), lambda callbacks: [*callbacks, unused]).train()
        if unused.names:
            self.result.unused_parameters[name] = sorted(unused.names)
        return run

    def _compare_step(self, run: Path) -> None:
        expect_loss("the loss", read_metric(run, "train/loss"), self.reference.loss)
        with readable("final/"):
            after = self.reference.load(run / "final").state_dict()
        expected = self.reference.weights_after_step(self.folder / "stepped")
        gradients = self.reference.gradients
        largest = max(gradient.abs().max().item() for gradient in gradients.values() if gradient.numel())
        for name, before in self.reference.model.named_parameters():
            if not before.numel():
                continue
            size = gradients[name].abs().max().item()
            error = (after[name] - expected[name]).abs().max().item()
            # Rounding in the backward pass and in the update swamps a gradient that is very small.
            rounding = 1e-5 * largest + 1e-6 * before.abs().max().item()
            if not error <= GRADIENT_TOLERANCE * size + rounding:
                raise MismatchError(f"the gradient of {name} is off by {error:.2g}, where it reaches {size:.2g}")

    def _open_whole_model(self, export: Path) -> PreTrainedModel:
        """Open an export, and compare its class, tensors, ties and processor with those of the checkpoint."""
        with readable("final/"):
            model = self.reference.load(export)
        # An adapter on a tied weight changes only one of the two, so merging has to untie them.
        adapted = read_tensor_layout(export / "adapter") if (export / "adapter").is_dir() else {}
        adapted_weights = {re.sub(r"^base_model\.model\.(.*)\.lora_.*", r"\1.weight", name) for name in adapted}
        if adapted_weights.isdisjoint(self.reference.model.all_tied_weights_keys):
            # A model type that is another's alias is renamed by the class itself, and kept by the Auto classes.
            loaded = read_class_and_ties(self.reference.checkpoint)
            model_types = {name: value for name, value in loaded.items() if name.endswith("model_type")}
            expected_config = read_class_and_ties(self.saved) | model_types
            expect_equal("the config", read_class_and_ties(export), expected_config)
            expect_equal("the tensors", read_tensor_layout(export), read_tensor_layout(self.saved))
            expect_equal("the tied weights", find_ties(model), find_ties(self.reference.model))
        if (self.reference.checkpoint / PROCESSOR_FILE).exists():
            if not (export / PROCESSOR_FILE).exists():
                raise MismatchError(f"the export lacks {PROCESSOR_FILE}")
            expect_equal(PROCESSOR_FILE, json.loads((export / PROCESSOR_FILE).read_text()), PROCESSOR_SETTINGS)
        return model


def run_command(*flags: object) -> str:
    """Run the command line, and return what it printed and logged. A refusal is raised as a SurestepError again."""
    output = io.StringIO()
    handler = logging.StreamHandler(output)
    logging.getLogger("surestep").addHandler(handler)
    try:
        with redirect_stdout(output), redirect_stderr(output):
            main([str(flag) for flag in flags])
    except SystemExit as stop:
        if stop.code == 2:
            raise SurestepError(output.getvalue().rpartition("surestep: error: ")[2]) from None
        raise
    finally:
        logging.getLogger("surestep").removeHandler(handler)
    return output.getvalue()


# Reading and comparing results


@contextmanager
def readable(what: str) -> Iterator[None]:
    """Count an export that transformers or peft cannot use as a wrong result, and not as a crash."""
    try:
        yield
    except MismatchError:
        raise
    except Exception as error:
        raise MismatchError(f"{what} cannot be used: {describe(error)}") from error


def read_metric(run: Path, name: str) -> float:
    """Return the last value that a run logged for a metric."""
    return json.loads((run / "status.json").read_text())["last"][name]


def read_tensor_layout(folder: Path) -> dict[str, tuple[list[int], str]]:
    """Return the shape and the type of each tensor in a folder's files."""
    layout = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (The file is not a dictionary.)
                tensor = file.get_slice(name)
                layout[name] = (tensor.get_shape(), tensor.get_dtype())
    return layout


def read_class_and_ties(folder: Path) -> dict[str, object]:
    """Return the entries of config.json, and of its sub-configs, that name the class or tie weights."""

    def collect(config: dict, prefix: str) -> Iterator[tuple[str, object]]:
        for name, value in config.items():
            if isinstance(value, dict):
                yield from collect(value, f"{prefix}{name}.")
            elif name in ("architectures", "model_type") or name.startswith("tie_"):
                yield prefix + name, value

    return dict(collect(json.loads((folder / "config.json").read_text()), ""))


def find_ties(model: torch.nn.Module) -> dict[str, list[str]]:
    """Return the other names of each parameter that has several."""
    names_by_parameter = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter[parameter].append(name)
    return {first: others for first, *others in names_by_parameter.values() if others}


def is_close(loss: float, expected: float) -> bool:
    """Tell whether two losses differ by no more than rounding can explain."""
    return abs(loss - expected) <= LOSS_TOLERANCE * max(1.0, abs(expected) / 5)


def expect_loss(what: str, loss: float, expected: float) -> None:
    """Raise a MismatchError unless surestep's loss is close to the reference's."""
    if not is_close(loss, expected):
        raise MismatchError(f"{what} is {loss:.6f}, and the reference's is {expected:.6f}")


def expect_equal(what: str, found: dict, expected: dict) -> None:
    """Raise a MismatchError that names the first entry in which an export differs from the reference."""
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise MismatchError(f"in {what}, {name} is {found.get(name)}, and should be {expected.get(name)}")
