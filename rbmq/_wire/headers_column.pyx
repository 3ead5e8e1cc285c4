"""From a column `headers` to the encoded headers of each row.

The arrays are of the types in `rows.LAYOUTS`. A result is the two buffers of a large binary array.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memchr, memcpy

from c_mq cimport (
    RB_MAX_HEADER_NAME,
    RB_MAX_HEADERS,
    rb_bytes,
    rb_bytes_equal,
    rb_column,
    rb_column_cell,
    rb_column_is_null,
    rb_header,
    rb_header_append,
)
from rbmq._wire.encoding cimport (
    copy_of,
    decode_text,
    encode_header_name,
    encode_headers,
    refuse_headers,
)
from rbmq._wire.rows cimport describe, find_header, is_same_value

import binascii
import math
from typing import Optional

import msgspec

from rocketbufs import MessageTooLarge
from rocketnet._core import UsageError

# Python's float reads 1e999 as infinity, where msgspec's own reading refuses it.
cdef object decode_object = msgspec.json.Decoder(Optional[dict], float_hook=float).decode
cdef object decode_name = msgspec.json.Decoder(str).decode


cdef int add_cell(bytes offsets, bytearray cells, size_t row, rb_bytes cell) except -1:
    cdef size_t used = len(cells)
    PyByteArray_Resize(cells, used + cell.size)
    memcpy(PyByteArray_AS_STRING(cells) + used, cell.data, cell.size)
    (<int64_t *>PyBytes_AS_STRING(offsets))[row + 1] = used + cell.size
    return 0


cdef list marked_names(bytes text):
    """Those that `rows.put_object` has marked, with a tab before the colon. The JSON is valid."""
    cdef const char *start = NULL
    cdef const char *at = text
    cdef list names = []
    while at[0]:
        if at[0] == b"\\":
            at += 1
        elif at[0] == b'"' and not start:
            start = at
        elif at[0] == b'"':
            if at[1] == b"\t" and at[2] == b":" and at[3] in b'"n':
                names.append(decode_name(start[:at + 1 - start]))
            start = NULL
        at += 1
    return names


cdef object unmarked(str name, value):
    if value is None:
        return math.nan
    try:
        return binascii.a2b_base64(value, strict_mode=True)
    except (TypeError, ValueError):
        raise ValueError(f"the header {name!r} is marked as bytes, but is not base64") from None


cdef dict parse(rb_bytes cell):
    cdef bytes text = copy_of(cell)
    cdef dict headers = decode_object(text)
    if headers is None:
        return None
    if memchr(cell.data, b"\t", cell.size):
        for name in marked_names(text):
            if name in headers:
                headers[name] = unmarked(name, headers[name])
    for value in headers.values():
        if value is None:
            return {name: each for name, each in headers.items() if each is not None}
    return headers


def encode_json(texts):
    """Each cell is a JSON object, in which a null is a header that is missing."""
    cdef uint8_t space[RB_MAX_HEADERS]
    cdef rb_column column
    cdef rb_bytes cell, last = rb_bytes(&space[0], 0), encoded = last
    cdef size_t row, count = len(texts)
    cdef bytes offsets = bytes((count + 1) * sizeof(int64_t))
    cdef bytearray cells = bytearray()
    describe(&column, texts)
    for row in range(count):
        cell = rb_column_cell(&column, row)
        if rb_column_is_null(&column, row):
            cell.size = 0
        if not rb_bytes_equal(cell, last):
            try:
                encoded = encode_headers(parse(cell) if cell.size else None, space)
            except MessageTooLarge:
                raise
            except (msgspec.DecodeError, RecursionError, TypeError, ValueError) as error:
                raise UsageError(
                    f"row {row} of the column 'headers' is not a JSON object of headers "
                    f"(if the column holds something else, drop it): {error}"
                ) from None
            last = cell
        add_cell(offsets, cells, row, encoded)
    return offsets, cells


cdef int add_pair(uint8_t *space, size_t *size, const rb_header *header) except -1:
    cdef rb_header earlier
    if header.name.size > RB_MAX_HEADER_NAME:
        encode_header_name(decode_text(header.name))  # It raises.
    if not find_header(rb_bytes(space, size[0]), header.name, &earlier):
        if not rb_header_append(space, size, header):
            refuse_headers()
    elif not is_same_value(&earlier, header):
        raise UsageError(
            "a row of the column 'headers' has two different headers named "
            f"{decode_text(header.name)!r}, and a message holds one; filter out or rename the other"
        )
    return 0


def encode_pairs(ends, names, values):
    """Row `n` has the pairs from `ends[n - 1]` to before `ends[n]`, less those of null value."""
    cdef uint8_t space[RB_MAX_HEADERS]
    cdef rb_column end_column, name_column, value_column
    cdef rb_header header
    cdef int64_t end = 0, pair = 0
    cdef size_t row, size, count = len(ends)
    cdef bytes offsets = bytes((count + 1) * sizeof(int64_t))
    cdef bytearray cells = bytearray()
    describe(&end_column, ends)
    describe(&name_column, names)
    describe(&value_column, values)
    header.type = value_column.type
    for row in range(count):
        memcpy(&end, rb_column_cell(&end_column, row).data, sizeof(end))
        size = 0
        while pair < end:
            if not rb_column_is_null(&value_column, pair):
                if rb_column_is_null(&name_column, pair):
                    raise UsageError(f"row {row} of the column 'headers' has a header with no name")
                header.name = rb_column_cell(&name_column, pair)
                header.value = rb_column_cell(&value_column, pair)
                add_pair(space, &size, &header)
            pair += 1
        add_cell(offsets, cells, row, rb_bytes(&space[0], size))
    return offsets, cells
