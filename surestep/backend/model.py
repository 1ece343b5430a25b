"""What is done to the user's model before it is wrapped: unwrapping, gradient checkpointing and compiling.

Keeps a large embedding table from making each backward pass dear on a CPU.

A pass would allocate, zero and add a gradient as large as the table, to change a few rows of it. Here it hands over
only its rows. They are added to one dense gradient, allocated once, which is all that DDP and the optimizer see.

Keeps the model's buffers, such as BatchNorm's statistics, equal on all ranks.

`gradient_checkpointing`: activations are computed again in the backward pass, block by block.

Frozen models that a run uses, such as a teacher. They are in no optimizer, checkpoint or export.

All that a run trains and saves: the model, and what a `loss_fn` that is a module has of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ..config import Config
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger
from ..optim.parameters import Freezing
from ..storage.model_format import ModelFormat, format_of
from ..storage.tensors import LOSS, is_fsdp_shard, is_of_loss
from .optimizer_step import HALVES
from .ranks import Ranks

log = WrappedLogger(__name__)


def is_stock_loss(module: Any) -> bool:
    """One of torch's own, whose class weights are a setting and no state."""
    return isinstance(module, nn.Module) and type(module).forward.__module__ == nn.MSELoss.__module__


def _tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    return chain(module.parameters(), module.buffers())


class ModelWithLoss(nn.Module):
    """The model's tensors keep their names. Those of the loss start with "loss_fn."."""

    def __init__(self, model: nn.Module, loss: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self._not_the_losss = {each for owner in (model, *companions.values()) for each in owner.modules()}
        self._not_the_losss |= {each for each in loss.modules() if is_stock_loss(each) and not list(each.parameters())}

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        yield from self.model.named_modules(remove_duplicate=remove_duplicate)
        yield from self.loss.named_modules(set(self._not_the_losss), LOSS, remove_duplicate)

    def own_tensors(self) -> dict[str, torch.Tensor]:
        """Those in the loss's state dict that belong to it alone."""
        own = set(_tensors(self)).difference(_tensors(self.model))
        saved = self.loss.state_dict(prefix=f"{LOSS}.", keep_vars=True)
        return {name: each for name, each in saved.items() if torch.is_tensor(each) and each in own}

    def state_dict(self, *_: Any, keep_vars: bool = False, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        return self.model.state_dict(keep_vars=keep_vars) | self.own_tensors()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        own = {name.removeprefix(f"{LOSS}."): state_dict[name] for name in self.own_tensors() if name in state_dict}
        self.loss.load_state_dict(own, strict=False)
        return self.model.load_state_dict(state_dict, strict=False)

    def get_buffer(self, target: str) -> torch.Tensor:
        is_the_models = not is_of_loss(target)
        return self.model.get_buffer(target) if is_the_models else self.loss.get_buffer(target.partition(".")[2])


def loss_names(whole: nn.Module) -> set[str]:
    return set(whole.own_tensors()) if isinstance(whole, ModelWithLoss) else set()


def module_of(loss_fn: Any) -> nn.Module | None:
    """The module that `loss_fn` is, or is a method of."""
    owner = getattr(loss_fn, "func", loss_fn)
    owner = getattr(owner, "__self__", owner)
    return owner if isinstance(owner, nn.Module) else None


def whole_of(model: nn.Module, loss: nn.Module | None, companions: Mapping[str, nn.Module]) -> nn.Module:
    """The model itself, unless the loss adds to it."""
    if loss is None:
        return model
    whole = ModelWithLoss(model, loss, companions)
    if len(list(whole.modules())) == len(list(model.modules())):
        return model
    if whole.own_tensors() and any(map(is_of_loss, model.state_dict())):
        raise SurestepError(
            f'The model has a part named "{LOSS}", which is also the name that the tensors of your loss_fn are saved '
            "under. Rename that part, or give it as loss_fn."
        )
    return whole


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # Through train(), which a module may override. Parents come first, so each child has the last word.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


def checked_companions(given: Any, model: nn.Module) -> dict[str, nn.Module]:
    given = {} if given is None else given
    if not (isinstance(given, Mapping) and all(isinstance(each, nn.Module) for each in given.values())):
        raise SurestepError(
            f'companions is a {type(given).__name__}, but should map names to modules, as in {{"teacher": teacher}}.'
        )
    names = {parameter: name for name, parameter in model.named_parameters()}
    for name, companion in given.items():
        if shared := next((names[each] for each in companion.parameters() if each in names), None):
            raise SurestepError(
                f'The companion "{name}" shares {shared} with the model, which is trained and saved. Keep it out of '
                "the model and call it in loss_fn, or give a copy.deepcopy of it. To keep a part of the model from "
                "training, use freeze."
            )
        if any(hasattr(each, "ds_tensor") for each in companion.parameters()):
            raise SurestepError(
                f'The companion "{name}" was loaded in shards by ZeRO-3, and nothing would gather it. Use ZeRO-2, or '
                "load it before the Trainer is made, in a script of your own."
            )
    return dict(given)


def take_from_rank0(module: nn.Module, ranks: Ranks) -> None:
    """As DDP does for the model: a module that starts from random numbers must be the same on all ranks."""
    for tensor in chain(module.parameters(), module.buffers()) if ranks.dp_size > 1 else ():
        if not hasattr(tensor, "ds_tensor"):
            values = tensor.detach().to(ranks.device).reshape(-1).clone()
            dist.broadcast(values.view(torch.uint8), 0)
            tensor.data.copy_(values.view(tensor.shape))


def with_statistics(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for each in module.modules() if getattr(each, "track_running_stats", False)]


@contextmanager
def _on_copies(layers: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Or the second pass would update the running statistics a second time."""
    real = [(layer, name, buffer) for layer in layers for name, buffer in layer.named_buffers(recurse=False)]
    for layer, name, buffer in real:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in real:
            setattr(layer, name, buffer)


def _recomputed(
    forward: Callable[..., Any], layers: Sequence[torch.nn.Module], /, *arguments: Any, **keywords: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    if not layers or torch.compiler.is_compiling():  # The compiler keeps such updates out of the second pass.
        return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
    passes = iter([nullcontext()])

    def once(*inputs: Any) -> Any:
        with next(passes, None) or _on_copies(layers):
            return forward(*inputs, **keywords)

    return checkpoint(once, *arguments, use_reentrant=False)


def checkpoint_gradients(module: Any) -> bool:
    """The blocks are a transformers model's layers, or the items of the outermost lists."""
    if getattr(module, "supports_gradient_checkpointing", False):
        module.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return True
    if not isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return sum(checkpoint_gradients(child) for child in module.children()) > 0
    for block in module:
        layers = with_statistics(block)
        # A norm layer alone saves nothing by it.
        has_weights = next(block.parameters(), None) is not None and not isinstance(block, _BatchNorm)
        if has_weights and getattr(block.forward, "func", None) is not _recomputed:
            block.forward = partial(_recomputed, block.forward, layers)
    return len(module) > 0


def saved_buffers(model: torch.nn.Module) -> list[str]:
    saved = model.state_dict(keep_vars=True).keys()
    return [name for name, _ in model.named_buffers() if name in saved]


def broadcast_buffers(model: torch.nn.Module, names: list[str], device: torch.device) -> None:
    """Rank 0's values hold for all, so that eval and resume see one model."""
    by_dtype = defaultdict(list)
    for name in names:
        buffer = model.get_buffer(name)
        by_dtype[buffer.dtype].append(buffer.data)
    for buffers in by_dtype.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers]).to(device)
        dist.broadcast(flat.view(torch.uint8), 0)
        for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(part.view_as(buffer))


LARGE = 1 << 20


@contextmanager
def accumulating_rows(model: Any) -> Iterator[None]:
    """For a transformers model's input embeddings. Any other model is left as it is."""
    try:
        table = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = None
    is_plain = type(table) is torch.nn.Embedding and not (table.sparse or table.scale_grad_by_freq)
    if not (is_plain and table.weight.requires_grad and table.weight.numel() >= LARGE):
        yield
        return
    dense = torch.empty_like(table.weight)  # Never touched, and so never resident, if a tied output layer gives one.

    def densify(weight: Any) -> None:
        if weight.grad.is_sparse:  # The step's first pass. Autograd adds the later ones in place.
            weight.grad = dense.zero_().add_(weight.grad)

    table.sparse = True
    try:
        with table.weight.register_post_accumulate_grad_hook(densify):
            yield
    finally:
        table.sparse = False


@dataclass(frozen=True)
class UserModel:
    given: torch.nn.Module  # It may be torch.compile's wrapper around `module`.
    module: torch.nn.Module
    format: ModelFormat
    whole: torch.nn.Module  # With what the loss has of its own.
    loss: torch.nn.Module | None
    companions: dict[str, torch.nn.Module]

    def freezing(self, config: Config) -> Freezing:
        return Freezing(self.whole, config, [p for each in self.companions.values() for p in each.parameters()])


def take_model(model: Any, config: Config, loss_fn: Any = None, companions: Any = None) -> UserModel:
    """Check the model, and undo what an earlier Trainer's `prepare` left on it."""
    if not isinstance(model, torch.nn.Module):
        raise SurestepError(f"model is a {type(model).__name__}, but should be a torch.nn.Module.")
    given = model.module if isinstance(model, DistributedDataParallel) else model
    module = getattr(given, "_orig_mod", given)
    for each in (given, module):
        vars(each).pop("_is_accelerate_prepared", None)
        if "_original_forward" in vars(each):
            each.forward = vars(each).pop("_original_forward")
    _refuse_several_devices(module)
    if any(map(is_fsdp_shard, module.parameters())):
        raise SurestepError(
            "The model is sharded already, by an earlier Trainer or by fully_shard. Build it anew, and leave the "
            "sharding to the fsdp option. init_from gives it the weights of an earlier run."
        )
    if config.gradient_checkpointing and not checkpoint_gradients(module):
        raise SurestepError(
            "gradient_checkpointing found no blocks in the model. Keep its layers in an nn.ModuleList or "
            "nn.Sequential, or call torch.utils.checkpoint in its forward."
        )
    loss, companions = module_of(loss_fn), checked_companions(companions, module)
    return UserModel(given, module, format_of(module), whole_of(module, loss, companions), loss, companions)


def place_beside(model: UserModel, ranks: Ranks) -> None:
    """Accelerate places the model alone."""
    for companion in model.companions.values():
        take_from_rank0(companion.to(ranks.device).eval(), ranks)
    if model.loss is not None and model.loss is not model.module:
        take_from_rank0(model.loss.to(ranks.device), ranks)


def _refuse_several_devices(model: torch.nn.Module) -> None:
    for module in model.modules():
        if len(places := {str(place) for place in (vars(module).get("hf_device_map") or {}).values()}) > 1:
            raise SurestepError(
                f"The model was loaded with a device_map that spreads it over {', '.join(sorted(places))}, but each "
                "rank trains on one device. Leave device_map out, and start one process for each GPU. For a model "
                "that does not fit on one, add --fsdp or --deepspeed zero3."
            )


def check_pure_bf16(model: torch.nn.Module, config: Config, stage: int) -> None:
    if stage or config.mixed_precision == "fp16":
        reason = "DeepSpeed" if stage else "mixed_precision fp16"
        raise SurestepError(f"pure_bf16 is true, but {reason} always steps fp32 weights. Drop one of the two.")
    if not any(each.dtype == torch.bfloat16 for each in model.parameters() if each.requires_grad):
        raise SurestepError(
            "pure_bf16 is true, but no weight that trains is in bf16. Load the model that way, as with "
            "--model_kwargs dtype=bfloat16, or drop pure_bf16."
        )


def keep_trained_weights_in_fp32(model: torch.nn.Module) -> None:
    """For fp16's loss scaling, which cannot unscale 16-bit gradients. Frozen weights stay as they are."""
    owners = [
        module
        for module in model.modules()
        if any(each.requires_grad and each.dtype in HALVES for each in module.parameters(recurse=False))
    ]
    for module in owners:
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.dtype in HALVES:
                tensor.data = tensor.data.float()
    if owners:
        log.warning("The model has 16-bit weights. With mixed_precision fp16, those that train are kept in fp32.")


def compile_in_place(model: torch.nn.Module, option: bool | str) -> None:
    """In place, so that no tensor's name changes."""
    name = "inductor" if option is True else str(option)
    if name not in (known := torch.compiler.list_backends(())):
        raise SurestepError(f'compile is "{name}", but should be true, false or a back end.{did_you_mean(name, known)}')
    model.compile(backend=name)
