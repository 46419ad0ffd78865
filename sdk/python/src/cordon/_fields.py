"""Lets a spec's messages take values as a spec file has them: enums by short name, sizes, durations and paths."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message

from cordon._units import parse_duration, parse_size, parse_time
from cordon.v1.sandbox_pb2 import MetadataChange, Spec

_DURATION = "google.protobuf.Duration"
_TIMESTAMP = "google.protobuf.Timestamp"


def read_fields(message: Descriptor, fields: Mapping[str, object], path: str) -> dict[str, Any]:
    """Returns fields with values that protobuf takes. A key that the message lacks is left for protobuf to refuse."""
    for oneof in message.oneofs:
        if len(given := [field.name for field in oneof.fields if fields.get(field.name) is not None]) > 1:
            raise ValueError(f"{path}: want only one of {' and '.join(given)}")
    known = message.fields_by_name
    return {
        name: _read_field(known[name], value, f"{path}.{name}") if name in known and value is not None else value
        for name, value in fields.items()
    }


def _read_field(field: FieldDescriptor, value: object, path: str) -> object:
    if field.message_type and field.message_type.GetOptions().map_entry:
        if not isinstance(value, Mapping):
            return value
        of_values = field.message_type.fields_by_name["value"]
        items = {key: _read_value(of_values, item, f"{path}[{key}]") for key, item in value.items()}
        # Protobuf takes no dict for a message in a map.
        return {
            key: message_factory.GetMessageClass(of_values.message_type)(**item)
            if of_values.message_type and isinstance(item, dict)
            else item
            for key, item in items.items()
        }
    if not _is_repeated(field):
        return _read_value(field, value, path)
    # Protobuf and mypy both take a string for a list, and deny="intranet" would deny eight one-letter hosts.
    if isinstance(value, str):
        raise TypeError(f"{path}: want a list, not the string {value!r}")
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{path}: want a list, not a {type(value).__name__}")
    return [_read_value(field, item, f"{path}[{index}]") for index, item in enumerate(value)]


def _is_repeated(field: Any) -> bool:  # noqa: ANN401
    # Protobuf 5 has only label, and protobuf 7 only is_repeated.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def _read_value(field: FieldDescriptor, value: object, path: str) -> object:
    if field.message_type and isinstance(value, Mapping):
        return read_fields(field.message_type, value, path)
    try:
        if field.message_type and field.message_type.full_name == _DURATION:
            return parse_duration(value) if isinstance(value, str | int | float | timedelta) else value
        if field.message_type and field.message_type.full_name == _TIMESTAMP:
            return parse_time(value) if isinstance(value, str | datetime | timedelta) else value
        if field.enum_type and isinstance(value, str):
            return _parse_enum(field.enum_type, value)
        if field.type == field.TYPE_UINT64 and "bytes" in field.name and isinstance(value, str):
            return parse_size(value)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_enum(enum: EnumDescriptor, text: str) -> int:
    """Reads an enum's value by its short name, such as "allowlist", or by its full one, in any case."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    short = {value.name.removeprefix(prefix).lower(): value.number for value in enum.values if value.number}
    number: int | None = (short | {value.name.lower(): value.number for value in enum.values}).get(text.lower())
    if number is None:
        raise ValueError(f"want one of {', '.join(short)}, not {text!r}")
    return number


def _extend_constructor(message: Descriptor) -> None:
    """Has a generated class read its arguments with read_fields. Protobuf does not allow a subclass."""
    generated: Any = message_factory.GetMessageClass(message)
    construct = generated.__init__

    def __init__(self: Message, **fields: object) -> None:
        construct(self, **read_fields(message, fields, message.name.lower()))

    generated.__init__ = __init__


def extend_constructors() -> None:
    """Extends MetadataChange, Spec and their parts, so that Workspace(git="private") works as the same dict does."""
    pending: list[Any] = [Spec.DESCRIPTOR, MetadataChange.DESCRIPTOR]
    done: set[str] = set()
    while pending:
        message = pending.pop()
        if message.full_name in done or not message.full_name.startswith("cordon."):
            continue
        done.add(message.full_name)
        pending += [field.message_type for field in message.fields if field.message_type]
        if not message.GetOptions().map_entry:
            _extend_constructor(message)
