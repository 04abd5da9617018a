"""Reading the fields of a Pydantic model, or of a JSON schema."""

import json
import math
import operator
import typing
from collections.abc import Iterable, Iterator, Mapping
from enum import EnumType
from typing import Any

from semkernel.generation.json_string import StringSpec

MAX_RANGE = 128  # integers in one field
_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "null": type(None)}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SHAPES = {"enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
# The keywords that restrict a value. JSON Schema lets a reader pass over all others.
_KEYWORDS = {"type", "minLength", "maxLength", "pattern", "format", *_BOUNDS, *_SHAPES}
_KEYWORDS |= {"not", "if", "$dynamicRef", "contentEncoding", "contentMediaType"}
_OF_OBJECTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_OF_OBJECTS |= {"dependentRequired", "dependentSchemas", "dependencies"}

Field = list[Any] | StringSpec


def is_pydantic_model(given: Any) -> bool:
    return isinstance(given, type) and hasattr(given, "model_json_schema")


def fields_of(given: Any) -> dict[str, Any]:
    """Gives each key with its labels or its `StringSpec`, however the object was described."""
    if is_pydantic_model(given):
        return _of_model(given)
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(
            "fields must be a Pydantic model or a JSON schema, or must map each key, a string, to "
            f"its labels; got {given!r}. Of a dataclass or a TypedDict, pass "
            "pydantic.TypeAdapter(it).json_schema()"
        )
    if given.get("type") in ("function", "json_schema"):
        raise ValueError("this wraps a schema; pass what is under its 'parameters' or 'schema'")
    properties = given.get("properties")
    has_properties = isinstance(properties, Mapping) and any(map(_is_schema, properties.values()))
    if has_properties or _is_schema(given, by_type_only=True) or isinstance(given.get("$ref"), str):
        return _of_object(given)
    return {key: _in_a_mapping(key, field) for key, field in given.items()}


def _in_a_mapping(key: str, given: Any) -> Any:
    if _is_schema(given):
        return _field(key, given, {})
    if typing.get_origin(given) is None and (
        isinstance(given, EnumType) or not isinstance(given, type)
    ):
        return given  # labels
    import pydantic

    return _of_model(pydantic.create_model("Fields", value=(given, pydantic.Field(alias=key))))[key]


def _is_schema(given: Any, by_type_only: bool = False) -> bool:
    """Tells a schema from a mapping of labels to their words."""
    if not isinstance(given, Mapping):
        return False
    kinds, known = given.get("type"), [*_TYPES, "object", "array"]
    if by_type_only:
        return isinstance(kinds, str) and kinds in known
    kinds = kinds if isinstance(kinds, list) and kinds else [kinds]
    return all(kind in known for kind in kinds) or bool(given.keys() & _SHAPES)


def _of_model(model: Any) -> dict[str, Field]:
    from pydantic import TypeAdapter, ValidationError

    fields = _of_object(model.model_json_schema())
    if check := next(_checks(TypeAdapter(model).core_schema), None):
        raise ValueError(
            f"{model.__name__} has {check}, which could reject what is written; pass its "
            "model_json_schema(), and validate the objects yourself"
        )
    sample = {key: _example(field) for key, field in fields.items()}

    def validated(changes: dict[str, Any]) -> Any:
        try:
            return model.model_validate_json(json.dumps(sample | changes))
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(
                f"field {next(iter(first['loc']), '')!r}: the model rejects what its JSON schema "
                f"allows ({first['msg']})"
            ) from error

    validated({})
    # The labels as the model holds them, such as an enum's members.
    for name, info in model.model_fields.items():
        aliases = getattr(info.validation_alias, "choices", [info.validation_alias])
        key = next((x for x in (*aliases, name) if isinstance(x, str) and x in fields), None)
        if key is not None and isinstance(values := fields[key], list):
            fields[key] = [getattr(validated({key: value}), name) for value in values]
    return fields


def _example(field: Field) -> Any:
    if isinstance(field, StringSpec):
        return ("é" * max(1, field.min_length))[: field.max_length]
    return field[0]


def _checks(node: Any) -> Iterator[str]:
    """Describes whatever a model's core schema checks that its JSON schema does not show."""
    if isinstance(node, dict):
        if str(node.get("type")).startswith("function-"):
            function = node["function"]["function"]
            # `use_enum_values` is a validator that only takes the member's value.
            is_pydantics = isinstance(function, operator.attrgetter) or "pydantic" in str(
                getattr(function, "__module__", "")
            )
            if not (is_pydantics and node.get("schema", {}).get("type") == "enum"):
                yield f"the validator {getattr(function, '__name__', function)}"
        strips = node.get("strip_whitespace") or node.get("config", {}).get("str_strip_whitespace")
        if strips and "min_length" in repr(node):
            yield "strip_whitespace with a min_length"
        node = [x for key, x in node.items() if key not in ("serialization", "metadata", "default")]
    for each in node if isinstance(node, list) else ():
        yield from _checks(each)


def _of_object(root: Mapping[str, Any]) -> dict[str, Field]:
    schema = _resolved(root, root)
    if schema.get("type", "object") != "object" or not schema.get("properties"):
        raise ValueError("the schema must describe an object with at least one property")
    if unknown := schema.keys() & (_KEYWORDS | _OF_OBJECTS) - {"type"}:
        raise ValueError(f"the schema's {min(unknown)!r} is not supported")
    if lacking := [key for key in schema.get("required", ()) if key not in schema["properties"]]:
        raise ValueError(f"field {lacking[0]!r}: it is required, but is not among the properties")
    return {key: _field(key, each, root) for key, each in schema["properties"].items()}


def _field(key: str, schema: Any, root: Mapping[str, Any]) -> Field:
    try:
        if not (options := list(_options(schema, root))):
            raise ValueError("it allows no value")
        if not (strings := [each for each in options if isinstance(each, StringSpec)]):
            return options
        if len(strings) > 1 or any(each is not None for each in options if each is not strings[0]):
            raise ValueError("a free string can be joined only with null")
        return strings[0]._replace(is_optional=len(options) > 1)
    except RecursionError:
        raise ValueError(f"field {key!r}: its schema refers to itself") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"field {key!r}: {error}") from error


def _options(given: Any, root: Mapping[str, Any]) -> Iterator[Any]:
    """Each value that a schema allows, and a `StringSpec` for all strings."""
    schema = _resolved(given, root)
    stated, kinds = schema.keys() & _KEYWORDS, schema.get("type", list(_TYPES))
    kinds = [kinds] if isinstance(kinds, str) else kinds

    def check_only(*understood: str) -> None:
        if others := stated - {*understood}:
            raise ValueError(f"{min(others)!r} is not supported here")

    def of_its_type(values: Iterable[Any]) -> Iterator[Any]:
        return (x for x in values if "type" not in stated or _has_type(x, kinds))

    if union := stated & {"anyOf", "oneOf"}:
        check_only("type", min(union))
        for each in schema[min(union)]:
            yield from of_its_type(_options(each, root))
    elif listed := stated & {"const", "enum"}:
        check_only("type", min(listed))
        yield from of_its_type([schema["const"]] if "const" in listed else schema["enum"])
    elif "type" not in stated:
        raise ValueError("it has no type")
    else:
        check_only("type", "minLength", "maxLength", *_BOUNDS)
        for kind in kinds:
            yield from _of_type(kind, schema)
        if schema.get("nullable") is True and "null" not in kinds:  # OpenAPI 3.0's way
            yield None


def _of_type(kind: str, schema: Mapping[str, Any]) -> list[Any]:
    if kind == "string":
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if not isinstance(least, int) or not (most is None or isinstance(most, int)):
            raise ValueError("minLength and maxLength must be whole numbers")
        if not 0 <= least <= (math.inf if most is None else most):
            raise ValueError(f"no string has {least} to {most} characters")
        return [StringSpec(least, most)]
    if kind == "integer":
        return _integers(schema)
    if kind in ("boolean", "null"):
        return [True, False] if kind == "boolean" else [None]
    raise ValueError(
        f"the type {kind!r} is not supported; a field is a Literal or an enum, a boolean, a range "
        "of integers or a string, and may be optional"
    )


def _integers(schema: Mapping[str, Any]) -> list[int]:
    if any(isinstance(schema.get(name), bool) for name in _BOUNDS):
        raise ValueError("a bound must be a number; draft 4's true and false are not supported")
    lows = [math.ceil(schema[name]) for name in schema.keys() & {"minimum"}]
    lows += [math.floor(schema[name]) + 1 for name in schema.keys() & {"exclusiveMinimum"}]
    highs = [math.floor(schema[name]) for name in schema.keys() & {"maximum"}]
    highs += [math.ceil(schema[name]) - 1 for name in schema.keys() & {"exclusiveMaximum"}]
    if (step := schema.get("multipleOf", 1)) != int(step) or step < 1:
        raise ValueError(f"multipleOf must be a whole number, got {step}")
    if lows and highs:
        values = range(max(lows) + -max(lows) % int(step), min(highs) + 1, int(step))
        if not values[MAX_RANGE:]:
            return list(values)
    raise ValueError(
        f"an integer needs a minimum and a maximum, such as Field(ge=1, le=5), that leave at most "
        f"{MAX_RANGE} values"
    )


def _has_type(value: Any, kinds: list[str]) -> bool:
    value = "" if isinstance(value, StringSpec) else value
    kinds = [kind for kind in kinds if (kind == "boolean") == isinstance(value, bool)]
    return any(isinstance(value, _TYPES.get(kind, object)) for kind in kinds)


def _resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follows `$ref`, and the `allOf` that older tools put around one."""
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema must be a mapping, got {schema!r}")
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
    if "$ref" in schema and "allOf" not in schema:
        first, *path = str(schema["$ref"]).split("/")
        target: Any = root if first == "#" else None
        for name in path:
            target = target.get(name) if isinstance(target, Mapping) else None
        if not target:
            raise ValueError(
                f"{schema['$ref']!r} is not defined; pass the whole schema or the model"
            )
    elif len(schema.get("allOf", ())) == 1 and "$ref" not in schema:
        target = schema["allOf"][0]
    else:
        return schema
    target = _resolved(target, root)
    if both := rest.keys() & target.keys() & _KEYWORDS - {"type"}:
        raise ValueError(f"{min(both)!r} is stated twice")
    return {**target, **rest}
