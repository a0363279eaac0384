"""Parse YAML with limits on size and depth, and without YAML 1.1's implicit conversions."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

import yaml

from agespan.common.errors import InputError
from agespan.common.storage.paths import StoragePath
from agespan.common.text import read_text

JsonObject = dict[str, Any]
"""A dictionary of JSON-serializable values, such as a command returns and `--json` prints."""

MAX_YAML_BYTES = 65_536
MAX_DEPTH = 16

_TAG_PREFIX = "tag:yaml.org,2002:"
_SUPPORTED_TAGS = [_TAG_PREFIX + name for name in ("str", "int", "float", "bool", "null", "seq", "map")]
_DECIMAL_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*$")


@dataclass(frozen=True)
class YamlFile:
    """A parsed YAML mapping, with the line numbers that error messages need."""

    path: StoragePath
    content: JsonObject
    line_numbers: dict[str, int]
    """By dotted key."""

    def describe_location(self, dotted_key: str) -> str | None:
        """Return the path and the line of `dotted_key` or of the list that contains it, or None if it is not set."""
        key = re.sub(r"\.[0-9]+$", "", dotted_key)
        for candidate, line_number in self.line_numbers.items():
            if candidate == key or candidate.startswith(f"{key}."):
                return f"{self.path}, line {line_number}"
        return None


def read_yaml(path: StoragePath) -> YamlFile:
    """Parse the recipe at `path`. Raise InputError, naming the line, unless it is a valid YAML mapping."""
    text = read_text(path, MAX_YAML_BYTES, "a recipe")
    content, loader = _parse_document(text, str(path))
    if not isinstance(content, dict):
        line_number = loader.root.start_mark.line + 1 if loader.root else 1
        raise InputError(f"{path}, line {line_number}: the file should hold settings, one 'key: value' per line.")
    return YamlFile(path, content, loader.line_numbers)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse `text`, the value of the command-line option `origin`. Raise InputError if it ends in a comment."""
    value, loader = _parse_document(text, origin)
    value_end = loader.root.end_mark.index if loader.root else 0
    remainder = text[value_end:].strip()
    if "#" in remainder:
        raise InputError(f"{origin}: YAML would discard {remainder!r:.60} as a comment. Put the value in quotes.")
    return value


def _parse_document(text: str, origin: str) -> tuple[Any, _StrictLoader]:
    """Return the value of `text` and its loader. Raise InputError, naming `origin` and the line, if it is invalid."""
    try:
        loader = _StrictLoader(text)
        return loader.get_single_data(), loader
    except yaml.reader.ReaderError as error:
        line_index = len(re.findall(r"\r\n?|\n", text[: error.position]))
        problem = f"the character U+{error.character:04X} is not allowed"
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        problem = str(error.problem)
        if error.context and error.context_mark and error.context_mark.line != line_index:
            problem += f" ({error.context} on line {error.context_mark.line + 1})"
    except (ValueError, OverflowError) as error:  # The scanner raises these for an escape beyond U+10FFFF.
        line_index = loader.get_mark().line
        problem = str(error)
    lines = re.split(r"\r\n?|[\n\x85\u2028\u2029]", text)
    line = lines[line_index] if line_index < len(lines) else ""
    # The line is quoted with escapes, since a tab or a no-break space is invisible.
    raise InputError(f"{origin}, line {line_index + 1} {line!r:.80}: {problem}.")


def _make_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _StrictLoader(yaml.SafeLoader):
    """A loader that rejects aliases, duplicate keys, deep nesting and types that JSON lacks.

    Numbers are decimal unless prefixed with `0x` or `0b`. `1:30` and `2024-01-31` are strings.
    """

    yaml_constructors: ClassVar[Any] = {tag: yaml.SafeLoader.yaml_constructors[tag] for tag in _SUPPORTED_TAGS}

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.root: yaml.Node | None = None
        self.line_numbers: dict[str, int] = {}
        self._depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Return the tag of a node that has no explicit tag."""
        tag = super().resolve(kind, value, implicit)
        is_unquoted_scalar = kind is yaml.ScalarNode and implicit[0]
        if not is_unquoted_scalar:
            return tag
        if _DECIMAL_INTEGER.match(value):
            return _TAG_PREFIX + "int"
        if ":" in value or tag not in _SUPPORTED_TAGS:
            return _TAG_PREFIX + "str"
        return tag

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Parse the next node, and reject an alias, an unsupported tag or nesting beyond `MAX_DEPTH`."""
        if self.check_event(yaml.AliasEvent):  # Aliases of aliases expand without limit.
            raise _make_error("write the value out, not an alias", self.get_mark())
        if self._depth == MAX_DEPTH:
            raise _make_error(f"nested more than {MAX_DEPTH} deep", self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if node.tag not in _SUPPORTED_TAGS:
            short_tag = node.tag.replace(_TAG_PREFIX, "!!")
            raise _make_error(f"the tag {short_tag!r:.60} is not supported", node.start_mark)
        if isinstance(node, yaml.MappingNode):
            self._check_keys(node)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        self.root = node
        self._index_keys(node, "", set())
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag == _TAG_PREFIX + "int" and _DECIMAL_INTEGER.match(node.value):
                return int(node.value.replace("_", ""))  # PyYAML reads a leading zero as octal.
            return super().construct_object(node, deep)
        except ValueError, LookupError, TypeError:
            type_name = node.tag.removeprefix(_TAG_PREFIX)
            raise _make_error(f"the value is not a valid {type_name}", node.start_mark) from None

    def _check_keys(self, node: yaml.MappingNode) -> None:
        """Reject duplicate and non-scalar keys in `node`, and tag every key as a string."""
        seen_keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _make_error("a key must be a name, not a list or a mapping", key.start_mark)
            if key.value in seen_keys:  # PyYAML would silently keep the last value.
                raise _make_error(f"'{key.value}' is set twice", key.start_mark)
            seen_keys.add(key.value)
            key.tag = _TAG_PREFIX + "str"  # Keys such as `no` and `off` would both become False.

    def _index_keys(self, node: yaml.Node, prefix: str, assigned_keys: set[str]) -> None:
        """Fill `line_numbers`, and reject a value that is set both by a dotted key and in a nested mapping."""
        if not isinstance(node, yaml.MappingNode):
            return
        for key, value in node.value:
            dotted_key = prefix + key.value
            if not isinstance(value, yaml.MappingNode):
                if dotted_key in assigned_keys:
                    raise _make_error(f"'{dotted_key}' is set twice", key.start_mark)
                assigned_keys.add(dotted_key)
            self.line_numbers.setdefault(dotted_key, key.start_mark.line + 1)
            self._index_keys(value, f"{dotted_key}.", assigned_keys)
