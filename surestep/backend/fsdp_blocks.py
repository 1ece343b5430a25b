"""Chooses FSDP's blocks: the modules whose weights are gathered when they are called, and freed afterwards.

The `fsdp_wrap` option names them. Without it, they are a transformers model's layers, or the items of the outermost
`nn.ModuleList` or `nn.Sequential`. All other weights belong to the root module, which stays gathered for a whole step.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from ..errors import SurestepError, did_you_mean
from ..messages import WrappedLogger, list_names
from ..storage.tensors import strip_compile_prefix, strip_wrappers

log = WrappedLogger(__name__)

# These modules are never called, so they cannot be blocks.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def find_blocks(model: nn.Module, globs: Sequence[str]) -> dict[str, nn.Module]:
    """Return the blocks by name. `globs` is the `fsdp_wrap` option.

    A module that shares a weight with another part of the model is not a block, so its weights belong to the root.
    """
    if [glob.lower() for glob in globs] == ["none"]:
        return {}
    candidates = _find_by_globs(model, globs) if globs else _find_by_default(model)
    names: dict[nn.Module, str] = {}
    for name, module in candidates.items():
        names.setdefault(module, name)  # A module may be registered under several names, and the first one counts.

    owner_counts = Counter(_find_parameters_outside(model, names))
    for module in names:
        owner_counts.update(module.parameters())
    blocks = {}
    tied_names = []
    for module, name in names.items():
        if any(owner_counts[parameter] > 1 for parameter in module.parameters()):
            tied_names.append(name)
        elif any(parameter.ndim > 0 for parameter in module.parameters()):  # FSDP does not shard scalars.
            blocks[name] = module
    if tied_names and globs:
        log.warning(
            f"fsdp_wrap: {list_names(sorted(tied_names))} shares weights with another module, so it is gathered with "
            "the rest of the model, and not as a block of its own."
        )
    return blocks


def _find_by_globs(model: nn.Module, globs: Sequence[str]) -> dict[str, nn.Module]:
    """Return the outermost modules whose name or class matches a glob. A matching container selects its items."""
    modules = dict(model.named_modules())
    for glob in globs:
        if not any(_matches(glob, name, module) for name, module in modules.items()):
            class_names = [type(module).__name__ for module in modules.values()]
            known = list(dict.fromkeys([*map(strip_wrappers, modules), *class_names]))
            raise SurestepError(
                f'fsdp_wrap has "{glob}", which is neither the name nor the class of a module. The model\'s modules '
                "have names such as "
                f"{list_names([strip_wrappers(name) for name in modules if name], 5)}.{did_you_mean(glob, known)}"
            )

    def matches_any(name: str, module: nn.Module) -> bool:
        return any(_matches(glob, name, module) for glob in globs)

    matched_containers = {
        name
        for name, module in modules.items()
        if name and isinstance(module, _CONTAINERS) and matches_any(name, module)
    }

    def is_block(name: str, module: nn.Module) -> bool:
        parent_name = name.rpartition(".")[0]
        return parent_name in matched_containers or matches_any(name, module)

    return dict(_find_outermost(model, is_block))


def _matches(glob: str, name: str, module: nn.Module) -> bool:
    spellings = (strip_compile_prefix(name), strip_wrappers(name), type(module).__name__)
    return any(fnmatchcase(spelling, glob) for spelling in spellings)


def _find_by_default(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers of any transformers model in `model`, and the items of the outermost lists everywhere else."""
    list_items: set[nn.Module] = set()
    inside_transformers: set[nn.Module] = set()
    layer_classes: set[str] = set()
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            list_items.update(module)
        no_split_modules = getattr(module, "_no_split_modules", None)
        if no_split_modules and hasattr(module, "config"):
            layer_classes.update(no_split_modules)
            inside_transformers.update(module.modules())

    def is_list_item(_: str, module: nn.Module) -> bool:
        return module in list_items

    def is_layer(_: str, module: nn.Module) -> bool:
        # A layer must also be in a list. `_no_split_modules` can name embeddings and heads too, whose weights may be
        # tied, or be read without calling the module.
        return module in list_items and (module not in inside_transformers or type(module).__name__ in layer_classes)

    return dict(_find_outermost(model, is_layer)) or dict(_find_outermost(model, is_list_item))


def _find_outermost(
    module: nn.Module, is_block: Callable[[str, nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the submodules for which `is_block` holds, with their names, and do not look inside those."""
    for child_name, child in module.named_children():
        name = prefix + child_name
        if is_block(name, child) and not isinstance(child, _CONTAINERS):
            yield name, child
        else:
            yield from _find_outermost(child, is_block, f"{name}.")


def _find_parameters_outside(module: nn.Module, blocks: Collection[nn.Module]) -> set[nn.Parameter]:
    """Return the parameters that can be reached from `module` without entering one of the `blocks`."""
    if module in blocks:
        return set()
    parameters = set(module.parameters(recurse=False))
    for child in module.children():
        parameters |= _find_parameters_outside(child, blocks)
    return parameters
