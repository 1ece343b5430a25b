"""YAML as people mean it: `1e-4` is a number, `no` and `007` stay text until an option's type says otherwise.

The limit on how deeply users' JSON and YAML may nest. Whatever walks them later does so by recursion.
"""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ..errors import SurestepError
from ..text_files import SETTINGS_LIMIT, read_settings

DEPTH_LIMIT = 100


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"lists and mappings lie inside each other more deeply than the limit of {DEPTH_LIMIT} levels")


def shallow_json(text: str, decoder: json.JSONDecoder) -> Any:
    try:
        value = decoder.decode(text)
    except RecursionError:
        raise TooDeep from None
    level = [value] if text.count("[") + text.count("{") > DEPTH_LIMIT else []
    for _ in range(DEPTH_LIMIT + 1):
        if not (level := [each for each in level if isinstance(each, list | dict)]):
            return value
        level = [part for each in level for part in (each.values() if isinstance(each, dict) else each)]
    raise TooDeep


class _PastLimit(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    """It measures each value as if its aliases were written out, which is how later code will walk it."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}  # Each finished node's characters and depth.

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > DEPTH_LIMIT + 1:
            raise _PastLimit(problem=str(TooDeep()), problem_mark=mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._measures[node] = self._measure(node)
        size, depth = self._measures.get(node, (0, DEPTH_LIMIT + 1))  # An alias inside its own anchor has no end.
        if self._depth + depth > DEPTH_LIMIT:
            raise _PastLimit(problem=str(TooDeep()), problem_mark=mark)
        if size > SETTINGS_LIMIT:
            problem = f"with its aliases written out, this is longer than the limit of {SETTINGS_LIMIT:,} characters"
            raise _PastLimit(problem=problem, problem_mark=mark)
        return node

    def _measure(self, node: Any) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 2, 0
        parts = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        measures = [self._measures[part] for part in parts]
        return 2 + sum(size for size, _ in measures), 1 + max((depth for _, depth in measures), default=0)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):  # As for the date 2026-13-45.
            problem = f"{str(node.value)[:60]} is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else "")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d++\.?\d*+|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def _fault(error: yaml.YAMLError, place: str) -> SurestepError:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    way_out = (
        "Write the value plainly."
        if isinstance(error, _PastLimit)
        else "Write each `name: value` once, indent with spaces, and put quotes around a value that starts with * or "
        "holds a colon."
    )
    return SurestepError(f"{place}{f' line {mark.line + 1}' if mark else ''}: {problem}. {way_out}")


def option_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_").lower()


def parse_value(text: str, place: str) -> Any:
    """A flag's value in YAML's or JSON's inline form, such as `{betas: [0.9, 0.99]}`."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise _fault(error, place) from None


def read_options(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's values by option name, and the place of each."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    # A no-break space, pasted from a web page, looks like a space and would become part of a name or value.
    text = read_settings(path).replace("\u00a0", " ")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise SurestepError(f"{path} line 1: a config is made of `name: value` lines, such as `lr: 1e-4`.")
        for key, node in root.value if root else []:
            name, place = option_name(str(key.value)), f"{path} line {key.start_mark.line + 1}"
            if name in values:
                raise SurestepError(f'{place}: "{name}" is already set in {places[name]}. Keep one of the two.')
            is_text = isinstance(node, yaml.ScalarNode) and node.tag.endswith(("str", "int", "float", "bool", "stamp"))
            if is_text and not node.style and re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", node.value):
                raise SurestepError(f'{place}: {name} is {node.value}, in curly quotes. Use straight ones (").')
            values[name], places[name] = node.value if is_text else loader.construct_object(node, deep=True), place
    except yaml.YAMLError as error:
        raise _fault(error, str(path)) from None
    return values, places
