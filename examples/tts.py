"""Text to speech with attention, on spoken digits: 8 kHz mono files called DIGIT_SPEAKER_TAKE.wav.

accelerate launch train.py --config configs/tts.yaml --train_data spoken_digits/
"""

import wave
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from surestep import SurestepError, Task
from surestep.loggers import Audio, WrappedLogger

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
RATE, FFT, HOP, MELS, AT_ONCE = 8000, 512, 128, 40, 2  # The decoder writes AT_ONCE frames in a step.
WINDOW = torch.hann_window(FFT)
EDGES = 700 * ((1 + RATE / 1400) ** torch.linspace(0, 1, MELS + 2) - 1)
HERTZ = torch.linspace(0, RATE / 2, FFT // 2 + 1)[:, None]
FILTERS = torch.minimum((HERTZ - EDGES[:-2]) / EDGES.diff()[:-1], (EDGES[2:] - HERTZ) / EDGES.diff()[1:]).clamp(0)


def to_mel(path: Path) -> torch.Tensor:
    with wave.open(str(path)) as file:
        if file.getparams()[:3] != (1, 2, RATE):
            raise SurestepError(f"{path} should be 16-bit mono at {RATE} Hz. Convert it.")
        samples = torch.tensor(np.frombuffer(file.readframes(-1), "<i2") / 32768, dtype=torch.float32)
    return (torch.stft(samples, FFT, HOP, window=WINDOW, return_complex=True).abs().T @ FILTERS + 1e-2).log()


def to_sound(mel: torch.Tensor) -> torch.Tensor:
    """Griffin-Lim: find phases that fit the magnitudes."""
    size = ((mel.exp() - 1e-2) @ FILTERS.pinverse()).clamp(0).T
    spectrum = size * torch.exp(2j * torch.pi * torch.rand_like(size))
    for _ in range(30):
        sound = torch.istft(spectrum, FFT, HOP, window=WINDOW)
        spectrum = size * torch.stft(sound, FFT, HOP, window=WINDOW, pad_mode="constant", return_complex=True).sgn()
    return sound / sound.abs().max().clamp(1e-3)


def collate(examples: list[tuple[str, torch.Tensor]]) -> dict:
    words, mels = zip(*examples, strict=True)
    letters = pad_sequence([torch.tensor([ord(letter) - 96 for letter in word] + [27]) for word in words], True)
    mel = pad_sequence(list(mels), True)
    return {
        "letters": letters,
        "mel": F.pad(mel, (0, 0, 0, -mel.shape[1] % AT_ONCE)),
        "frames": torch.tensor([len(each) for each in mels]),
    }


class Speaker(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.encoder = (
            nn.Embedding(28, width),
            nn.GRU(width, width // 2, bidirectional=True, batch_first=True),
        )
        self.prenet = nn.Sequential(nn.Linear(MELS, width), nn.ReLU(), nn.Dropout(0.5))
        self.decoder, self.query = nn.GRUCell(2 * width, width), nn.Linear(width, width)
        self.place = nn.Conv1d(2, width, 3, padding=1)  # Attention sees where it has been.
        self.score, self.output = nn.Linear(width, 1), nn.Linear(2 * width, AT_ONCE * (MELS + 1))
        self.teacher_forcing = 1.0  # The config lowers it. Eval never sees a true frame.

    def forward(self, letters: torch.Tensor, mel: torch.Tensor, frames: torch.Tensor) -> dict:
        packed = pack_padded_sequence(self.embed(letters), letters.count_nonzero(1).cpu(), True, False)
        memory = pad_packed_sequence(self.encoder(packed)[0], True)[0]
        state = context = torch.zeros_like(memory[:, 0])
        last, attention = torch.zeros_like(mel[:, 0]), F.one_hot(letters[:, 0] * 0, letters.shape[1]).to(mel.dtype)
        outputs, alignment = [], [attention]
        for end in range(AT_ONCE, mel.shape[1] + 1, AT_ONCE):
            state = self.decoder(torch.cat([self.prenet(last), context], 1), state)
            where = self.place(torch.stack([attention, sum(alignment) / 10], 1)).transpose(1, 2)
            energy = self.score((memory + self.query(state)[:, None] + where).tanh())[..., 0]
            alignment.append(attention := energy.masked_fill(letters == 0, -1e4).softmax(1))
            context = (attention[:, None] @ memory)[:, 0]
            outputs.append(self.output(torch.cat([state, context], 1)).view(-1, AT_ONCE, MELS + 1))
            forced = torch.rand_like(last[:, :1]) < self.teacher_forcing * self.training
            last = torch.where(forced, mel[:, end - 1], outputs[-1][:, -1, :MELS].detach())
        spoken, stop = torch.cat(outputs, 1).split([MELS, 1], -1)
        left = frames[:, None] - torch.arange(mel.shape[1], device=mel.device)
        alignments, real = torch.stack(alignment[1:], 1), left > 0
        # A nudge towards reading from left to right, without which one-word utterances never learn to.
        read = torch.arange(letters.shape[1], device=mel.device) / letters.count_nonzero(1)[:, None]
        off = (1 - left[:, ::AT_ONCE] / frames[:, None])[..., None] - read[:, None]
        return {
            "mel_loss": F.l1_loss(spoken[real], mel[real]),
            "stop_loss": F.binary_cross_entropy_with_logits(stop[..., 0][real], (left <= 4)[real].to(mel.dtype)),
            "guide_loss": (alignments * off**2).sum(-1).repeat_interleave(AT_ONCE, 1)[real].mean(),
            **{"spoken": spoken, "stop": stop[..., 0], "alignment": alignments},
        }


def speak(trainer) -> dict:
    words, items = ["seven", "zero"], {}
    said = trainer.predict([(word, torch.zeros(60, MELS)) for word in words])
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    for index, (word, axes) in enumerate(zip(words, figure.subplots(2, 2, sharex="col").T, strict=True)):
        end = max(8, int(said["stop"][index].argmax()) + 1)
        axes[0].imshow(
            said["alignment"][index].repeat_interleave(AT_ONCE, 0)[:end, : len(word) + 1].T,
            aspect="auto",
            origin="lower",
        )
        axes[0].set(title=word, yticks=range(len(word) + 1), yticklabels=[*word, "."])
        axes[1].imshow(said["spoken"][index][:end].T, aspect="auto", origin="lower")
        items[word] = Audio(to_sound(said["spoken"][index][:end]), RATE)
    return {"alignment": figure, **items}


def task(train_data: str, width: int = 128) -> Task:
    train, val = [], []
    for path in sorted(Path(train_data).glob("[0-9]_*_*.wav")):  # Takes 0 to 4 are held out.
        (val if int(path.stem.split("_")[-1]) < 5 else train).append((WORDS[int(path.name[0])], to_mel(path)))
    if not (train and val):
        raise SurestepError(f"{train_data} should hold files such as 7_jackson_12.wav, with takes below and from 5.")
    mean_frame, held_out = torch.cat([mel for _, mel in train]).mean(0), torch.cat([mel for _, mel in val])
    WrappedLogger().info(
        f"Predicting the mean frame has a held-out mel_loss of {(held_out - mean_frame).abs().mean():.4f}."
    )
    return Task(
        Speaker(width), train, val, collate_fn=collate, lengths=[len(mel) for _, mel in train], sample_fn=speak,
        batch_weight=lambda batch: batch["frames"].sum(),  # Every loss is a mean over real frames.
    )  # fmt: skip
