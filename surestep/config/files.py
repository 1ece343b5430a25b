"""Reads options from a YAML file or from a flag's inline YAML, and limits how deeply users' JSON may nest.

This avoids the surprises of YAML 1.1: `1e-4` is a number, and an option's value such as `no` or `007` stays text until
the option's type converts it.

Other code walks these values recursively, so their depth is limited here. Their size with all YAML aliases expanded is
limited too, since a few lines of nested aliases could otherwise expand to an enormous value.
"""

import json
import re
from collections.abc import Hashable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import SurestepError
from ..text_files import SETTINGS_LIMIT, read_settings

DEPTH_LIMIT = 100

# A scalar with one of these YAML tags is kept as it was written, for the option's type to convert.
_TAGS_KEPT_AS_TEXT = ("str", "int", "float", "bool", "timestamp")


def read_options(path: Path) -> tuple[dict[str, object], dict[str, str]]:
    """Read a YAML file of options. Return their values by name, and for each name its file and line, for errors."""
    values: dict[str, object] = {}
    sources: dict[str, str] = {}
    # A no-break space, pasted from a web page, looks like a space and would become part of a name or value.
    text = read_settings(path).replace("\u00a0", " ")
    try:
        loader = _StrictLoader(text)
        root = loader.get_single_node()
        if root is None:
            return values, sources
        if not isinstance(root, yaml.MappingNode):
            raise SurestepError(f"{path} line 1: a config is made of `name: value` lines, such as `lr: 1e-4`.")
        for key, node in root.value:
            name = normalize_option_name(str(key.value))
            source = f"{path} line {key.start_mark.line + 1}"
            if name in values:
                raise SurestepError(f'{source}: "{name}" is already set in {sources[name]}. Keep one of the two.')
            sources[name] = source
            if isinstance(node, yaml.ScalarNode) and node.tag.endswith(_TAGS_KEPT_AS_TEXT):
                if not node.style and re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", node.value):
                    raise SurestepError(f'{source}: {name} is {node.value}, in curly quotes. Use straight ones (").')
                values[name] = node.value
            else:
                values[name] = loader.construct_object(node, deep=True)
    except yaml.YAMLError as error:
        raise _explain_yaml_error(error, str(path)) from None
    return values, sources


def parse_value(text: str, source: str) -> Any:
    """Parse a value in YAML's or JSON's inline form, such as `{betas: [0.9, 0.99]}`. Errors name the `source`."""
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.YAMLError as error:
        raise _explain_yaml_error(error, source) from None


def normalize_option_name(key: str) -> str:
    """Return the option that a flag or a YAML key stands for: "--Save-Step" gives "save_step"."""
    return key.strip().lstrip("-").replace("-", "_").lower()


class TooDeep(ValueError):
    """Raised for a value whose lists and mappings nest more than `DEPTH_LIMIT` levels deep."""

    def __init__(self) -> None:
        super().__init__(f"lists and mappings are nested more deeply than the limit of {DEPTH_LIMIT} levels")


def decode_json(text: str, decoder: json.JSONDecoder) -> Any:
    """Decode `text`, and raise `TooDeep` if its value nests too deeply."""
    try:
        value = decoder.decode(text)
    except RecursionError:
        raise TooDeep from None
    if text.count("[") + text.count("{") <= DEPTH_LIMIT:
        return value
    level = [value]
    for _ in range(DEPTH_LIMIT + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return value
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise TooDeep


class _LimitExceeded(yaml.MarkedYAMLError):
    """Raised for YAML that is valid, but too deep or too large."""


class _ExpandedSize(NamedTuple):
    """How large a YAML node is once its aliases are expanded."""

    characters: int
    depth: int


class _StrictLoader(yaml.SafeLoader):
    """A safe YAML loader that also refuses duplicate keys, and values that are too deep or too large."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._sizes: dict[yaml.Node, _ExpandedSize] = {}  # A node is added once it has been parsed completely.

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > DEPTH_LIMIT + 1:
            raise _LimitExceeded(problem=str(TooDeep()), problem_mark=mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not is_alias:
            self._sizes[node] = self._measure(node)
        # An alias inside its own anchor has no size yet, and would nest without end.
        size = self._sizes.get(node, _ExpandedSize(characters=0, depth=DEPTH_LIMIT + 1))
        if self._depth + size.depth > DEPTH_LIMIT:
            raise _LimitExceeded(problem=str(TooDeep()), problem_mark=mark)
        if size.characters > SETTINGS_LIMIT:
            problem = f"with its aliases written out, this is longer than the limit of {SETTINGS_LIMIT:,} characters"
            raise _LimitExceeded(problem=problem, problem_mark=mark)
        return node

    def _measure(self, node: yaml.Node) -> _ExpandedSize:
        if isinstance(node, yaml.ScalarNode):
            return _ExpandedSize(characters=len(node.value) + 2, depth=0)
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes = [self._sizes[child] for child in children]
        return _ExpandedSize(
            characters=2 + sum(size.characters for size in sizes),
            depth=1 + max((size.depth for size in sizes), default=0),
        )

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            # PyYAML raises these, not YAMLError, for a scalar that is invalid for its type, like the date 2026-13-45.
            problem = f"{str(node.value)[:60]} is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        if isinstance(node, yaml.MappingNode):  # An explicit !!map tag can bring any kind of node here.
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
                    seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 wants a decimal point in a float, so it would read 1e-4 as text.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d++\.?\d*+|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def _explain_yaml_error(error: yaml.YAMLError, source: str) -> SurestepError:
    mark = getattr(error, "problem_mark", None)
    location = f"{source} line {mark.line + 1}" if mark else source
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    if isinstance(error, _LimitExceeded):
        return SurestepError(f"{location}: {problem}. Simplify the value.")
    return SurestepError(
        f"{location}: {problem}. Write each `name: value` once, indent with spaces, and put quotes around a value that "
        "starts with * or holds a colon."
    )
