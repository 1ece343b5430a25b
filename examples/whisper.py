"""Fine-tune Whisper on spoken digits, and keep the model with the lowest word error rate (WER).

The folder holds 16-bit mono files called DIGIT_SPEAKER_TAKE.wav. Takes 0 to 4 are held out.

accelerate launch train.py --task examples/whisper.py:task --train_data spoken_digits/ --work_dir runs/whisper \
    --monitor wer --eval_on_start --freeze model.encoder --lr 1e-4 --batch_size 4 --max_steps 20
"""

import wave
from pathlib import Path

import numpy as np
from scipy.signal import resample_poly
from torchmetrics.text import WordErrorRate
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from surestep import SurestepError, Task

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
HELD_OUT_TAKES = 5
MAX_TOKENS = 12


def read_sound(path: Path, rate: int) -> np.ndarray:
    """Return the file's samples from -1 to 1, resampled to `rate` samples a second."""
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth()) != (1, 2):
            raise SurestepError(f"{path} should be 16-bit mono. Convert it.")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        return resample_poly(samples, rate, file.getframerate()).astype(np.float32)


def task(train_data: str, model: str = "openai/whisper-tiny") -> Task:
    processor = WhisperProcessor.from_pretrained(model, language="en", task="transcribe")
    whisper = WhisperForConditionalGeneration.from_pretrained(model)
    generation = whisper.generation_config
    generation.language, generation.task, generation.forced_decoder_ids = "en", "transcribe", None
    tokenizer, rate = processor.tokenizer, processor.feature_extractor.sampling_rate

    training, held_out = [], []
    for path in sorted(Path(train_data).glob("[0-9]_*_*.wav")):
        digit, *_, take = path.stem.split("_")
        examples = held_out if int(take) < HELD_OUT_TAKES else training
        examples.append((read_sound(path, rate), f" {WORDS[int(digit)]}"))
    if not (training and held_out):
        raise SurestepError(f"{train_data} should hold files like 7_jackson_0.wav, with takes below and from 5.")

    def collate(examples: list[tuple[np.ndarray, str]]) -> dict:
        sounds, texts = zip(*examples, strict=True)
        features = processor.feature_extractor(list(sounds), sampling_rate=rate, return_tensors="pt")
        tokens = tokenizer(list(texts), padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
        # The model puts the start token in front of the labels itself.
        return {"input_features": features.input_features, "labels": labels[:, 1:]}

    def words(token_ids) -> list[str]:
        """Decode, and normalize as Whisper's authors do, so that "Seven." and "7" are the same word."""
        return [tokenizer.normalize(text) for text in tokenizer.batch_decode(token_ids, skip_special_tokens=True)]

    def transcribe(output, batch) -> tuple[list[str], list[str]]:
        heard = whisper.generate(batch["input_features"], max_length=MAX_TOKENS)
        said = batch["labels"].masked_fill(batch["labels"] == -100, tokenizer.pad_token_id)
        return words(heard), words(said)

    metrics = {"wer": (transcribe, WordErrorRate())}
    return Task(whisper, training, held_out, collate_fn=collate, metrics=metrics, tokenizer=processor)
