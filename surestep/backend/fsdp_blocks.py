"""Chooses the blocks: the modules whose weights FSDP gathers one at a time. All others are gathered together."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger, some
from ..storage.tensors import bare_name, plain_name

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
