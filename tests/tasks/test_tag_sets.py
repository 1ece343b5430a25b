"""Which tags a tagger's head gets, and which tags are refused."""

import pytest

from command_lines import jsonl
from surestep import SurestepError
from surestep.tasks.context import TaskContext
from surestep.tasks.token_classification import token_classification


@pytest.fixture
def head_tags(tmp_path, tiny_models):
    def head_tags(tags, val_tags=None, **options):
        def write(name, tags):
            return str(jsonl(tmp_path / name, [{"tokens": [name] * len(tags), "tags": tags}] if tags else []))

        val_data = val_tags and write("b.jsonl", val_tags)
        task = token_classification(str(tiny_models / "bert"), write("a.jsonl", tags), val_data, val_share=0, **options)
        return list(task.model.config.id2label.values())

    return head_tags


@pytest.mark.parametrize(
    ("tags", "val_tags", "added"),
    [
        ("O B-a", "O", "I-a"),
        ("O B-a M-a E-a S-a", "O", ""),
        ("B M E S", "S", ""),
        ("O B-a E-a S-b", "O", ""),
        ("O B-a E-a S-b", "B-a I-a E-a S-a", "I-a S-a"),
    ],
)
def test_a_head_gets_only_tags_of_its_own_scheme(head_tags, tags, val_tags, added):
    assert set(head_tags(tags.split(), val_tags.split())) == {*tags.split(), *added.split()}


@pytest.mark.parametrize("stores_tags", [True, False])
def test_an_older_run_keeps_its_inside_tags(head_tags, stores_tags):
    old = ["O", "B-a", "E-a", "I-a", "M-a"]
    state = {"task": {"numbering": old} if stores_tags else {}, "reader_changes": []}
    with TaskContext(read_checkpoint_state=lambda: state).activate():
        assert head_tags(["O", "B-a", "M-a", "E-a"]) == old


@pytest.mark.parametrize("tag", ["B-PER,B-LOC", "B-PER|I-LOC", "B-PER; B-LOC", "O,B-LOC", "B-PER+O", "B-PER/LOC"])
def test_several_tags_for_one_word_are_refused(head_tags, tag):
    with pytest.raises(SurestepError, match="line 1: this sentence has several tags for one word"):
        head_tags(["O", "B-PER", "B-LOC", tag])


@pytest.mark.parametrize(
    "tags", [["O", "B-media/newspaper", "B-work of art", "B-C++", "B-C"], ["Case=Nom|Number=Sing", "$,", "$.", ","]]
)
def test_a_tag_may_hold_a_separator(head_tags, tags):
    assert set(tags) <= set(head_tags(tags))


def test_tags_that_look_alike_need_exact_labels(head_tags):
    with pytest.raises(SurestepError, match=r"the tag 'B-Per' looks like 'B-PER'.*--exact_labels"):
        head_tags(["O", "B-PER", "B-Per"])
    assert {"B-PER", "B-Per"} <= set(head_tags(["O", "B-PER", "B-Per"], exact_labels=True))


def test_a_file_without_sentences_is_refused_as_such(head_tags, tmp_path, tiny_models):
    (tmp_path / "a.csv").write_text("tokens,tags\n")
    with pytest.raises(SurestepError, match=r"a\.csv has no sentences"):
        token_classification(str(tiny_models / "bert"), str(tmp_path / "a.csv"))
    with pytest.raises(SurestepError, match="Every word of train_data has the tag 'O'"):
        head_tags(["O", "O"])
