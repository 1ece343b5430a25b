import toys
from toys import checkpoints


def test_the_newest_is_found_by_its_real_step_and_users_files_are_left_alone(tmp_path, said):
    """D4."""
    (tmp_path / "epoch_notes").mkdir()
    (tmp_path / "step_99999").mkdir()
    (tmp_path / "step_99999" / "state.json").write_text('{"step": 99999}')
    (tmp_path / "steps.txt").write_text("mine")
    options = {"max_steps": 200, "batch_size": 8, "eval_strategy": "none", "log_step": 50}
    toys.train(tmp_path, stop=12, save_epoch=2, **options)
    toys.train(tmp_path, stop=100, save_step=90, **options)
    assert checkpoints(tmp_path) == ["epoch_2", "epoch_notes", "step_100", "step_90", "step_99999"]
    toys.train(tmp_path, stop=102, save_epoch=17, save_total_limit=2, **options)
    assert any("step_100 at step 100" in message for message in said)
    assert checkpoints(tmp_path) == ["epoch_17", "epoch_notes", "step_100", "step_99999"]
    assert (tmp_path / "steps.txt").read_text() == "mine"


def test_saves_by_epoch_by_fraction_and_at_the_end(tmp_path):
    toys.train(tmp_path / "half", save_epoch=0.5, max_steps=13)
    assert checkpoints(tmp_path / "half") == ["epoch_1", "epoch_2", "step_13", "step_3", "step_9"]
    toys.train(tmp_path / "none", save_strategy="none")
    assert checkpoints(tmp_path / "none") == ["step_12"]
