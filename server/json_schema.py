"""Lean JSON schemas: a model reads every character of the tool list."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

_ANY_VALUE = {"anyOf": [{"type": kind} for kind in ("string", "number", "boolean", "array", "object", "null")]}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def any_schema(self, schema: core_schema.AnySchema) -> JsonSchemaValue:
        return dict(_ANY_VALUE)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        for key in ("title", "description", "additionalProperties"):  # replies may gain fields
            generated.pop(key, None)
        return generated


class _Optional(_Untitled):
    """An argument that may be null is simply one that may be left out."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])


class _NoDefaults(_Untitled):
    """A default means nothing in a reply, and encoding hundreds of them slows the server's start."""

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])


def input_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Bounds are left to the error message of a call that breaks one."""
    schema = model.model_json_schema(schema_generator=_Optional)
    for about in schema["properties"].values():
        for key in ("minimum", "maximum", "exclusiveMinimum", "maxLength", "minLength"):
            about.pop(key, None)
        if not about.get("default"):
            about.pop("default", None)
    return schema


def listed_schema(model: type[BaseModel], left_out: Collection[str]) -> dict[str, Any]:
    """For the tool list. A strict client accepts no map, so a map is listed as its other form, a list of NAME=VALUE."""
    schema = input_schema(model)
    schema["properties"] = {name: about for name, about in schema["properties"].items() if name not in left_out}
    for name, about in schema["properties"].items():
        if about.get("type") == "object":
            description = f"{about['description'].removesuffix('.')}, as NAME=VALUE."
            schema["properties"][name] = {"description": description, "items": {"type": "string"}, "type": "array"}
    return schema


def output_schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(mode="serialization", schema_generator=_NoDefaults)
