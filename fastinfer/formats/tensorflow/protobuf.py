"""Protocol buffer classes, made at run time from a short schema.

They live in a pool of their own: in the default one, they would make a later `import tensorflow` fail.

A field is name=number:type. "*" makes it a list, and "{}" a map from strings. The fields after a "|" are
alternatives, and `WhichOneof("kind")` names the one that is set.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(
    package: str, schema: Mapping[str, str], enums: Mapping[str, Mapping[str, int]] | None = None
) -> dict[str, Any]:
    """The class of each message in `schema`, by name."""
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for name, values in (enums or {}).items():
        file.enum_type.add(name=name, value=[{"name": key, "number": x} for key, x in values.items()])
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        plain, _, alternatives = fields.partition("|")
        for field in plain.split():
            _add_field(message, field)
        if alternatives:
            message.oneof_decl.add(name="kind")
        for field in alternatives.split():
            _add_field(message, field).oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"{package}.{name}") for name in schema}
    return {name: message_factory.GetMessageClass(descriptor) for name, descriptor in found.items()}


def _add_field(message: Any, declaration: str) -> Any:
    name, number, kind = declaration.replace("=", ":").split(":")
    field = message.field.add(name=name, number=int(number))
    field.label = _Field.LABEL_REPEATED if kind.endswith(("*", "{}")) else _Field.LABEL_OPTIONAL
    if kind.endswith("{}"):
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, "key=1:string")
        _add_field(entry, f"value=2:{kind[:-2]}")
        field.type_name = entry.name
    elif kind[0].isupper():
        field.type_name = kind.rstrip("*")
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.rstrip('*').upper()}")
    return field
