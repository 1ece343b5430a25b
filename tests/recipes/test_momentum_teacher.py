"""examples/momentum_teacher.py, and a mean teacher in eval mode, against plain loops."""

import copy
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import research
import toys
from conftest import layouts
from launching import ROOT
from research import Net, assert_follows, cross_entropy, plain_loop
from surestep import Callback, SurestepError, Trainer, seeding

pytestmark = pytest.mark.slow


def build():
    torch.manual_seed(0)
    return runpy.run_path(str(ROOT / "examples/momentum_teacher.py"))["task"](width=8, momentum=0.8, images=24)


def train(work_dir, stop=None, **options):
    task = build()
    trainer = Trainer(
        task.model,
        task.train_dataset,
        task.train_dataset,
        batch_fn=task.batch_fn,
        loss_fn=task.loss_fn,
        companions=task.companions,
        callbacks=[*task.callbacks, toys.StopAt(stop)],
        work_dir=work_dir,
        **research.OPTIONS | {"batch_size": 8, "max_grad_norm": 0} | options,
    )
    trainer.train()
    trainer.evaluate()  # It must leave the teacher's statistics alone.
    return task.companions["teacher"].state_dict()


def plain_byol():
    task = build()
    student, teacher = task.model, task.companions["teacher"].requires_grad_(False)
    optimizer = torch.optim.Adam(student.parameters(), 1e-2)
    batches = np.concatenate([np.random.RandomState([42, 1, epoch]).permutation(24) for epoch in range(3)])
    for step, indices in enumerate(batches.reshape(9, 8), 1):
        seeding.reseed(42, seeding.FORWARD, step, 0)
        views = task.batch_fn(torch.stack([task.train_dataset[index] for index in indices]))
        task.loss_fn(student(views[0]), views).backward()
        optimizer.step()
        optimizer.zero_grad()
        for slow, fast in zip(teacher.parameters(), student.encoder.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.2)
    return student.state_dict(), teacher.state_dict()


def test_byol_gives_the_plain_loops_student_and_teacher_also_across_a_resume(tmp_path, layout):
    student, teacher = plain_byol()
    layout.run(train, tmp_path, stop=4)
    for trained_teacher in layout.run(train, tmp_path):
        assert toys.difference(trained_teacher, teacher) < 1e-4
    assert toys.difference(toys.weights(tmp_path), student) < 1e-4


def test_with_bitwise_the_teachers_statistics_do_not_depend_on_the_ranks(tmp_path, three):
    options = {"bitwise": True, "batch_size": 4}
    expected = train(tmp_path / "one", **options)
    for teacher in three.run(train, tmp_path / "three", **options):
        assert toys.difference(teacher, expected) == 0


def average(teacher, student, with_buffers=True):
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.data.lerp_(fast.data, 0.5)
    for slow, fast in zip(teacher.buffers(), student.buffers(), strict=True):
        if with_buffers and slow.is_floating_point():
            slow.lerp_(fast, 0.5)


def mean_teacher(with_buffers=True):
    student = Net(norm=True)
    teacher = copy.deepcopy(student)

    class Average(Callback):
        def on_step_end(self, trainer):
            with trainer.full_weights():
                average(teacher, student, with_buffers)

        def state_dict(self):
            return teacher.state_dict()

        def load_state_dict(self, state):
            teacher.load_state_dict(state)

    def loss(logits, batch):
        return cross_entropy(logits, batch) + F.mse_loss(logits, teacher(batch[0]).detach())

    return {"model": student, "companions": {"teacher": teacher}, "loss_fn": loss, "callbacks": [Average()]}


@layouts("single", "zero3")
def test_a_teacher_in_eval_mode_may_average_the_students_statistics(tmp_path, layout):
    given = mean_teacher()
    teacher = given["companions"]["teacher"].eval()
    expected = plain_loop(given["model"], loss=given["loss_fn"], after=lambda _: average(teacher, given["model"]))
    assert_follows(tmp_path, layout.run, mean_teacher, expected, batch_size=8)


def test_a_teacher_whose_statistics_would_never_change_is_refused(tmp_path):
    with pytest.raises(SurestepError, match=r'companion "teacher" change, but it is in eval mode'):
        research.train(tmp_path, **mean_teacher(with_buffers=False))
