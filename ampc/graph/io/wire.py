"""Just enough of the protobuf wire format to stream weights in and out of a model file.

The protobuf library holds a whole message in memory, twice. Weights are nearly all of a model, so
they are stepped over when reading and appended when writing.
"""

from __future__ import annotations

import functools
import mmap
from collections.abc import Iterator

import onnx

MODEL_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
GRAPH_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
GRAPH_VALUE_INFO = onnx.GraphProto.VALUE_INFO_FIELD_NUMBER
VALUE_NAME = onnx.ValueInfoProto.NAME_FIELD_NUMBER
TENSOR_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

_ATTRIBUTE_GRAPHS = (onnx.AttributeProto.G_FIELD_NUMBER, onnx.AttributeProto.GRAPHS_FIELD_NUMBER)
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_WORTH_SKIPPING = 16 * 1024

Extent = tuple[int, int]


@functools.lru_cache(maxsize=1024)
def field_header(number: int, length: int) -> bytes:
    """What precedes ``length`` bytes of a nested message or a bytes field."""
    return _encode(number << 3 | _BYTES) + _encode(length)


def without_weights(data: mmap.mmap) -> tuple[bytes, dict[int, Extent]]:
    """A model less its large raw data, and each omission's offset and length by initializer.

    Raises ValueError or IndexError if ``data`` is not a whole message.
    """
    extents: dict[int, Extent] = {}
    model = bytearray()
    count = 0
    for number, start, body, end in _fields(data, 0, len(data)):
        if number != MODEL_GRAPH:
            model += data[start:end]
            continue
        graph = bytearray()
        for inner, inner_start, inner_body, inner_end in _fields(data, body, end):
            if inner == GRAPH_INITIALIZER and inner_end - inner_body > _WORTH_SKIPPING:
                tensor = bytearray()
                for part, part_start, part_body, part_end in _fields(data, inner_body, inner_end):
                    if part == TENSOR_RAW_DATA:
                        extents[count] = (part_body, part_end - part_body)
                    else:
                        tensor += data[part_start:part_end]
                graph += field_header(inner, len(tensor)) + tensor
            else:
                graph += data[inner_start:inner_end]
            count += inner == GRAPH_INITIALIZER
        model += field_header(number, len(graph)) + graph
    return bytes(model), extents


def nests_deeper(data: mmap.mmap, limit: int) -> bool:
    """Whether a model has subgraphs more than ``limit`` deep. Raises like ``without_weights``."""

    def inside(extents: list[Extent], *numbers: int) -> list[Extent]:
        fields = (field for start, end in extents for field in _fields(data, start, end))
        return [(body, end) for number, _, body, end in fields if number in numbers]

    graphs = inside([(0, len(data))], MODEL_GRAPH)
    for _ in range(limit + 1):
        nodes = inside(graphs, onnx.GraphProto.NODE_FIELD_NUMBER)
        attributes = inside(nodes, onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER)
        graphs = inside(attributes, *_ATTRIBUTE_GRAPHS)
    return bool(graphs)


def _fields(data: mmap.mmap, position: int, limit: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it, its payload and the next field begin."""
    while position < limit:
        tag, body = _decode(data, position)
        kind = tag & 7
        if kind == _VARINT:
            end = _decode(data, body)[1]
        elif kind == _BYTES:
            length, body = _decode(data, body)
            end = body + length
        elif kind in (_FIXED32, _FIXED64):
            end = body + (4 if kind == _FIXED32 else 8)
        else:
            raise ValueError("unknown wire type")
        if end > limit or tag >> 3 == 0:
            raise ValueError("malformed field")
        yield tag >> 3, position, body, end
        position = end


def _decode(data: mmap.mmap, position: int) -> tuple[int, int]:
    if data[position] < 0x80:
        return data[position], position + 1
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise ValueError("overlong number")


def _encode(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
