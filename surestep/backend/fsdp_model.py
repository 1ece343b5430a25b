"""`ShardedModel`: the user's model under torch's `fully_shard`.

FSDP shards each parameter along its first dimension, and gathers the weights of a *unit* when the unit is called. The
units are the *blocks*, usually the layers (see fsdp_blocks.py), and the *root*, which holds all other weights. Between
steps a parameter is a DTensor. While its unit is gathered, the module holds a full tensor in its place, which is the
leaf that autograd sees.

FSDP's own gradient reduction is turned off, and ordered_sum.py takes the gradients from those leaves. FSDP's reduction
would mix up gradients when the ranks use different parameters, and its order of addition depends on the rank count.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from ..config import Config
from ..data.containers import map_tensors
from ..errors import SurestepError
from ..storage.tensors import HALF_DTYPES, is_fsdp_shard
from ..user_types import ModelOutput
from .bitwise import WeightWatcher
from .fsdp_blocks import find_blocks
from .model import UserModel
from .ranks import Ranks
from .running_stats import find_layers_with_running_stats

ROOT = -1  # The root's index among the units. The blocks count from 0.

_Inputs = tuple[tuple[object, ...], dict[str, object]]  # The positional and keyword arguments of a call.


class _Slot(NamedTuple):
    """A module and the attribute name under which it holds a parameter. A tied parameter has several slots."""

    module: nn.Module
    name: str


class _Root(nn.Module):
    """The root unit. `fully_shard` gets this wrapper, so it neither changes the model's class nor sees its inputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run_model: Callable[[], None]) -> None:
        run_model()


class ShardedModel(nn.Module):
    """Shards the model in place, and decides when each unit is gathered and freed. Call it as you would the model.

    Scalar parameters are not sharded, and neither are those of a loss module (a `loss_fn` that is an `nn.Module`).

    Attributes:
        root: The root unit.
        blocks: The other units.
        replacements: The new parameter for each one that sharding has replaced.
        leaves: For each sharded parameter, the full tensor that the model computes with.
        unit_index: For each sharded parameter, the index of its block, or ROOT.
        call_order_checksum: A checksum of which blocks were called with gradients, and in what order. Ranks compare it.
        call_model: What `forward` calls. The back end replaces it with the model under autocast.
        keeps_root_gathered: Returns True while a step or an evaluation needs the root's weights. The back end sets it.
    """

    def __init__(self, user_model: UserModel, ranks: Ranks, config: Config, reshard_after_forward: bool) -> None:
        super().__init__()
        model = user_model.maybe_compiled
        self._ranks = ranks
        self.replacements: dict[nn.Parameter, nn.Parameter] = {}
        self.leaves: dict[torch.Tensor, torch.Tensor] = {}
        self.unit_index: dict[torch.Tensor, int] = {}
        self.call_order_checksum = 0
        # A `partial` is not a module, so nn.Module does not register the model as a child a second time.
        self.call_model: Callable[..., ModelOutput] = partial(model.__call__)
        self.keeps_root_gathered: Callable[[], bool] = lambda: False

        self._slots: dict[torch.Tensor, _Slot] = {}  # One slot of each sharded parameter.
        self._loss_parameters: set[nn.Parameter] = set()
        if user_model.loss_module:
            for module in set(user_model.loss_module.modules()).difference(model.modules()):
                self._loss_parameters.update(module.parameters(recurse=False))
        self._hidden_inputs: _Inputs = (), {}  # A block's inputs, between `_hide_inputs` and `_before_block`.
        self._called_blocks: dict[int, None] = {}  # The keys are in the order of their first call in this micro-batch.
        self._on_block_done: Callable[[int], None] | None = None  # It is set only during a backward pass.
        self._changed_weights: set[torch.Tensor] | None = None  # It is None unless weights are being watched.
        self._watchers: dict[int, WeightWatcher[torch.Tensor]] = {}

        blocks = list(find_blocks(user_model.module, config.fsdp_wrap).values())
        self._shard_model(_Root(model), blocks, config, reshard_after_forward)
        model.register_forward_pre_hook(torch.compiler.disable(self._gather_root), prepend=True)
        model.register_forward_hook(torch.compiler.disable(self._free_root_if_idle))
        self._find_leaves()

    # Sharding

    def _shard_model(self, root: _Root, blocks: list[nn.Module], config: Config, reshard_after_forward: bool) -> None:
        """Shard one unit at a time, with rank 0's values, so that no device ever holds the whole model."""
        device = self._ranks.device
        assert self._ranks.dp_group is not None
        mesh = DeviceMesh.from_group(self._ranks.dp_group, device.type)
        offload = CPUOffloadPolicy(pin_memory=device.type != "cpu") if config.fsdp_offload else OffloadPolicy()
        shard = partial(fully_shard, mesh=mesh, offload_policy=offload)
        self._broadcast_buffers(root)

        self.blocks: list[FSDPModule] = []
        for index, block in enumerate(blocks):
            dtype = _choose_block_dtype(block, config)
            policy = MixedPrecisionPolicy(param_dtype=dtype, cast_forward_inputs=False)
            shard_block = partial(shard, mp_policy=policy, reshard_after_forward=reshard_after_forward)
            # Each pre-hook is prepended, so they run in this order: `_hide_inputs`, FSDP's own, `_before_block`.
            before_block = torch.compiler.disable(partial(self._before_block, index, dtype))
            block.register_forward_pre_hook(before_block, prepend=True, with_kwargs=True)
            block.register_forward_hook(torch.compiler.disable(partial(self._after_block, index)))
            self.blocks.append(self._shard_unit(block, index, shard_block))
            block.register_forward_pre_hook(torch.compiler.disable(self._hide_inputs), prepend=True, with_kwargs=True)

        self.root = self._shard_unit(root, ROOT, partial(shard, reshard_after_forward=False))
        self.root.set_requires_gradient_sync(False)
        self.root.set_reshard_after_backward(False)

    def _broadcast_buffers(self, root: nn.Module) -> None:
        """Put every buffer on the device, with rank 0's values. A buffer that modules share stays shared."""
        placed: dict[torch.Tensor, torch.Tensor] = {}
        for module in root.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if buffer not in placed:
                    values = self._broadcast(buffer)
                    if buffer.is_meta:  # A meta tensor's `.data` cannot be given real values.
                        placed[buffer] = values
                    else:
                        buffer.data = values
                        placed[buffer] = buffer
                setattr(module, name, placed[buffer])

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return rank 0's values of `tensor` on the device. On the other ranks it may be on the meta device."""
        ranks = self._ranks
        values = torch.empty_like(tensor, device=ranks.device) if tensor.is_meta else tensor.detach().to(ranks.device)
        if ranks.dp_size == 1 or values.numel() == 0:
            return values
        values = values.contiguous() if ranks.dp_rank == 0 else values.new_empty(values.shape)
        dist.broadcast(values.view(-1).view(torch.uint8), group_src=0, group=ranks.dp_group)
        return values

    def _shard_unit(self, unit: nn.Module, index: int, shard: Callable[[nn.Module], object]) -> FSDPModule:
        """Give the unit's parameters rank 0's values, and call `shard` on it. Return the unit."""
        slots = _find_unsharded_slots(unit)
        # FSDP refuses a scalar, and a loss module needs its tensors in full. Both are unregistered during `shard`.
        replicated = {parameter for parameter in slots if parameter.ndim == 0 or parameter in self._loss_parameters}
        for original, its_slots in slots.items():
            values = self._broadcast(original)
            if original in replicated and not original.is_meta:
                original.data = values
            else:
                self.replacements[original] = nn.Parameter(values, original.requires_grad)
                original.data = original.data.new_empty(0)  # This frees the unsharded values.
            _set_parameter(its_slots, None if original in replicated else self.replacements[original])
        shard(unit)
        for original, its_slots in slots.items():
            if original in replicated:
                _set_parameter(its_slots, self.replacements.get(original, original))
            else:
                slot = its_slots[0]
                sharded = getattr(slot.module, slot.name)
                self.replacements[original] = sharded
                self.unit_index[sharded] = index
                self._slots[sharded] = slot
        assert isinstance(unit, FSDPModule)
        return unit

    def _find_leaves(self) -> None:
        """Gather each unit once, which makes FSDP create its full tensors, and record those."""
        with torch.no_grad():
            self._call_root(lambda: None)  # FSDP initializes itself at the root's first call.
        # The root is listed twice, to check that FSDP reuses the same tensor each time that it gathers a parameter.
        for index, unit in (*enumerate(self.blocks), (ROOT, self.root), (ROOT, self.root)):
            unit.unshard()
            for parameter in self._parameters_of_unit(index):
                slot = self._slots[parameter]
                leaf = getattr(slot.module, slot.name)
                first_leaf = self.leaves.setdefault(parameter, leaf)
                if leaf is not first_leaf or is_fsdp_shard(leaf):
                    raise SurestepError(
                        f"The FSDP of torch {torch.__version__} stores its parameters in a way that surestep does not "
                        "support, so nothing would train. Install the torch release in constraints.txt, or use "
                        "--deepspeed zero3."
                    )
            unit.reshard()

    def _parameters_of_unit(self, index: int) -> list[torch.Tensor]:
        return [parameter for parameter, its_index in self.unit_index.items() if its_index == index]

    def invalidate_replaced_parameters(self) -> None:
        """Make any use of a replaced parameter raise an error. Call it once the optimizers hold the new ones."""
        for original in self.replacements:
            original.__class__ = _ReplacedParameter
        self.replacements.clear()

    # The forward pass

    def begin_micro_batch(self) -> None:
        self._called_blocks = {}
        self.root.unshard()  # A user's step may call a part of the model, which does not gather the root.
        self._start_watcher(ROOT)

    def forward(self, *args: object, **kwargs: object) -> ModelOutput:
        outputs: list[ModelOutput] = []
        errors: list[Exception] = []

        def run_model() -> None:
            try:
                outputs.append(self.call_model(*args, **kwargs))
            except Exception as error:  # FSDP must see the end of the root's forward pass even then.
                errors.append(error)

        self._call_root(run_model)
        self.root.unshard()  # FSDP has freed the root if the model ran autograd inside its forward pass.
        if errors:
            raise errors.pop()
        return outputs.pop()

    def _call_root(self, run_model: Callable[[], None]) -> None:
        assert isinstance(self.root, nn.Module)
        self.root(run_model)

    def reshard_all(self) -> None:
        """Free all gathered weights, which would be out of date once the shards change."""
        self._watchers = {}
        for unit in (*self.blocks, self.root):
            unit.reshard()

    def _gather_root(self, *_: object) -> None:
        self.root.unshard()

    def _free_root_if_idle(self, *_: object) -> None:
        """Free the root when a user's hook has called the model. Otherwise its edits would go to gathered copies."""
        if not (self.keeps_root_gathered() or torch.is_grad_enabled()):
            self.root.reshard()

    def _hide_inputs(self, block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> _Inputs:
        """Hide a block's inputs from FSDP's pre-hook, which would pass them through an autograd node of its own.

        If an input is also used elsewhere, that node changes the order in which autograd adds its gradients. FSDP needs
        the node only to finish a block after its backward pass, and here `_on_output_gradient` does that instead.
        """
        self._hidden_inputs = args, kwargs
        return (), {}

    def _before_block(self, index: int, dtype: torch.dtype | None, block: nn.Module, *_: object) -> _Inputs:
        """Give the block its inputs back, cast to `dtype` if its weights were gathered in that dtype."""
        self._start_watcher(index)
        args, kwargs = self._hidden_inputs
        self._hidden_inputs = (), {}
        if dtype is None:
            return args, kwargs
        cast_args = tuple(_cast_input(value, dtype) for value in args)
        return cast_args, {name: _cast_input(value, dtype) for name, value in kwargs.items()}

    def _after_block(self, index: int, block: nn.Module, args: object, output: ModelOutput) -> ModelOutput:
        """Record the call, and hook the block's outputs, to learn when the backward pass reaches them."""
        self._check_watcher(index)
        is_recomputation = self._on_block_done is not None
        if is_recomputation or not torch.is_grad_enabled():
            return output
        self._called_blocks.setdefault(index)
        self.call_order_checksum = zlib.crc32(index.to_bytes(4), self.call_order_checksum)
        blocks_so_far = len(self._called_blocks)

        def add_hook(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.grad_fn is None:
                return tensor
            # An in-place operation on a view, such as a ReLU's, would drop its hooks, so a view is copied. An expanded
            # view, which has a stride of 0, allows no such operation.
            if tensor._base is not None and all(tensor.stride()):
                tensor = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
            tensor.register_hook(partial(self._on_output_gradient, blocks_so_far))
            return tensor

        return map_tensors(add_hook, output)

    # The backward pass

    @contextmanager
    def running_backward(self, on_block_done: Callable[[int], None]) -> Iterator[None]:
        """In this context, free each block once its gradients are complete, and call `on_block_done` with its index.

        `on_block_done` is called at the same points on every rank, so it may start a collective.
        """
        self._check_watcher(ROOT)
        self._on_block_done = on_block_done
        try:
            yield
            self._finish_blocks_after(0)
        finally:
            self._on_block_done = None

    def _on_output_gradient(self, blocks_so_far: int, _: torch.Tensor) -> None:
        """Finish the blocks whose backward pass is over, now that it has reached the output of an earlier block.

        `blocks_so_far` is the number of distinct blocks that had been called when that output was computed.
        """
        self._finish_blocks_after(blocks_so_far)

    def _finish_blocks_after(self, count: int) -> None:
        """Free each block after the first `count` that were called, latest first, and call `_on_block_done` for it."""
        while self._on_block_done and len(self._called_blocks) > count:
            index, _ = self._called_blocks.popitem()
            self.blocks[index].reshard()
            self._on_block_done(index)

    # Detecting a forward pass that changes weights. Such a change reaches only the gathered copy, and would be lost.

    def start_watching_weights(self) -> None:
        self._changed_weights = set()

    def stop_watching_weights(self) -> set[torch.Tensor]:
        """Return the parameters that a forward pass has changed since `start_watching_weights`."""
        changed = self._changed_weights or set()
        self._changed_weights = None
        return changed

    def _start_watcher(self, index: int) -> None:
        if self._changed_weights is not None and self._on_block_done is None:
            leaves = {parameter: self.leaves[parameter] for parameter in self._parameters_of_unit(index)}
            self._watchers[index] = WeightWatcher(leaves)

    def _check_watcher(self, index: int) -> None:
        watcher = self._watchers.pop(index, None)
        if watcher is not None and self._changed_weights is not None:
            self._changed_weights.update(watcher.changed())


class _ReplacedParameter(nn.Parameter):
    """A parameter that a sharded one has replaced. Any use raises an error, since it would otherwise have no effect."""

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> None:
        raise SurestepError(
            "A parameter was used that FSDP has replaced by a sharded one. Take parameters from the model when you "
            "need them, and not before the Trainer is created."
        )


def _find_unsharded_slots(unit: nn.Module) -> dict[nn.Parameter, list[_Slot]]:
    """Return the slots of each parameter in `unit` that no inner unit has sharded."""
    slots: dict[nn.Parameter, list[_Slot]] = {}
    for module in unit.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not is_fsdp_shard(parameter):
                slots.setdefault(parameter, []).append(_Slot(module, name))
    return slots


def _set_parameter(slots: Sequence[_Slot], parameter: nn.Parameter | None) -> None:
    for slot in slots:
        slot.module.register_parameter(slot.name, parameter)


def _choose_block_dtype(block: nn.Module, config: Config) -> torch.dtype | None:
    """Return the 16-bit dtype in which to gather the block's weights and cast its inputs, or None to leave them.

    Only transformers' layers are cast, because they are written for 16-bit inputs. Any other block may take an input
    that needs fp32's precision, such as a diffusion timestep or a position.
    """
    is_transformers_layer = type(block).__module__.startswith("transformers")
    if config.bitwise or not is_transformers_layer or find_layers_with_running_stats(block):
        return None
    return HALF_DTYPES.get(config.mixed_precision)


def _cast_input(value: object, dtype: torch.dtype) -> object:
    """Cast floating-point tensors, also in tuples and lists.

    Any other container is passed on as it is, because the block may write to it, as it does to a key-value cache.
    """
    if type(value) is tuple or type(value) is list:
        return type(value)(_cast_input(item, dtype) for item in value)
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(dtype)
    return value
