"""A model under torch's `fully_shard`, which cuts each parameter by its rows and gathers a block when it is called.

FSDP's own reduction is off, for gradient_sum.py takes the gradients. It would mix them up where the ranks use different
parameters, and add in an order that depends on the ranks.

Chooses the blocks: the modules whose weights FSDP gathers one at a time. All others are gathered together.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from ..config import Config
from ..data.containers import map_tensors
from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger, some
from ..storage.tensors import DTYPES, bare_name, is_fsdp_shard, plain_name
from .bitwise import WeightWatcher
from .model import UserModel, with_statistics
from .ranks import Ranks

log = WrappedLogger(__name__)


Blocks = dict[str, nn.Module]
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # Nothing calls these.


def _outermost(
    module: nn.Module, fits: Callable[[str, nn.Module], bool], start: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if fits(start + name, child) and not isinstance(child, CONTAINERS):
            yield start + name, child
        else:
            yield from _outermost(child, fits, f"{start}{name}.")


def _is_named(glob: str, name: str, module: nn.Module) -> bool:
    return any(fnmatchcase(each, glob) for each in (plain_name(name), bare_name(name), type(module).__name__))


def _by_globs(model: nn.Module, globs: Sequence[str]) -> Blocks:
    def fits(name: str, module: nn.Module) -> bool:
        parent = name.rpartition(".")[0]
        in_named_list = isinstance(model.get_submodule(parent), CONTAINERS) and parent and parent in lists
        return bool(in_named_list) or any(_is_named(glob, name, module) for glob in globs)

    modules = dict(model.named_modules())
    lists = {name for name, each in modules.items() if any(_is_named(glob, name, each) for glob in globs)}
    for glob in globs:
        if not any(_is_named(glob, name, each) for name, each in modules.items()):
            known = list(dict.fromkeys([*map(bare_name, modules), *(type(each).__name__ for each in modules.values())]))
            raise SurestepError(
                f'fsdp_wrap has "{glob}", which is neither the name nor the class of a module. They are like '
                f"{some([bare_name(name) for name in modules if name], 5)}.{did_you_mean(glob, known)}"
            )
    return dict(_outermost(model, fits))


def _by_default(model: nn.Module) -> Blocks:
    """A transformers model's layers, and outside such a model the items of the outermost lists."""
    owners = [each for each in model.modules() if getattr(each, "_no_split_modules", None) and hasattr(each, "config")]
    classes = {name for owner in owners for name in owner._no_split_modules}  # type: ignore[union-attr]
    inside = {each for owner in owners for each in owner.modules()}
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    items = {item for each in lists for item in each}

    def fits(_: str, module: nn.Module) -> bool:
        # transformers also lists embeddings and heads, which may be tied or read without a call.
        return module in items and (module not in inside or type(module).__name__ in classes)

    return dict(_outermost(model, fits)) or dict(_outermost(model, lambda _, module: module in items))


def blocks_of(model: nn.Module, globs: Sequence[str]) -> Blocks:
    """One that shares a weight with another part of the model is left to the rest."""
    if [glob.lower() for glob in globs] == ["none"]:
        return {}
    found = _by_globs(model, globs) if globs else _by_default(model)
    by_module = {module: name for name, module in reversed(found.items())}  # A block may stand at several places.
    owners: Counter[nn.Parameter] = Counter()
    outside: set[nn.Parameter] = set()
    waiting = [model]
    while waiting:
        if (module := waiting.pop()) not in by_module:
            outside.update(module.parameters(recurse=False))
            waiting += module.children()
    owners.update([*outside, *(each for module in by_module for each in module.parameters())])
    tied = [name for module, name in by_module.items() if any(owners[each] > 1 for each in module.parameters())]
    if tied and globs:
        log.warning(
            f"fsdp_wrap: {some(sorted(tied))} shares weights with another module, and is gathered with the rest."
        )
    return {
        name: module
        for name, module in found.items()
        if by_module[module] == name and name not in tied and any(each.ndim for each in module.parameters())
    }


Place = tuple[nn.Module, str]


def _places(module: nn.Module) -> dict[nn.Parameter, list[Place]]:
    """Of the parameters that are still whole. A tied one has several."""
    places: dict[nn.Parameter, list[Place]] = {}
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            if not is_fsdp_shard(parameter):
                places.setdefault(parameter, []).append((owner, name))
    return places


def _put(places: Sequence[Place], parameter: nn.Parameter | None) -> None:
    for owner, name in places:
        owner.register_parameter(name, parameter)


class _Replaced(nn.Parameter):
    """What becomes of a parameter once FSDP has put a sharded one in its place. Using it would have no effect."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise SurestepError(
            "A parameter was used that FSDP has replaced by a sharded one. Take parameters from the model when you "
            "need them, and not before the Trainer is made."
        )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Any other holder stays as it is: the block may write to it, as to a cache."""
    if type(value) in (tuple, list):
        return type(value)(_cast(each, dtype) for each in value)
    return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value


class _Root(nn.Module):
    """Holds all that is in no block. The user's model keeps its class, and FSDP never sees its inputs or outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], None]) -> None:
        work()


class ShardedModel(nn.Module):
    """Owns FSDP's units. Between steps, each parameter of the model is a DTensor, but for single numbers."""

    def __init__(self, given: UserModel, ranks: Ranks, config: Config, reshards: bool) -> None:
        super().__init__()
        model = given.given
        self.ranks = ranks
        self.root: Any = _Root(model)
        self.call: Any = partial(model.__call__)
        self.blocks: list[Any] = list(blocks_of(given.module, config.fsdp_wrap).values())
        self.leaves: dict[torch.Tensor, torch.Tensor] = {}  # What the model computes with, for each sharded parameter.
        self.unit_of: dict[torch.Tensor, int] = {}  # The number of its block, or -1.
        self.replaced: dict[nn.Parameter, nn.Parameter] = {}
        self._place_of: dict[torch.Tensor, Place] = {}
        beside = set(given.loss.modules()).difference(model.modules()) if given.loss else ()
        self._of_loss = {each for module in beside for each in module.parameters(recurse=False)}
        self.calls = 0  # A checksum of the blocks that were called.
        self._called: dict[int, None] = {}  # By their first call since the last backward pass.
        self._when_done: Callable[[int], None] | None = None  # Only during a backward pass.
        self._inputs: Any = None
        self.keeps_root: Callable[[], bool] = bool  # Whether a step or an eval is under way.
        self.edited: set[torch.Tensor] | None = None  # If it is a set, those that a forward pass changes go into it.
        self._watched: dict[int, WeightWatcher] = {}
        self._shard_all(config, reshards)
        model.register_forward_pre_hook(torch.compiler.disable(self._gather_root), prepend=True)
        model.register_forward_hook(torch.compiler.disable(self._let_go_of_root))

    def _gather_root(self, *_: Any) -> None:
        self.root.unshard()

    def _let_go_of_root(self, *_: Any) -> None:
        """Or a hook that has called the model would go on to change the gathered weights, and not the shards."""
        if not (self.keeps_root() or torch.is_grad_enabled()):
            self.root.reshard()

    def _shard_all(self, config: Config, reshards: bool) -> None:
        device = self.ranks.device
        offload = CPUOffloadPolicy(pin_memory=device.type != "cpu") if config.fsdp_offload else OffloadPolicy()
        shard = partial(fully_shard, mesh=DeviceMesh.from_group(dist.group.WORLD, device.type), offload_policy=offload)  # type: ignore[arg-type]
        buffers: dict[torch.Tensor, torch.Tensor] = {}
        for owner in self.root.modules():
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
                if buffer not in buffers and buffer.is_meta:
                    buffers[buffer] = self._from_rank0(buffer)
                elif buffer not in buffers:
                    buffer.data, buffers[buffer] = self._from_rank0(buffer), buffer
                setattr(owner, name, buffers[buffer])
        for number, block in enumerate(self.blocks):
            # transformers' layers are made to take 16 bits. Another block may be given a time or a position.
            is_narrowed = type(block).__module__.startswith("transformers") and not with_statistics(block)
            dtype = DTYPES.get(config.mixed_precision) if is_narrowed and not config.bitwise else None
            policy = MixedPrecisionPolicy(param_dtype=dtype, cast_forward_inputs=False)
            block.register_forward_pre_hook(
                torch.compiler.disable(partial(self._show, number, dtype)), prepend=True, with_kwargs=True
            )
            block.register_forward_hook(torch.compiler.disable(partial(self._after, number)))
            self._shard(block, number, partial(shard, mp_policy=policy, reshard_after_forward=reshards))
            block.register_forward_pre_hook(torch.compiler.disable(self._hide), prepend=True, with_kwargs=True)
        self._shard(self.root, -1, partial(shard, reshard_after_forward=False))
        self.root.set_requires_gradient_sync(False)
        self.root.set_reshard_after_backward(False)

    def _from_rank0(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the device. On the other ranks it may have been a shape without values."""
        device = self.ranks.device
        values = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
        if self.ranks.dp_size > 1 and values.numel():
            sent = values.contiguous() if self.ranks.rank == 0 else values.new_empty(values.shape)
            dist.broadcast(sent.view(-1).view(torch.uint8), 0)
            return sent
        return values

    def _shard(self, unit: nn.Module, number: int, shard: Callable[[nn.Module], Any]) -> None:
        """One unit at a time, so that no device ever holds the whole model."""
        places = _places(unit)
        # FSDP refuses a single number, and a loss module needs its tensors whole. It does not get to see those.
        whole = {each for each in places if not each.ndim or each in self._of_loss}
        for old, its_places in places.items():
            values = self._from_rank0(old)
            if old in whole and not old.is_meta:
                old.data = values
            else:
                self.replaced[old] = nn.Parameter(values, old.requires_grad)
                old.data = old.data.new_empty(0)
            _put(its_places, None if old in whole else self.replaced[old])
        shard(unit)
        for old, its_places in places.items():
            if old in whole:
                _put(its_places, self.replaced.get(old, old))
            else:
                new = self.replaced[old] = getattr(*its_places[0])
                self.unit_of[new], self._place_of[new] = number, its_places[0]

    def retire_replaced(self) -> None:
        """Once the optimizers hold the new ones."""
        while self.replaced:
            self.replaced.popitem()[0].__class__ = _Replaced

    def start(self) -> None:
        """FSDP sets itself up at the root's first call, and makes each parameter's leaf at its first gathering."""
        with torch.no_grad():
            self.root(lambda: None)
        for number, unit in (*enumerate(self.blocks), (-1, self.root), (-1, self.root)):
            unit.unshard()
            for parameter in (each for each, its_unit in self.unit_of.items() if its_unit == number):
                leaf = getattr(*self._place_of[parameter])
                if self.leaves.setdefault(parameter, leaf) is not leaf or is_fsdp_shard(leaf):
                    self._refuse_version()
            unit.reshard()

    def _refuse_version(self) -> None:
        raise SurestepError(
            f"The FSDP of torch {torch.__version__} keeps its parameters in a way that surestep cannot follow, so "
            "nothing would train. Install the torch release in constraints.txt, or use --deepspeed zero3."
        )

    def release(self) -> None:
        """Let go of all gathered weights, which would be stale once the shards change."""
        self._watched = {}
        for unit in (*self.blocks, self.root):
            unit.reshard()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        outcome: list[Any] = []

        def work() -> None:
            try:
                outcome[:] = self.call(*arguments, **keywords), None
            except Exception as error:  # FSDP must see the end of the pass all the same.
                outcome[:] = None, error

        self.root(work)
        self.root.unshard()  # FSDP has let go of it if the model has taken a gradient inside its forward.
        output, error = outcome
        outcome.clear()
        if error:
            raise error
        return output

    # Hooks on the blocks. FSDP would put a node of its own before a block's inputs. Where one of them is also used
    # elsewhere, that changes the order in which autograd adds its gradients. So it is shown none.

    def _hide(self, block: nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
        self._inputs = arguments, keywords
        return (), {}

    def _show(self, number: int, dtype: torch.dtype | None, block: nn.Module, *_: Any) -> tuple[Any, Any]:
        self._watch(number)
        (arguments, keywords), self._inputs = self._inputs, None
        if dtype is None:
            return arguments, keywords
        return _cast(arguments, dtype), {name: _cast(value, dtype) for name, value in keywords.items()}

    def _after(self, number: int, block: nn.Module, arguments: Any, output: Any) -> Any:
        self._look(number)
        if not torch.is_grad_enabled() or self._when_done:
            return output
        self._called.setdefault(number)
        self.calls = zlib.crc32(number.to_bytes(4), self.calls)
        reached = partial(self._reached, len(self._called))

        def watched(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.grad_fn is None:
                return tensor
            # An in-place operation on a view, as a ReLU's may be, would drop its hooks. An expanded one allows none.
            if tensor._base is not None and all(tensor.stride()):
                tensor = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
            tensor.register_hook(reached)
            return tensor

        return map_tensors(watched, output)

    def _reached(self, count: int, _: torch.Tensor) -> None:
        """The backward pass has come to a block's output, so it is through with all that were first called later."""
        while self._when_done and len(self._called) > count:
            number = self._called.popitem()[0]
            self.blocks[number].reshard()
            self._when_done(number)

    def _watch(self, number: int) -> None:
        if self.edited is not None and not self._when_done:
            self._watched[number] = WeightWatcher(
                {each: self.leaves[each] for each in self.leaves if self.unit_of[each] == number}
            )

    def _look(self, number: int) -> None:
        if (watched := self._watched.pop(number, None)) and self.edited is not None:
            self.edited.update(watched.changed())

    def begin_round(self) -> None:
        self._called = {}
        self.root.unshard()  # For a step that calls a part of the model, and not the whole.
        self._watch(-1)

    @contextmanager
    def backward(self, when_done: Callable[[int], None]) -> Iterator[None]:
        """`when_done` gets a block's number once its gradients are there, at the same point on every rank."""
        self._look(-1)
        self._when_done = when_done
        try:
            yield
            self._reached(0, torch.empty(0))
        finally:
            self._when_done = None
