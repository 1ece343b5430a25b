"""The result does not depend on how a step is cut: each run is compared with a plain loop over whole steps."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import research
import toys
from conftest import layouts
from research import Net
from surestep import SurestepError, Trainer, gather_rows
from surestep.loop.loss_normalization import LossNormalization

SIZE, STEPS, LR = 8, 2, 0.05
OPTIONS = {"max_steps": STEPS, "optimizer": "sgd", "lr": LR, "max_grad_norm": 0, "shuffle": False, "batch_size": 3}
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


def seeded():
    return torch.Generator().manual_seed(0)


def compute_loss(given, examples):
    batch = given.get("collate_fn", default_collate)(list(examples))
    if given["model"].training and "train_batch_fn" in given:
        batch = given["train_batch_fn"](batch)
    if given["loss_fn"] is None:
        output = given["model"](**batch) if isinstance(batch, dict) else given["model"](batch)
        return sum(value for key, value in output.items() if key.endswith("loss"))
    target = batch[1] if isinstance(given["loss_fn"], nn.Module) else batch
    loss = given["loss_fn"](given["model"](batch[0]), target)
    return sum(loss.values()) if isinstance(loss, dict) else loss


def assert_follows_plain_loop(folder, recipe, run=None, **options):
    """Compare the update, the last training loss and the eval loss. Return what the run has said."""
    given = recipe()
    model, data = given["model"].train(), list(given["train_dataset"])
    start = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for done in range(STEPS):
        loss = compute_loss(given, data[done * SIZE : (done + 1) * SIZE])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    options = OPTIONS | options | ({"eval_strategy": "epoch"} if "val_dataset" in given else {})
    figures, said = (
        run(research.train, folder, recipe, **options)[0] if run else research.train(folder, recipe, **options)
    )

    trained = (
        type(model).from_pretrained(folder / "final").state_dict() if hasattr(model, "config") else toys.weights(folder)
    )
    assert toys.difference(trained, model.state_dict()) < 1e-3 * toys.difference(start, model.state_dict())
    assert figures["train/loss"] == pytest.approx(loss.item(), 1e-4)
    if "val_dataset" in given:
        model.eval()
        assert figures["eval/loss"] == pytest.approx(compute_loss(given, given["val_dataset"]).item(), 1e-4)
    return said


def train(folder, recipe, **options):
    return research.train(folder, recipe, **OPTIONS | options)[1]


# Hand-written losses


def tags(void, size=24):
    """Rows of six labels, of which a share that differs from row to row is `void`."""
    generator = seeded()
    x, y = torch.randn(size, 6, 5, generator=generator), torch.randint(1, 3, (size, 6), generator=generator)
    y[torch.rand(size, 6, generator=generator) < torch.rand(size, 1, generator=generator)] = void
    y[3:6] = void  # A whole micro-batch has no label.
    return list(zip(x, y, strict=True))


def tagging(void=0, reduction="mean", weight=None, with_eval=True):
    def loss(logits, batch):
        return F.cross_entropy(logits.transpose(1, 2), batch[1], weight, ignore_index=void, reduction=reduction)

    given = {"model": Net(), "train_dataset": tags(void), "loss_fn": loss}
    return given | ({"val_dataset": tags(void, 11)} if with_eval else {})


class OwnLoss(Net):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x).transpose(1, 2), labels, ignore_index=0)}


def own_loss():
    data = [{"x": x, "labels": y} for x, y in tags(0)]
    return {"model": OwnLoss(), "train_dataset": data, "val_dataset": data[:11], "loss_fn": None}


@layouts("single", "ddp3", "zero3", "fsdp")
def test_a_model_whose_own_loss_ignores_label_0(tmp_path, layout):
    assert '(batch["labels"] != 0).sum()' in assert_follows_plain_loop(tmp_path, own_loss, layout.run)


@pytest.mark.parametrize(
    "settings,named",
    [
        ({"void": 255, "with_eval": False}, "a mean over (batch[1] != 255).sum()"),
        ({"void": 77, "weight": CLASS_WEIGHTS}, "class_weights[batch[1][batch[1] != 77]].sum()"),
        ({"reduction": "sum"}, "a sum"),
    ],
)
def test_void_labels_class_weights_and_sums(tmp_path, settings, named):
    assert named in assert_follows_plain_loop(tmp_path, partial(tagging, **settings))


def test_a_head_that_starts_at_zero_hides_nothing(tmp_path):
    def recipe():
        given = tagging()
        for parameter in given["model"].head.parameters():
            nn.init.zeros_(parameter)
        return given

    assert_follows_plain_loop(tmp_path, recipe)


def test_16_bits_hide_nothing(tmp_path):
    assert "(batch[1] != 0).sum()" in train(tmp_path, tagging, mixed_precision="bf16")


def by_ignore_index(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch[1], ignore_index=9)


def by_comparison(logits, batch):
    return F.cross_entropy(logits[batch[1] != 9], batch[1][batch[1] != 9])


def by_mask(logits, batch):
    return logits[batch[2]].square().mean()


def by_nan(logits, batch):
    is_known = ~batch[3].isnan()
    return F.mse_loss(logits[..., 0][is_known], batch[3][is_known])


@pytest.mark.parametrize("loss", [by_ignore_index, by_comparison, by_mask, by_nan])
def test_a_void_label_that_is_too_rare_to_be_in_the_checked_batches(tmp_path, loss):
    def recipe():
        x, y = torch.randn(5000, 6, 5, generator=seeded()), torch.randint(3, (5000, 6), generator=seeded())
        y[:2, 1:] = 9
        data = torch.utils.data.TensorDataset(x, y, y != 9, y.where(y != 9, torch.nan))
        return {"model": Net(), "train_dataset": data, "loss_fn": loss}

    assert_follows_plain_loop(tmp_path, recipe)


def test_each_term_has_its_own_count(tmp_path):
    class Terms(Net):
        def forward(self, x, labels):
            logits = super().forward(x)
            tag_loss = F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=0)
            return {"tag_loss": tag_loss, "size_loss": logits.square().mean(), "total_loss": logits.abs().sum() / 50}

    said = assert_follows_plain_loop(tmp_path, lambda: own_loss() | {"model": Terms()})
    assert 'tag_loss is a mean over (batch["labels"] != 0).sum()' in said and "total_loss is a sum" in said


# Models of transformers


def speech(reduction):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": (8,), "conv_kernel": (4,), "conv_stride": (2,), "num_conv_pos_embedding_groups": 2}
    names = (
        "hidden_dropout",
        "activation_dropout",
        "attention_dropout",
        "final_dropout",
        "layerdrop",
        "mask_time_prob",
    )
    config = transformers.Wav2Vec2Config(
        vocab_size=6,
        feat_extract_norm="layer",
        ctc_loss_reduction=reduction,
        **sizes,
        **convolutions,
        **dict.fromkeys(names, 0.0),
    )
    data = [(torch.randn(40 + 7 * (index % 5)), torch.randint(1, 6, (1 + index % 7,))) for index in range(16)]

    def collate(examples):
        sounds, texts = zip(*examples, strict=True)
        mask = pad_sequence([torch.ones(len(sound), dtype=torch.long) for sound in sounds], True)
        return {
            "input_values": pad_sequence(sounds, True),
            "attention_mask": mask,
            "labels": pad_sequence(texts, True, -100),
        }

    model = transformers.Wav2Vec2ForCTC(config)
    return {"model": model, "train_dataset": data, "val_dataset": data[:7], "collate_fn": collate, "loss_fn": None}


def segmentation():
    import transformers

    torch.manual_seed(0)
    blocks = {
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "patch_sizes": [3],
        "strides": [2],
        "mlp_ratios": [1],
    }
    config = transformers.SegformerConfig(
        num_encoder_blocks=1,
        num_attention_heads=[1],
        decoder_hidden_size=8,
        num_labels=3,
        **blocks,
        classifier_dropout_prob=0.0,
        drop_path_rate=0.0,
    )
    model = transformers.SegformerForSemanticSegmentation(config)
    model.decode_head.batch_norm.eval().train = lambda mode=True: None  # Batch statistics would depend on the cut.
    labels = torch.randint(3, (16, 8, 8)).where(torch.rand(16, 8, 8) > torch.rand(16, 1, 1), 255)
    data = [{"pixel_values": torch.randn(3, 8, 8), "labels": row} for row in labels]
    return {"model": model, "train_dataset": data, "val_dataset": data[:7], "loss_fn": None}


def masked_images():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.ViTForMaskedImageModeling(
        transformers.ViTConfig(image_size=8, patch_size=2, encoder_stride=2, **sizes)
    )
    data = [
        {"pixel_values": torch.randn(3, 8, 8), "bool_masked_pos": torch.rand(16) < torch.rand(())} for _ in range(16)
    ]
    return {"model": model, "train_dataset": data, "val_dataset": data[:7], "loss_fn": None}


@pytest.mark.parametrize(
    "recipe,named",
    [
        (partial(speech, "mean"), "a mean over the examples"),
        (partial(speech, "sum"), "a sum"),
        (segmentation, '(batch["labels"] != 255).sum()'),
        (masked_images, 'batch["bool_masked_pos"].sum()'),
    ],
    ids=["ctc mean", "ctc sum", "segformer", "masked images"],
)
def test_models_of_transformers(tmp_path, recipe, named):
    assert named in assert_follows_plain_loop(tmp_path, recipe)


@pytest.mark.parametrize("reduction,named", [("mean", "a mean over the examples"), ("sum", "a sum")])
def test_speech_with_dropout_specaugment_and_a_norm_over_the_padding(tmp_path, reduction, named):
    given = speech(reduction)
    config = given["model"].config
    config.update({"feat_extract_norm": "group", "mask_time_prob": 0.3, "mask_time_length": 2, "hidden_dropout": 0.2})
    assert named in train(tmp_path, lambda: given | {"model": type(given["model"])(config)})


def test_a_mixture_of_experts_is_not_refused(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=30, intermediate_size=8, output_router_logits=True, router_aux_loss_coef=0.1, **sizes
    )
    data = [{"input_ids": ids, "labels": ids.where(ids > ids[0], -100)} for ids in torch.randint(30, (24, 12))]
    said = train(tmp_path, dict, model=transformers.MixtralForCausalLM(config), train_dataset=data, loss_fn=None)
    assert "\n  loss " not in said


# Graphs


class NodeClassifier(Net):
    def forward(self, graph):
        logits = super().forward(graph.x.index_add(0, graph.edges[0], graph.x[graph.edges[1]]))
        if not hasattr(graph, "train_mask"):
            return {"loss": F.mse_loss(logits[:, 0], graph.y.float())}
        mask = graph.train_mask if self.training else ~graph.train_mask
        return {"loss": F.cross_entropy(logits[mask], graph.y[mask])}


def graphs(has_mask):
    torch.manual_seed(0)
    sizes = torch.randint(3, 20, (16,)).tolist()
    data = [(torch.randn(n, 5), torch.randint(n, (2, 2 * n + 1)), torch.randint(3, (n,))) for n in sizes]

    def collate(examples):
        x, edges, y = zip(*examples, strict=True)
        starts = torch.tensor([0, *map(len, x)]).cumsum(0)
        edges = torch.cat([own + start for own, start in zip(edges, starts, strict=False)], 1)
        masks = {"train_mask": torch.cat(x)[:, 0] > 0} if has_mask else {}
        return SimpleNamespace(x=torch.cat(x), edges=edges, y=torch.cat(y), **masks)

    given = {"train_dataset": data, "val_dataset": data[:7], "collate_fn": collate, "loss_fn": None}
    return given | {"model": NodeClassifier()}


@pytest.mark.parametrize("has_mask,named", [(False, "len(batch.y)"), (True, "batch.train_mask.sum()")])
def test_a_node_loss(tmp_path, has_mask, named):
    assert named in assert_follows_plain_loop(tmp_path, partial(graphs, has_mask))


# Labels that are made on the device


def make_labels(batch):
    return batch[0], batch[1].where(batch[0][..., 0] > batch[0][:, :1, 1], -100)


class PerToken(Net):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)


def made_labels(is_stock):
    loss = nn.CrossEntropyLoss() if is_stock else research.cross_entropy
    given = {"train_dataset": tags(0), "val_dataset": tags(0, 11), "train_batch_fn": make_labels}
    return given | {"model": PerToken(), "loss_fn": loss}


@pytest.mark.parametrize("layout,is_stock", [("single", True), ("single", False), ("ddp", False)], indirect=["layout"])
def test_labels_that_train_batch_fn_makes(tmp_path, layout, is_stock):
    said = assert_follows_plain_loop(tmp_path, partial(made_labels, is_stock), layout.run)
    assert "(batch[1] != -100).sum(), counted after batch_fn" in said


def test_random_labels_are_counted_as_they_are_trained_on(tmp_path):
    trained = []

    def mask_some(batch):
        trained.append((batch[0], batch[1].where(torch.rand(batch[1].shape) < torch.rand(len(batch[1]), 1), -100)))
        return trained[-1]

    given = made_labels(False) | {"train_batch_fn": mask_some}
    train(tmp_path, lambda: given, max_steps=1)
    assert len(trained) == 3
    model = PerToken()
    x, y = map(torch.cat, zip(*trained, strict=True))
    F.cross_entropy(model(x), y).backward()
    torch.optim.SGD(model.parameters(), LR).step()
    assert toys.difference(toys.weights(tmp_path), model.state_dict()) < 1e-7


# Losses that couple the examples


def in_batch_negatives(output, batch):
    return F.cross_entropy(output[:, :3] @ output[:, 3:].T, torch.arange(len(output)))


def gathered_negatives(output, batch, reduction="mean"):
    others, start = gather_rows(output[:, 3:])
    return F.cross_entropy(output[:, :3] @ others.T, start + torch.arange(len(output)), reduction=reduction)


def noisy_negatives(output, batch):
    return in_batch_negatives(output + 0.1 * torch.randn_like(output), batch)


def dice(output, batch):
    share, truth = output.sigmoid(), (batch[0][:, :1] > 0).expand_as(output)
    return 1 - 2 * (share * truth).sum() / (share.square().sum() + truth.sum() ** 2 + 1)


def towers(loss=in_batch_negatives):
    return {"model": Net(outputs=6), "train_dataset": research.pairs(), "loss_fn": loss}


@pytest.mark.parametrize("loss", [in_batch_negatives, gathered_negatives, noisy_negatives, dice])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_coupled_loss_is_refused_before_anything_is_written(tmp_path, loss, batch_size):
    with pytest.raises(SurestepError, match="add: batch_weight=lambda batch: 1"):
        train(tmp_path, partial(towers, loss), batch_size=batch_size)
    assert not (tmp_path / "run.json").exists()


def test_a_coupled_loss_trains_in_one_micro_batch_or_on_the_users_word(tmp_path):
    said = assert_follows_plain_loop(tmp_path / "whole", towers, batch_size=SIZE)
    assert "\n  loss " not in said and "batch_weight" not in said
    with pytest.raises(SurestepError, match="set batch_size to 8"):
        train(tmp_path / "whole", towers, batch_size=4, max_steps=3)
    train(tmp_path / "parts", towers, batch_size=4, batch_weight=lambda batch: 1)
    model, (x, _) = Net(outputs=6), research.pairs().tensors
    expected = sum(in_batch_negatives(model(part), None).item() for part in x[:8].split(4)) / 2
    assert toys.column(tmp_path / "parts")[0][1] == pytest.approx(expected)


@layouts("ddp")
def test_ranks_cut_a_step_unless_the_loss_gathers(tmp_path, layout):
    for error in layout.attempt(train, tmp_path / "apart", towers, batch_size=4):
        assert "call surestep.gather_rows" in str(error)
    for reduction in ("mean", "sum"):
        recipe = partial(towers, partial(gathered_negatives, reduction=reduction))
        assert_follows_plain_loop(tmp_path / reduction, recipe, layout.run, batch_size=4)


def test_a_mean_over_the_padding_is_refused(tmp_path):
    data = [x[: 1 + index % 6] for index, (x, _) in enumerate(tags(0))]
    given = {"train_dataset": data, "collate_fn": partial(pad_sequence, batch_first=True)}
    with pytest.raises(SurestepError, match="batch_weight"):
        train(tmp_path, dict, loss_fn=lambda output, x: (output * x[..., :3]).square().mean(), **given)


# Random losses


def denoising(logits, batch):
    noise = torch.randn_like(logits)
    return (F.mse_loss(logits + noise, noise.roll(1, -1), reduction="none") / torch.rand(len(logits), 1, 1)).mean()


def random_mask(logits, batch):
    return logits[torch.rand(logits.shape) < 0.5].square().mean()


@pytest.mark.parametrize("loss", [denoising, random_mask])
def test_a_random_loss_keeps_its_weights_and_the_check_leaves_no_trace(tmp_path, loss):
    def recipe():
        model = nn.Sequential(nn.BatchNorm1d(6), Net(), nn.Dropout(0.3))
        return {"model": model, "train_dataset": [(x, 0.0) for x, _ in tags(0)], "loss_fn": loss}

    for seed in range(3):
        train(tmp_path / f"checked {seed}", recipe, seed=seed)
        train(tmp_path / f"told {seed}", recipe, seed=seed, batch_weight=lambda batch: len(batch[0]))
        toys.assert_same(tmp_path / f"checked {seed}", tmp_path / f"told {seed}")


@pytest.mark.parametrize("reduction,named", [("mean", "(batch[1] != 0).sum()"), ("sum", "a sum")])
def test_the_count_of_a_random_loss_is_found(tmp_path, reduction, named):
    given = tagging(reduction=reduction)

    def loss(logits, batch):
        return given["loss_fn"](logits + torch.randn_like(logits), batch)

    assert named in train(tmp_path, lambda: given | {"loss_fn": loss})


def test_the_check_leaves_no_trace_in_what_a_loss_collects(tmp_path):
    seen = []

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("examples", torch.zeros(()))

        def forward(self, logits, batch):
            self.examples += len(logits)
            seen.append(len(logits))
            return logits.square().mean()

    loss = Counting()
    train(tmp_path, lambda: tagging() | {"loss_fn": loss}, eval_strategy="epoch")
    assert loss.examples == sum(seen) == STEPS * SIZE + 11


# Other sources of batches, and resuming


@layouts("single", "ddp")
def test_a_stream_that_can_be_read_only_once(tmp_path, layout):
    assert "(batch[1] != 0).sum()" in assert_follows_plain_loop(tmp_path, generated, layout.run)


def generated():
    return tagging(with_eval=False) | {"train_dataset": (example for example in tags(0))}


def test_a_dataset_of_batches_is_not_refused(tmp_path):
    loader = DataLoader(list(DataLoader(research.pairs(), 4)), batch_size=None)
    assert "not checked" in train(tmp_path, dict, train_dataset=loader, batch_size=1, global_batch_size=2)


def test_a_trainer_that_only_evaluates(tmp_path):
    given = tagging()
    trainer = Trainer(given["model"], loss_fn=given["loss_fn"], batch_size=3, work_dir=tmp_path, log_to="none")
    assert trainer.evaluate(tags(0))["loss"] == pytest.approx(compute_loss(given, tags(0)).item(), 1e-5)


@pytest.mark.parametrize("recipe", [partial(tagging, 77, weight=CLASS_WEIGHTS), partial(made_labels, False)])
def test_a_resume_and_a_replay_weigh_as_the_run_did(tmp_path, recipe):
    options = OPTIONS | {"max_steps": 4, "eval_strategy": "step", "eval_step": 1}
    unbroken = research.trainer(tmp_path / "unbroken", **recipe() | options)
    unbroken.train()
    for stop in (2, None):
        research.train(tmp_path / "broken", recipe, stop, **options)
    toys.assert_same(tmp_path / "unbroken", tmp_path / "broken")
    assert unbroken.explain(3).loss == pytest.approx(toys.column(tmp_path / "broken")[2][1])


def begin_as_an_earlier_version(work_dir, monkeypatch, recipe, **options):
    with monkeypatch.context() as patch:
        patch.setattr(LossNormalization, "state_dict", lambda self: {})
        train(work_dir, recipe, stop=1, batch_weight=lambda batch: batch[1].numel(), **options)


def test_a_run_of_an_earlier_version_goes_on_with_the_right_weights_and_scores_best_anew(tmp_path, monkeypatch):
    recipe, options = partial(tagging, reduction="sum"), {"eval_strategy": "step", "eval_step": 1, "lr": 1e-4}
    train(tmp_path / "new", recipe, **options)
    begin_as_an_earlier_version(tmp_path / "old", monkeypatch, recipe, **options)
    said = train(tmp_path / "old", recipe, **options)
    assert "earlier version" in said and "best/ was evaluated again" in said
    assert toys.column(tmp_path / "old")[-1] == pytest.approx(toys.column(tmp_path / "new")[-1], rel=0.05)


def test_a_run_of_an_earlier_version_whose_loss_depends_on_the_cut_needs_a_batch_weight(tmp_path, monkeypatch):
    begin_as_an_earlier_version(tmp_path, monkeypatch, towers)
    with pytest.raises(SurestepError, match="batch_weight=lambda batch: 1"):
        train(tmp_path, towers)
    train(tmp_path, towers, batch_weight=lambda batch: 1)
    assert toys.status(tmp_path)["step"] > 1


def evaluate_stream(work_dir, is_sharded):
    trainer = research.trainer(work_dir)
    rank, examples = trainer.accelerator.process_index, list(research.pairs())
    return trainer.evaluate(iter(examples[rank::2] if is_sharded else examples[rank:] + examples[:rank]))["loss"]


@layouts("ddp")
def test_an_eval_stream_may_shard_itself_but_not_shuffle_by_rank(tmp_path, layout):
    x, y = research.pairs().tensors
    assert layout.run(evaluate_stream, tmp_path, True)[0] == pytest.approx(F.cross_entropy(Net()(x), y).item())
    for error in layout.attempt(evaluate_stream, tmp_path, False):
        assert "same examples in a different order" in str(error)


# What the first few batches do not show


def examples(size=96):
    generator = seeded()
    return torch.randn(size, 5, generator=generator), torch.rand(size, generator=generator)


def rare_class(divides_by_weights):
    x, _ = examples(960)
    data = list(zip(x, (torch.arange(960) == 1) * 2, strict=True))

    def loss(logits, batch):
        weighted = F.cross_entropy(logits, batch[1], CLASS_WEIGHTS, reduction="mean" if divides_by_weights else "none")
        return weighted.mean()

    return {"model": Net(), "train_dataset": data, "loss_fn": loss}


@pytest.mark.parametrize("divides_by_weights", [True, False])
def test_class_weights_count_even_if_the_weighted_class_is_rare(tmp_path, divides_by_weights):
    assert_follows_plain_loop(tmp_path, partial(rare_class, divides_by_weights))


def optional_term(is_left_out, every, size=96):
    x, target = examples(size)
    has_target = torch.arange(size) % every == 1
    has_target[[2, 12]] = True
    data = list(zip(x, target, has_target, torch.arange(size) % 2, strict=True))

    def loss(output, batch):
        _, target, mask, labels = batch
        losses = {"class_loss": F.cross_entropy(output, labels)}
        if mask.any():
            losses["value_loss"] = F.mse_loss(output[mask, 0], target[mask])
        elif not is_left_out:
            losses["value_loss"] = 0 * output.sum()
        return losses

    return {"model": Net(), "train_dataset": data, "val_dataset": data[:21], "loss_fn": loss}


@pytest.mark.parametrize(("every", "batch_size"), [(4, 1), (19, 2), (19, 3)])
@pytest.mark.parametrize("is_left_out", [True, False])
def test_a_term_that_only_some_examples_have(tmp_path, is_left_out, every, batch_size):
    assert_follows_plain_loop(tmp_path, partial(optional_term, is_left_out, every), batch_size=batch_size)


def test_a_term_that_was_too_rare_to_be_checked_stops_the_run_before_its_update(tmp_path):
    with pytest.raises(SurestepError, match=r'batch_weight=lambda batch: \{"value_loss"'):
        train(tmp_path, partial(optional_term, True, 9999, 9999))


def detector(empty, size):
    x, share = examples(size)
    has_box = torch.arange(3) <= 3 * share[:, None]
    has_box[empty] = False
    data = list(zip(x, has_box.float(), strict=True))

    def loss(logits, batch):
        return F.binary_cross_entropy_with_logits(logits, batch[1], reduction="sum") / batch[1].sum().clamp(min=1)

    return {"model": Net(), "train_dataset": data, "val_dataset": data[:21], "loss_fn": loss}


@pytest.mark.parametrize(("empty", "size"), [(slice(3, 6), 960), (slice(3, 16), 24)])
@layouts("single", "ddp3")
def test_micro_batches_without_boxes_keep_their_loss(tmp_path, layout, empty, size):
    assert "max(batch[1].sum(), 1)" in assert_follows_plain_loop(tmp_path, partial(detector, empty, size), layout.run)


def two_means(logits, batch):
    tags = F.cross_entropy(logits.transpose(1, 2), batch[1], ignore_index=0)
    return 0.1 * tags + F.cross_entropy(logits[:, 0], (batch[0][:, 0, 0] > 0).long())


def sum_and_penalty(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch[1], reduction="sum") + 0.1


@pytest.mark.parametrize("loss_fn", [two_means, sum_and_penalty])
def test_a_small_term_of_another_kind_is_not_taken_for_rounding(tmp_path, loss_fn):
    with pytest.raises(SurestepError, match="key of its own"):
        train(tmp_path, tagging, loss_fn=loss_fn)
