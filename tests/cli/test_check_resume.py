import pytest

import toys
from launching import TOY, Job, run, torchrun

pytestmark = pytest.mark.slow


class CountsItsReads(toys.Tokens):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index) | {"noise": self.reads / 100}


def careless():
    task = toys.task()
    task.train_dataset = CountsItsReads()
    return task


def test_a_sound_task_is_the_same_on_two_ranks(tmp_path):
    output = run([*torchrun(2), "train.py", *TOY, "--check_resume", "--work_dir", tmp_path / "run"])
    assert (
        "The check passed: every batch, loss and tensor is bit-identical up to step 6, with a resume after step 3"
        in output
    )
    assert not list(tmp_path.iterdir())


def test_a_dataset_with_its_own_counter_is_found(tmp_path):
    flags = ["--task", f"{__file__}:careless", "--check_resume", "--work_dir", tmp_path / "run"]
    with Job(1, *TOY, *flags) as job:
        assert job.exit_codes() == [1]
        assert "the batch differs first, at step 4" in job.output and "keeps its own random state" in job.output
