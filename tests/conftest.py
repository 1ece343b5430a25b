import gc
import logging
import os
import tempfile

import pytest
import torch
from hypothesis import settings

import toys
from launching import FEWER_COLLECTIONS, Team, spare_the_collector
from surestep.messages import package_logger

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
}
os.environ["SURESTEP_CACHE"] = (CACHE := tempfile.TemporaryDirectory()).name
torch.set_num_threads(1)
gc.set_threshold(FEWER_COLLECTIONS)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

LAYOUTS = {"ddp": (2, 0), "ddp3": (3, 0), "zero1": (2, 1), "zero2": (2, 2), "zero3": (2, 3)}
LAYOUTS |= {"fsdp": (2, "fsdp"), "fsdp3": (3, "fsdp")}


def pytest_collection_modifyitems(items):
    gc.freeze()  # `batch_size: auto` collects garbage after each try, and would walk all that was imported.
    for item in items:
        on_several_ranks = "layout" in item.fixturenames and item.callspec.params["layout"] != "single"
        if on_several_ranks or {"one", "two", "three", "four", "tiny_models"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_runtest_logfinish():
    torch.use_deterministic_algorithms(False)  # It belongs to the process.
    spare_the_collector()


@pytest.fixture(autouse=True)
def _cpu_unless_marked_gpu(request, monkeypatch):
    if torch.cuda.is_available() and not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def team(world):
    @pytest.fixture(scope="session")
    def fixture():
        made = Team(world)
        yield made
        made.close()

    return fixture


one, two, three, four = team(1), team(2), team(3), team(4)


def layouts(*names):
    return pytest.mark.parametrize("layout", names, indirect=True)


class Layout:
    """Trains toys in one layout, and asserts that this is the layout that ran."""

    def __init__(self, name, team):
        self.name, self.team = name, team
        self.world, self.stage = LAYOUTS.get(name, (1, 0))
        self.options = {"deepspeed": name} if self.stage else {}
        self.flags = ["--deepspeed", name] if self.stage else []
        if self.stage == "fsdp":
            self.options, self.flags = {"fsdp": True}, ["--fsdp"]

    def run(self, function, *arguments, **options):
        options = self.options | options
        return self.team.run(function, *arguments, **options) if self.team else [function(*arguments, **options)]

    def attempt(self, function, *arguments, **options):
        if self.team:
            return self.team.attempt(function, *arguments, **self.options | options)
        try:
            return [function(*arguments, **options)]
        except Exception as error:
            return [error]

    def train(self, work_dir, **options):
        assert self.run(toys.train, work_dir, **options) == [(self.world, self.stage)] * self.world
        return work_dir


@pytest.fixture(params=["single", "ddp", "zero2", "zero3", "fsdp"])
def layout(request):
    """Every layout, unless `layouts` names those that matter to the test."""
    team = {2: "two", 3: "three"}.get(LAYOUTS.get(request.param, (1,))[0])
    return Layout(request.param, team and request.getfixturevalue(team))


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Gives the folder of a toy's run that was never stopped. Tests share them, and only read them."""
    folders = {}

    def folder_of(layout=None, **options):
        layout = layout or Layout("single", None)
        key = layout.name, repr(sorted(options.items()))
        if key not in folders:
            folders[key] = layout.train(tmp_path_factory.mktemp("unbroken"), **options)
        return folders[key]

    return folder_of


@pytest.fixture
def said():
    """The messages that surestep shows during the test."""
    messages = []
    handler = logging.Handler(logging.INFO)
    handler.emit = lambda record: messages.append(record.getMessage())
    package_logger.addHandler(handler)
    yield messages
    package_logger.removeHandler(handler)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Folders as from_pretrained opens them: a GPT-2 and a BERT with random weights, and real byte-level tokenizers."""
    import transformers
    from tokenizers import ByteLevelBPETokenizer, processors

    folder, bpe = tmp_path_factory.mktemp("models"), ByteLevelBPETokenizer()
    text = ["What is the sum of one and two? It is three. good bad film User Assistant"] * 5
    bpe.train_from_iterator(text, 320, show_progress=False, special_tokens=["<eos>", "<cls>", "<turn>"])
    torch.manual_seed(0)
    size = {
        "vocab_size": 320,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "hidden_size": 16,
        "max_position_embeddings": 128,
    }
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<eos>").save_pretrained(
        folder / "gpt"
    )
    config = transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "gpt")
    bpe._tokenizer.post_processor = processors.TemplateProcessing(
        "<cls> $A <eos>", "<cls> $A <eos> $B:1 <eos>:1", [("<eos>", 0), ("<cls>", 1)]
    )
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, pad_token="<turn>", model_input_names=inputs
    ).save_pretrained(folder / "bert")
    transformers.BertModel(
        transformers.BertConfig(**size | {"num_hidden_layers": 2}, intermediate_size=16, initializer_range=0.2)
    ).save_pretrained(folder / "bert")
    return folder
