"""Records from Arrow's column buffers, and column buffers from records."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport isinf, isnan, signbit
from libc.stdint cimport INT32_MAX, int32_t, uintptr_t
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
    rb_expires_by,
    rb_fetch_ahead,
    rb_header_append,
    rb_marked_headers,
    rb_record,
    rb_record_read,
    rb_take_mark,
)
from rbmq._wire.encoding cimport (
    decode_headers,
    decode_text,
    encode_header_name,
    refuse_headers,
    view_of,
)

from rocketnet._core import UsageError


cdef extern from *:
    int __builtin_clzll(unsigned long long) noexcept
    int __builtin_ctzll(unsigned long long) noexcept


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


cdef int grow(Cells cells, Cursor *cursor, size_t more) except -1:
    cursor.size += max(more, cursor.size // 2)
    cdef bytes values = PyBytes_FromStringAndSize(NULL, cursor.size)
    memcpy(PyBytes_AS_STRING(values), cursor.values, cursor.used)
    cells.values, cursor.values = values, PyBytes_AS_STRING(values)
    return 0


cdef inline double real_of(const rb_header *header) noexcept:
    cdef double real = 0
    memcpy(&real, header.value.data, sizeof(real))
    return real


cdef inline bint needs_stand_in(const rb_header *header) noexcept:
    if header.type == RB_HEADER_FLOAT:
        return isnan(real_of(header))
    return header.type == RB_HEADER_BYTES


cdef enum:
    # Text goes a word at a time, so up to this many bytes past its end are read and written too.
    SLACK = 8
    # No header grows by more as JSON than a control character does, which becomes six bytes.
    MOST_GROWTH = 6


cdef inline uint64_t in_each_byte(uint8_t code) noexcept:
    return 0x0101_0101_0101_0101ULL * code


cdef inline uint64_t special_bytes(uint64_t word) noexcept:
    """Sets the top bit of the first byte that is not plain ASCII in JSON, and of none before it."""
    cdef uint64_t ones = in_each_byte(1)
    cdef uint64_t outside = word | word + ones | word - in_each_byte(b" ")
    cdef uint64_t escaped = (word ^ in_each_byte(b'"')) - ones | (word ^ in_each_byte(b"\\")) - ones
    return (outside | escaped) & in_each_byte(0x80)


cdef inline uint64_t eight_digits(uint64_t number) noexcept:
    """Those of a number below 10^8, one in each byte, with the first in the lowest.

    Each step divides all the parts of the word at once, by multiplying with a reciprocal.
    """
    cdef uint64_t parts = number // 10_000 | number % 10_000 << 32
    cdef uint64_t high = parts * 10_486 >> 20 & 0x7F_0000007FULL
    parts = high | (parts - high * 100) << 16
    high = parts * 103 >> 10 & 0x000F_000F_000F_000FULL
    return high | (parts - high * 10) << 8


cdef inline char *put_digits(char *out, uint64_t digits, size_t count) noexcept:
    digits |= in_each_byte(b"0")
    memcpy(out, &digits, sizeof(digits))
    return out + count


cdef inline char *put_short(char *out, uint64_t number) noexcept:
    """For a number below 10^8."""
    cdef uint64_t digits = eight_digits(number)
    cdef size_t zeros = <size_t>__builtin_ctzll(digits | 1ULL << 56) // 8
    return put_digits(out, digits >> 8 * zeros, 8 - zeros)


cdef inline char *put_natural(char *out, uint64_t number) noexcept:
    if number < 100_000_000:
        return put_short(out, number)
    out = put_natural(out, number // 100_000_000)
    return put_digits(out, eight_digits(number % 100_000_000), 8)


cdef inline char *put_decimal(char *out, double real) noexcept:
    """Writes a float that a decimal of up to seven digits and eight places reads as; else NULL.

    No two decimals of up to fifteen digits read as the same float, so this one is the shortest.
    """
    if not (1e-4 <= real < 1e7 or real == 0):
        return NULL
    cdef int64_t scaled = <int64_t>(real * 1e8 + 0.5)
    if <double>scaled / 1e8 != real:
        return NULL
    out = put_short(out, <uint64_t>real)
    out[0] = b"."
    cdef uint64_t places = eight_digits(<uint64_t>scaled % 100_000_000)
    return put_digits(out + 1, places, 8 - <size_t>__builtin_clzll(places | 1) // 8)


cdef inline char *put_bytes(char *out, const char *data, size_t size) noexcept:
    memcpy(out, data, size)
    return out + size


cdef inline char *put_mark(char *out, char mark) noexcept:
    out[0] = mark
    return out + 1


cdef char *put_encoded(char *out, value, encode) except NULL:
    cdef bytes encoded = encode(value)
    return put_bytes(out, PyBytes_AS_STRING(encoded), len(encoded))


cdef inline char *put_string(char *out, rb_bytes text, encode) except NULL:
    cdef uint64_t word = 0, special = 0
    cdef size_t at = 0
    while at < text.size and not special:
        memcpy(&word, text.data + at, sizeof(word))
        memcpy(out + 1 + at, &word, sizeof(word))
        special = special_bytes(word)
        at += sizeof(word)
    if special and at - sizeof(word) + <size_t>__builtin_ctzll(special) // 8 < text.size:
        return put_encoded(out, decode_text(text), encode)
    out[0] = b'"'
    return put_mark(out + 1 + text.size, b'"')


cdef inline char *put_real(char *out, double real, encode) except NULL:
    if isnan(real):
        return put_bytes(out, "null", 4)
    if signbit(real):
        out, real = put_mark(out, b"-"), -real
    cdef char *end = put_decimal(out, real)
    if end:
        return end
    return put_bytes(out, "1e999", 5) if isinf(real) else put_encoded(out, real, encode)


cdef inline char *put_value(char *out, const rb_header *header, encode) except NULL:
    cdef int64_t integer = 0
    if header.type == RB_HEADER_STRING:
        return put_string(out, header.value, encode)
    if header.type == RB_HEADER_INT:
        memcpy(&integer, header.value.data, sizeof(integer))
        if integer < 0:
            return put_natural(put_mark(out, b"-"), -<uint64_t>integer)
        return put_natural(out, integer)
    if header.type == RB_HEADER_FLOAT:
        return put_real(out, real_of(header), encode)
    if header.type == RB_HEADER_BOOL:
        return put_bytes(out, "true", 4) if header.value.data[0] else put_bytes(out, "false", 5)
    return put_encoded(out, header.value.data[:header.value.size], encode)


cdef inline char *put_object(char *out, rb_bytes headers, encode) except NULL:
    """JSON has no bytes and no NaN, so base64 and null stand in for them. A tab before the colon
    marks such a value: any parser skips it, and `headers_column` restores the type by it."""
    cdef rb_header header
    cdef char *start = put_mark(out, b"{")
    out = start
    while rb_header_next(&headers, &header):
        if out != start:
            out = put_mark(out, b",")
        out = put_string(out, header.name, encode)
        if needs_stand_in(&header):
            out = put_mark(out, b"\t")
        out = put_value(put_mark(out, b":"), &header, encode)
    return put_mark(out, b"}")


@cython.final
cdef class Columns:
    """The topics, values and headers of some records."""

    def __cinit__(self):
        self.topics, self.values, self.headers = Cells(), Cells(), Cells()

    cdef size_t fill(
        self,
        rb_bytes records,
        uint64_t most,
        int64_t now,
        Place *place,
        PayloadFinder find,
        void *owner,
    ) except? 0:
        """Copies up to `most` whole records, short of one that has expired `now`, and returns their
        size with that of their notes.

        They may lie in a ring. So this makes nothing that could start the collector, and stays
        within bounds even if a peer that shares the ring rewrites it between the two passes.
        """
        cdef rb_record record
        cdef size_t count = 0, size = 0, topics_size = 0, values_size = 0, headers_size = 0
        while count < most and rb_record_read(records.data + size, records.size - size, &record):
            if record.kind > RB_PLACE and record.kind != RB_DEALT:
                break
            if count and rb_expires_by(&record, now):
                break
            count += record.kind < RB_PLACE
            size += record.size
            topics_size += record.topic.size
            values_size += record.payload.size
            headers_size += record.headers.size

        cdef Cursor topics = reserve(self.topics, count, topics_size)
        cdef Cursor values = reserve(self.values, count, values_size)
        cdef Cursor headers = Cursor(NULL, NULL, 0, 0)
        if headers_size:
            headers = reserve(self.headers, count, headers_size + SLACK)
            headers.size = headers_size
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
                append(&headers, rb_marked_headers(&record))
            if offsets:
                offsets[filled], times[filled] = place.offset, place.time
                place.offset += 1
            filled += 1
        self.count = filled
        return at

    cdef bint find_headers(self, size_t row, rb_bytes *headers) noexcept:
        """Returns whether they came as text."""
        cdef rb_bytes original
        headers[0] = view_of(b"")
        if not self.headers.values:
            return False
        cdef const int32_t *offsets = <int32_t *>PyBytes_AS_STRING(self.headers.offsets)
        headers.data = <uint8_t *>PyBytes_AS_STRING(self.headers.values) + offsets[row]
        headers.size = offsets[row + 1] - offsets[row]
        return rb_take_mark(headers, &original)

    def headers_of(self, size_t row):
        """A record's headers, and whether they came as text."""
        cdef rb_bytes headers
        if row >= self.count:
            raise IndexError(row)
        cdef bint is_text = self.find_headers(row, &headers)
        return decode_headers(headers), is_text

    def headers_as_json(self, encode):
        """A validity bitmap and a JSON object for each record, or None if none has headers.

        `encode` gives the shortest JSON of a float, of bytes, and of a string that is not plain.
        """
        if not self.headers.values:
            return None
        cdef Cells cells = Cells()
        cdef Cursor text = reserve(cells, self.count, 2 * len(self.headers.values) + 1024)
        cdef bytearray validity = bytearray((self.count + 7) // 8)
        cdef char *valid = validity
        cdef char *end
        cdef rb_bytes headers
        cdef size_t row
        for row in range(self.count):
            self.find_headers(row, &headers)
            if headers.size:
                if text.size - text.used < MOST_GROWTH * headers.size + SLACK:
                    grow(cells, &text, MOST_GROWTH * headers.size + SLACK)
                end = text.values + text.used
                text.used += put_object(end, headers, encode) - end
                valid[row // 8] |= 1 << row % 8
            if text.used > <size_t>INT32_MAX:
                raise OverflowError("these headers take over 2 GiB as JSON; pass a max_messages")
            text.offset[row] = <int32_t>text.used
        cells.values = PyBytes_FromStringAndSize(text.values, text.used)
        return validity, cells
