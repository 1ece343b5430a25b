"""YAML as people mean it: `1e-4` is a number, `no` and `007` stay text until an option's type says otherwise."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import SurestepError
from ..text_files import read_text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def _fault(error: yaml.YAMLError, place: str) -> SurestepError:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    return SurestepError(
        f"{place}{f' line {mark.line + 1}' if mark else ''}: {problem}. Write each `name: value` once, indent with "
        "spaces, and put quotes around a value that starts with * or holds a colon."
    )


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
    text = read_text(path).replace("\u00a0", " ").rstrip("\x1a")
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
