"""The Whisper recipe, on a tiny random Whisper and on tones."""

import runpy

import numpy as np
import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torchmetrics.functional.text import word_error_rate

import toys
from command_lines import surestep
from launching import ROOT
from surestep.loggers import Audio

pytestmark = pytest.mark.slow

SPECIAL = ["<|startoftranscript|>", "<|en|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
STEPS, LR = 30, 0.02


def save_tiny_whisper(folder):
    """Its tokens are bytes, and it listens to one second."""
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"extra_special_tokens": SPECIAL})
    tokenizer.english_spelling_normalizer = {}
    features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(folder)
    (folder / "normalizer.json").write_text("{}")

    start, english, _, transcribe, no_timestamps = tokenizer.convert_tokens_to_ids(SPECIAL)
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 256) | {"decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    sizes |= {"vocab_size": len(tokenizer), "d_model": 16, "num_mel_bins": 8, "max_source_positions": 50}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes, **ids, begin_suppress_tokens=None)
    )
    prompt = {"lang_to_id": {"<|en|>": english}, "task_to_id": {"transcribe": transcribe}}
    model.generation_config = transformers.GenerationConfig(
        **ids, **prompt, no_timestamps_token_id=no_timestamps, is_multilingual=True
    )
    model.save_pretrained(folder)


def test_whisper_trains_as_in_a_plain_loop_and_its_export_has_the_logged_wer(tmp_path):
    save_tiny_whisper(tmp_path / "model")
    for digit, takes in ((1, (0, 1, 5, 6, 7)), (3, (0, 5))):
        for take in takes:
            tone = np.sin(np.arange(3000 + 200 * take) * 0.3 * digit) / 2
            (tmp_path / f"{digit}_tone_{take}.wav").write_bytes(Audio(tone, 8000).wav())
    flags = ["--task", f"{ROOT}/examples/whisper.py:task", "--train_data", tmp_path, "--model", tmp_path / "model"]
    flags += ["--monitor", "wer", "--batch_size", 2, "--global_batch_size", 4, "--lr", LR, "--max_steps", STEPS]
    flags += ["--lr_scheduler", "constant", "--eval_step", 15, "--save_strategy", "none", "--log_step", 1]
    surestep(*flags, "--freeze", "model.encoder", "--log_to", "none", "--work_dir", tmp_path / "run")

    example = runpy.run_path(str(ROOT / "examples/whisper.py"))
    task = example["task"](tmp_path, tmp_path / "model")
    task.model.train().model.encoder.requires_grad_(False)
    batch = task.collate_fn(task.train_dataset)
    assert (batch["labels"] == -100).any()
    trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    matrices, vectors = ([parameter for parameter in trained if parameter.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], LR)
    losses = []
    for _ in range(STEPS):
        loss = task.model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [loss for _, loss in toys.column(tmp_path / "run")] == pytest.approx(losses, rel=1e-3)

    processor = transformers.WhisperProcessor.from_pretrained(tmp_path / "run/best")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path / "run/best")
    heard = []
    for sound, _ in task.val_dataset:
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        heard += processor.batch_decode(model.generate(features, max_length=12), skip_special_tokens=True)
    normalize = task.tokenizer.tokenizer.normalize
    expected = word_error_rate(list(map(normalize, heard)), list(map(normalize, ["one", "one", "three"])))
    best = toys.status(tmp_path / "run")["best"]
    assert best["monitor"] == "eval/wer" and best["value"] == pytest.approx(expected.item()) and expected < 1
