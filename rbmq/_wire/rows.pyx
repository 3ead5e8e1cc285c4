"""Records from Arrow's column buffers, and column buffers from records."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from libc.math cimport isinf, isnan
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uintptr_t
from libc.string cimport memcpy

from c_mq cimport (
    RB_DEALT,
    RB_HEADER_BOOL,
    RB_HEADER_BYTES,
    RB_HEADER_FLOAT,
    RB_HEADER_INT,
    RB_HEADER_STRING,
    RB_PLACE,
    rb_column_cell,
    rb_columns_to_headers,
    rb_fetch_ahead,
    rb_header_append,
    rb_record,
    rb_record_read,
)
from rbmq._wire.encoding cimport decode_text, encode_header_name, refuse_headers, view_of

from rocketnet._core import UsageError

# By the name of the Arrow type: the type of a cell, and whether offsets have 64 bits.
LAYOUTS = {
    "string": (RB_HEADER_STRING, False),
    "large_string": (RB_HEADER_STRING, True),
    "binary": (RB_HEADER_BYTES, False),
    "large_binary": (RB_HEADER_BYTES, True),
    "int64": (RB_HEADER_INT, False),
    "double": (RB_HEADER_FLOAT, False),
    "bool": (RB_HEADER_BOOL, False),
}


cdef const uint8_t *address_of(buffer) except? NULL:
    return <const uint8_t *>"" if buffer is None else <const uint8_t *><uintptr_t>buffer.address


cdef int describe(rb_column *column, array) except -1:
    column.type, column.wide = LAYOUTS[str(array.type)]
    buffers = array.buffers()
    column.validity = address_of(buffers[0]) if array.null_count else NULL
    column.offsets = address_of(buffers[1])
    column.values = address_of(buffers[-1])
    column.first = array.offset
    return 0


@cython.final
cdef class Rows:
    """Arrays of one length and of the types in LAYOUTS. `topics` may be None.

    `copied` has more headers for each row, encoded. A cell of `headers` replaces the one of its
    name; with `key_must_agree`, the cell of "key" has to equal it.
    """

    def __cinit__(
        self, values, topics, dict headers not None, copied=None, bint key_must_agree=False
    ):
        self.owners = (values, topics, tuple(headers.items()), copied)
        self.count = len(values)
        describe(&self.value, values)
        self.has_topics = topics is not None
        if self.has_topics:
            describe(&self.topic, topics)
        self.headers = <rb_column *>PyMem_Calloc(len(headers) + 1, sizeof(rb_column))
        if not self.headers:
            raise MemoryError
        for name, array in headers.items():
            self.headers[self.header_count].name = encode_header_name(name)
            describe(&self.headers[self.header_count], array)
            self.header_count += 1
        self.has_copied, self.key_must_agree = copied is not None, key_must_agree
        if self.has_copied:
            describe(&self.copied, copied)
        self.has_headers = self.has_copied or self.header_count

    def __dealloc__(self):
        PyMem_Free(self.headers)

    cdef rb_bytes encode_headers(self, size_t row, uint8_t *space) except *:
        cdef rb_bytes encoded = rb_bytes(space, 0)
        if not rb_columns_to_headers(self.headers, self.header_count, row, space, &encoded.size):
            refuse_headers()
        if not self.has_copied:
            return encoded
        cdef rb_bytes own = encoded, rest = rb_column_cell(&self.copied, row)
        cdef rb_header header, rival
        if not own.size:
            return rest
        while rb_header_next(&rest, &header):
            if not find_header(own, header.name, &rival):
                if not rb_header_append(space, &encoded.size, &header):
                    refuse_headers()
            elif self.key_must_agree and rb_bytes_equal(header.name, view_of(b"key")):
                if not is_same_value(&header, &rival):
                    raise UsageError(
                        "a row's 'key' differs from the header 'key' in its 'headers'; name 'key' "
                        "in header_columns to replace that header, or drop or rename the column"
                    )
        return encoded

    cdef bint surely_fit(self, uint64_t max_payload) noexcept:
        """Whether no row needs a check: they are only values, which would fit even all as one."""
        if self.has_topics or self.has_headers or not self.count:
            return False
        cdef rb_bytes last = rb_column_cell(&self.value, self.count - 1)
        return last.data - rb_column_cell(&self.value, 0).data + last.size <= max_payload


@cython.final
cdef class Cells:
    """The offsets and the bytes of a string or binary column."""


# Where the next cell of a column goes.
cdef struct Cursor:
    int32_t *offset
    char *values
    size_t used
    size_t size


cdef inline Cursor reserve(Cells cells, size_t count, size_t size) except *:
    cells.offsets = PyBytes_FromStringAndSize(NULL, (count + 1) * sizeof(int32_t))
    cells.values = PyBytes_FromStringAndSize(NULL, size)
    cdef int32_t *offsets = <int32_t *>PyBytes_AS_STRING(cells.offsets)
    offsets[0] = 0
    return Cursor(offsets + 1, PyBytes_AS_STRING(cells.values), 0, size)


cdef inline void append(Cursor *cursor, rb_bytes cell) noexcept:
    cdef size_t size = min(cell.size, cursor.size - cursor.used)
    memcpy(cursor.values + cursor.used, cell.data, size)
    cursor.used += size
    cursor.offset[0] = <int32_t>cursor.used
    cursor.offset += 1


cdef inline double real_of(const rb_header *header) noexcept:
    cdef double real = 0
    memcpy(&real, header.value.data, sizeof(real))
    return real


cdef inline bint needs_stand_in(const rb_header *header) noexcept:
    if header.type == RB_HEADER_FLOAT:
        return isnan(real_of(header))
    return header.type == RB_HEADER_BYTES


@cython.final
@cython.internal
cdef class JsonText:
    """JSON that grows at its end.

    JSON has no bytes and no NaN, so base64 and null stand in for them. A tab before the colon marks
    such a value: any parser skips it, and `headers_column` restores the type by it.
    """

    cdef object encode
    cdef char *data
    cdef size_t used
    cdef size_t size

    def __cinit__(self, encode, size_t expected_size):
        self.encode = encode
        self.grow(min(expected_size, <size_t>INT32_MAX))

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef int grow(self, size_t needed) except -1:
        if needed > <size_t>INT32_MAX:
            raise OverflowError("these headers take over 2 GiB as JSON; pass a max_messages")
        cdef size_t size = min(max(needed, 2 * self.size), <size_t>INT32_MAX)
        cdef char *data = <char *>PyMem_Realloc(self.data, size)
        if not data:
            raise MemoryError
        self.data, self.size = data, size
        return 0

    cdef inline int add(self, const void *data, size_t size) except -1:
        if size > self.size - self.used:
            self.grow(self.used + size)
        memcpy(self.data + self.used, data, size)
        self.used += size
        return 0

    cdef inline int add_mark(self, char mark) except -1:
        return self.add(&mark, 1)

    cdef int add_encoded(self, value) except -1:
        cdef bytes encoded = self.encode(value)
        return self.add(PyBytes_AS_STRING(encoded), len(encoded))

    cdef int add_string(self, rb_bytes text) except -1:
        cdef size_t at
        for at in range(text.size):
            if not 0x20 <= text.data[at] < 0x7F or text.data[at] in b'"\\':
                return self.add_encoded(decode_text(text))
        self.add_mark(b'"')
        self.add(text.data, text.size)
        return self.add_mark(b'"')

    cdef int add_integer(self, int64_t number) except -1:
        cdef char digits[20]
        cdef size_t first = sizeof(digits)
        cdef uint64_t rest = -<uint64_t>number if number < 0 else <uint64_t>number
        if number < 0:
            self.add_mark(b"-")
        while rest or first == sizeof(digits):
            first -= 1
            digits[first] = <char>(ord("0") + rest % 10)
            rest //= 10
        return self.add(digits + first, sizeof(digits) - first)

    cdef int add_value(self, const rb_header *header) except -1:
        cdef int64_t integer = 0
        if header.type == RB_HEADER_STRING:
            return self.add_string(header.value)
        if header.type == RB_HEADER_BYTES:
            return self.add_encoded(header.value.data[:header.value.size])
        if header.type == RB_HEADER_BOOL:
            if header.value.data[0]:
                return self.add(<const char *>"true", 4)
            return self.add(<const char *>"false", 5)
        if header.type == RB_HEADER_INT:
            memcpy(&integer, header.value.data, sizeof(integer))
            return self.add_integer(integer)
        cdef double real = real_of(header)
        if not isinf(real):
            return self.add_encoded(real)
        if real < 0:
            self.add_mark(b"-")
        return self.add(<const char *>"1e999", 5)

    cdef int add_object(self, rb_bytes headers) except -1:
        cdef rb_header header
        self.add_mark(b"{")
        cdef size_t start = self.used
        while rb_header_next(&headers, &header):
            if self.used > start:
                self.add_mark(b",")
            self.add_string(header.name)
            if needs_stand_in(&header):
                self.add_mark(b"\t")
            self.add_mark(b":")
            self.add_value(&header)
        return self.add_mark(b"}")


@cython.final
cdef class Columns:
    """The topics, values and headers of some records."""

    def __cinit__(self):
        self.topics, self.values, self.headers = Cells(), Cells(), Cells()

    cdef size_t fill(
        self, rb_bytes records, uint64_t most, Place *place, PayloadFinder find, void *owner
    ) except? 0:
        """Copies up to `most` whole records, and returns their size with that of their notes.

        They may lie in a ring. So this makes nothing that could start the collector, and stays
        within bounds even if a peer that shares the ring rewrites it between the two passes.
        """
        cdef rb_record record
        cdef size_t count = 0, size = 0, topics_size = 0, values_size = 0, headers_size = 0
        while count < most and rb_record_read(records.data + size, records.size - size, &record):
            if record.kind > RB_PLACE and record.kind != RB_DEALT:
                break
            count += record.kind < RB_PLACE
            size += record.size
            topics_size += record.topic.size
            values_size += record.payload.size
            headers_size += record.headers.size

        cdef Cursor topics = reserve(self.topics, count, topics_size)
        cdef Cursor values = reserve(self.values, count, values_size)
        cdef Cursor headers = reserve(self.headers, count if headers_size else 0, headers_size)
        cdef uint64_t *offsets = NULL
        cdef uint64_t *times = NULL
        if place.is_known:
            self.offsets = PyBytes_FromStringAndSize(NULL, count * sizeof(uint64_t))
            self.times = PyBytes_FromStringAndSize(NULL, count * sizeof(uint64_t))
            offsets = <uint64_t *>PyBytes_AS_STRING(self.offsets)
            times = <uint64_t *>PyBytes_AS_STRING(self.times)
        cdef size_t filled = 0, at = 0
        while filled < count and rb_record_read(records.data + at, size - at, &record):
            at += record.size
            if record.kind == RB_PLACE:
                place.offset, place.time = record.envelope.address, record.envelope.token
            if record.kind >= RB_PLACE:
                continue
            rb_fetch_ahead(<uint8_t *>values.values + values.used, record.payload.size, True)
            append(&topics, record.topic)
            append(&values, rb_bytes(find(owner, &record), record.payload.size))
            if headers_size:
                append(&headers, record.headers)
            if offsets:
                offsets[filled], times[filled] = place.offset, place.time
                place.offset += 1
            filled += 1
        self.count = filled
        return at

    def headers_as_json(self, encode):
        """A validity bitmap and a JSON object for each record, or None if none has headers.

        `encode` gives the JSON of a float, of bytes, and of a string that is not plain ASCII.
        """
        if not self.headers.values:
            return None
        cdef const int32_t *offsets = <int32_t *>PyBytes_AS_STRING(self.headers.offsets)
        cdef const uint8_t *values = <uint8_t *>PyBytes_AS_STRING(self.headers.values)
        cdef JsonText text = JsonText(encode, 2 * len(self.headers.values))
        cdef Cells cells = Cells()
        cdef int32_t *ends = reserve(cells, self.count, 0).offset
        cdef bytearray validity = bytearray((self.count + 7) // 8)
        cdef size_t row, size
        for row in range(self.count):
            size = offsets[row + 1] - offsets[row]
            if size:
                text.add_object(rb_bytes(values + offsets[row], size))
                validity[row // 8] |= 1 << row % 8
            ends[row] = <int32_t>text.used
        cells.values = PyBytes_FromStringAndSize(text.data, text.used)
        return validity, cells
