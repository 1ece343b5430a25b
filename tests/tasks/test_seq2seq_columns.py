"""`seq2seq` refuses a record that means something else without one of the columns that it does not read."""

import pytest

import tiny_tasks
from command_lines import jsonl
from surestep.cli.task_function import find_task
from surestep.errors import SurestepError


@pytest.mark.parametrize(
    ("source", "column", "value", "problem"),
    [
        ("Say yes", "label", 0, "marks an unwanted answer"),
        ("Say yes", "kto_tag", False, "marks an unwanted answer"),
        ("What is in this picture?", "image", "cat.png", "refers to the image"),
        ("Say yes", "label", 1, None),
        ("Say yes", "image_url", "thumbnail.png", None),
    ],
)
def test_a_bad_answer_or_a_question_about_an_image_needs_the_option(tmp_path, source, column, value, problem):
    model = tiny_tasks.encoder_decoder(tmp_path / "t5")
    data = jsonl(
        tmp_path / "a.jsonl", [{"source": "a", "target": "b"}, {"source": source, "target": "c", column: value}]
    )

    def count_examples(**options):
        return len(find_task("seq2seq")(str(model), str(data), val_share=0, **options).train_dataset)

    assert count_examples(allow_unused=[column] if problem else None) == 2
    if problem:
        with pytest.raises(SurestepError, match=f"line 2: .*{problem}.*--allow_unused {column}"):
            count_examples()
