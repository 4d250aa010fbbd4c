"""Taking the weights out of a serialised model, so that protobuf neither parses nor copies them.

In protobuf's wire format a message is a run of fields. Each starts with a tag, `number << 3 | wire type`, and
a nested message or a string of bytes goes on with its length. Tags and lengths are varints: 7 bits to a byte,
lowest first, with the top bit set on all but the last.
"""

from collections.abc import Iterator

from relax.errors import ModelError

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
"""The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data."""

_MIN_DETACHED_BYTES = 4096
"""The smallest tensor that is taken out. Protobuf copies the smaller ones to aligned memory."""

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
"""The other two wire types, with their bytes."""


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """The varint at `position`, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(data):
            raise ModelError("it ends too early")
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ModelError("it is not in protobuf's format")


def _varint(value: int) -> bytes:
    head = bytearray()
    while value >= 0x80:
        head.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*head, value])


def field(number: int, value: int | bytes) -> bytes:
    """The field `number` in the wire format. Its `value` is a count, a string of bytes or a message."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _varint(number << 3 | _DELIMITED) + _varint(len(value)) + value


def _split(message: memoryview, number: int) -> Iterator[tuple[bool, memoryview]]:
    """The payloads of the field `number`, marked True, and the stretches of other fields between them."""
    position = kept = 0
    while position < len(message):
        start = position
        tag, position = _read_varint(message, position)
        kind, size = tag & 7, 0
        if tag < 8 or kind not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
            raise ModelError("it is not in protobuf's format")
        if kind in _FIXED_WIDTHS:
            size = _FIXED_WIDTHS[kind]
        else:
            value, position = _read_varint(message, position)
            size = value if kind == _DELIMITED else 0
        position += size
        if position > len(message):
            raise ModelError("it ends too early")
        if tag == number << 3 | _DELIMITED:
            yield False, message[kept:start]
            yield True, message[position - size : position]
            kept = position
    yield False, message[kept:]


def detach_weights(model: memoryview) -> tuple[bytes, list[memoryview | None]]:
    """The model without the raw data of its large initialisers, and that data for each initialiser."""
    weights: list[memoryview | None] = []

    def tensor(message: memoryview) -> bytes:
        weights.append(None)
        if len(message) < _MIN_DETACHED_BYTES:
            return bytes(message)
        parts = list(_split(message, _RAW_DATA))
        weights[-1] = next((part for found, part in reversed(parts) if found), None)
        return b"".join(part for found, part in parts if not found)

    def graph(message: memoryview) -> bytes:
        parts = _split(message, _INITIALIZER)
        return b"".join(field(_INITIALIZER, tensor(part)) if found else part for found, part in parts)

    rest = [field(_GRAPH, graph(part)) if found else part for found, part in _split(model, _GRAPH)]
    return b"".join(rest), weights
