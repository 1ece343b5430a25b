"""Trainers in one process: one thread at a time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import toys
from surestep import Callback, SurestepError


class AfterStep3(Callback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, trainer):
        if trainer.train_state["step"] == 3:
            self.action()


def test_a_trainer_in_a_second_thread_is_refused_and_the_first_is_unharmed(tmp_path, unbroken):
    made_earlier = toys.trainer(tmp_path / "earlier")
    attempts = [lambda: toys.train(tmp_path / "new"), made_earlier.train, made_earlier.evaluate]

    def try_in_another_thread():
        with ThreadPoolExecutor(1) as executor:
            while attempts:
                with pytest.raises(SurestepError, match="while another thread does"):
                    executor.submit(attempts.pop()).result()

    toys.train(tmp_path / "first", callbacks=[AfterStep3(try_in_another_thread)])
    assert not attempts and not (tmp_path / "new").exists()
    toys.assert_same(unbroken(), tmp_path / "first")


def test_trainers_may_take_turns_in_threads_of_their_own(tmp_path, unbroken):
    for name in ("one", "other"):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(toys.train, tmp_path / name).result()
        toys.assert_same(unbroken(), tmp_path / name)


def test_a_hook_may_run_another_trainer(tmp_path, unbroken):
    inner = AfterStep3(lambda: toys.train(tmp_path / "inner", mixed_precision="bf16"))
    toys.train(tmp_path / "outer", callbacks=[inner])
    toys.assert_same(unbroken(), tmp_path / "outer")
    toys.assert_same(unbroken(mixed_precision="bf16"), tmp_path / "inner")
