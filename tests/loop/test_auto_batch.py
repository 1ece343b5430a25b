import pytest
import torch

import toys
from conftest import layouts
from surestep import SurestepError
from surestep.backend.launcher_config import reconcile
from surestep.config import Config
from surestep.loop.auto_batch import training_overhead_bytes
from toys import Tagger


class Cramped(Tagger):
    """Asks the allocator for the impossible above a batch size, which is lower on rank 1."""

    def __init__(self, room):
        super().__init__(0.2)
        self.room = room

    def forward(self, input_ids, labels, noise, index):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if len(index) > self.room - 2 * rank:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(input_ids, labels, noise, index)


@layouts("single", "ddp", "zero2", "zero3")
def test_auto_finds_the_largest_micro_batch_and_remembers_it(tmp_path, layout):
    options = {"batch_size": "auto", "global_batch_size": 16}
    layout.train(tmp_path / "auto", model=Cramped(7), stop=4, **options)
    layout.train(tmp_path / "auto", model=Cramped(100), **options)
    layout.train(tmp_path / "given", batch_size=7 if layout.world == 1 else 4, global_batch_size=16)
    toys.assert_same(tmp_path / "given", tmp_path / "auto")


def test_auto_says_when_nothing_fits(tmp_path):
    with pytest.raises(SurestepError, match="Not even one example"):
        toys.trainer(tmp_path, model=Cramped(0), batch_size="auto")


class ChokesOnLabels(Tagger):
    def forward(self, input_ids, labels, noise, index):
        if (labels != -100).sum() > 30:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(input_ids, labels, noise, index)


class LongQuestionsAndLongAnswers:
    lengths = (20,) * 20 + (10,) * 4

    def __len__(self):
        return 24

    def __getitem__(self, index):
        ids = torch.arange(self.lengths[index])
        return {
            "input_ids": ids,
            "labels": (ids % 7).masked_fill(ids < 18 * (index < 20), -100),
            "noise": 0.0,
            "index": index,
        }


def test_the_batch_with_most_labels_is_tried_too(tmp_path):
    toys.train(tmp_path, model=ChokesOnLabels(), data=LongQuestionsAndLongAnswers(), val=(), batch_size="auto")
    assert "micro-batches of up to 3," in (tmp_path / "logs/rank_0.log").read_text()


@pytest.mark.parametrize(
    ("deepspeed", "ema", "each"),
    [(None, False, 12), (None, True, 16), ("zero2", False, 3), ("zero2_offload", True, 0), ("zero3_offload", False, 0)],
)
def test_only_what_will_be_on_the_device_is_reserved(deepspeed, ema, each):
    options = reconcile(Config(deepspeed=deepspeed, enable_ema=ema), cpu=False)
    assert training_overhead_bytes(1000, options, 4, torch.device("cuda")) == 1000 * each


def test_no_room_for_the_optimizer_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("surestep.loop.auto_batch.training_overhead_bytes", lambda *_: 1 << 60)
    with pytest.raises(SurestepError, match="for its optimizer do not fit"):
        toys.trainer(tmp_path, batch_size="auto")
