"""The tool reference, from the schemas: `make snapshots` writes it to docs/tools.md."""

import ast
import inspect
import json
from collections.abc import Container, Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, get_args

from pydantic import BaseModel

from stallwise.reports.markdown import table
from stallwise.schemas.reply import Reply
from stallwise.server.json_schema import input_schema, output_schema
from stallwise.tools.catalog import TOOLS
from stallwise.tools.common.arguments import ListArguments
from stallwise.tools.common.definition import AnyTool

Schema = dict[str, Any]

_INTRODUCTION = """\
# Tools

<!-- Generated from the schemas by `make snapshots`. -->

Each tool is also a command (`stallwise list-kernels --top-n 3`, with `--json` for the reply itself) and a Python
function (`stallwise.list_kernels(top_n=3)`). An unknown argument is refused. In a reply, units are in the field names,
and a field that is null or absent was not collected. An empty argument (`""`, `[]` or `{}`) counts as absent, except
that `launcher: ""` sets the [default launcher](launchers.md) aside. A map may also be given as a list of
`NAME=VALUE`, which is how the MCP tool list shows it."""


def _type(schema: Schema) -> str:
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        return "any" if name == "JsonValue" else f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(_type(each) for each in schema["anyOf"] if each.get("type") != "null"))
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    if schema.get("items"):
        return f"list of {_type(schema['items'])}"
    if isinstance(schema.get("additionalProperties"), dict):
        return f"map of {_type(schema['additionalProperties'])}"
    return str(schema.get("type", "any"))


def _arguments(properties: Schema, required: Iterable[str] = ()) -> str:
    def row(name: str, about: Schema) -> list[str]:
        default = f" Default: `{json.dumps(about['default'])}`." if "default" in about else ""
        need = " Required." if name in required else ""
        return [f"`{name}`", _type(about), about["description"].replace("*", r"\*") + default + need]

    return table(["Argument", "Type", "Meaning"], (row(name, about) for name, about in properties.items()))


@cache
def _docstrings(model: type) -> dict[str, str]:
    """Read from the source, because in the schemas they would slow each start of the server."""
    definition = ast.parse(inspect.getsource(model)).body[0]
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for field, text in pairwise(definition.body):
        match field, text:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str() as docstring)):
                found[name] = " ".join(docstring.split())
    return found


def _meaning(model: type[BaseModel], name: str) -> str:
    for base in model.__mro__:
        if base.__module__.startswith("stallwise.") and name in _docstrings(base):
            return _docstrings(base)[name]
    raise LookupError(f"{model.__name__}.{name} needs a docstring below it.")


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        parts = tuple(field.annotation for field in annotation.model_fields.values())
    else:
        parts = get_args(annotation)
    for part in parts:
        yield from _models_in(part)


def _fields(model: type[BaseModel], left_out: Container[str] = ()) -> str:
    properties = output_schema(model)["properties"]
    rows = (
        [f"`{name}`", _type(about), _meaning(model, name)] for name, about in properties.items() if name not in left_out
    )
    return table(["Field", "Type", "Meaning"], rows)


def _tool(tool: AnyTool, shared: Schema) -> list[str]:
    schema = input_schema(tool.arguments)
    own = {name: about for name, about in schema["properties"].items() if about != shared.get(name)}
    parts = [f"## {tool.name}", tool.description]
    if common := [f"`{name}`" for name in schema["properties"] if name not in own]:
        parts.append(f"[Shared arguments](#shared-arguments): {', '.join(common)}.")
    if rare := [f"`{name}`" for name in own if name in tool.arguments.unlisted]:
        parts.append(f"The MCP tool list leaves out {', '.join(rare)}.")
    if own:
        parts.append(_arguments(own, schema.get("required", ())))
    return [*parts, _fields(tool.reply, Reply.model_fields)]


def reference() -> str:
    shared = input_schema(ListArguments)["properties"]
    parts = [_INTRODUCTION, ", ".join(f"[{name}](#{name})" for name in TOOLS)]
    rare = ", ".join(f"`{name}`" for name in shared if name in ListArguments.unlisted)
    rules = (
        "Give exactly one of `command`, `profile` and `function`. `cwd` is also where source files are looked for. "
        "To keep the MCP tool list short, it shows these only "
        f"on `profile_application` and `analyze_timeline`, though the other tools take them too: {rare}."
    )
    parts += ["## Shared arguments", rules, _arguments(shared)]
    parts += ["## In every reply", _fields(Reply)]
    for tool in TOOLS.values():
        parts += _tool(tool, shared)
    parts.append("## Types")
    types = {model.__name__: model for tool in TOOLS.values() for model in list(_models_in(tool.reply))[1:]}
    for name, model in sorted(types.items()):
        parts += [f"### {name}", _fields(model)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
