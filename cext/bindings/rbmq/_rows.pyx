"""Records from Arrow's column buffers, and column buffers from records."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, uintptr_t
from libc.string cimport memcpy

from c_base cimport rb_generation
from c_buffer cimport rb_writer_claim, rb_writer_commit, rb_writer_offer
from c_mq cimport (
    RB_HEADER_BOOL,
    RB_HEADER_BYTES,
    RB_HEADER_FLOAT,
    RB_HEADER_INT,
    RB_HEADER_STRING,
    RB_PLACE,
    rb_bytes_equal,
    rb_column_cell,
    rb_columns_to_headers,
    rb_fetch_ahead,
    rb_record,
    rb_record_read,
    rb_record_size,
    rb_record_write,
)
from rbmq._encoding cimport decode_headers, encode_header_name, refuse_headers

cdef enum:
    RUN_BYTES = 64 << 10
    # Runs end at multiples of this, so a caller that acts on round numbers of rows meets them all.
    RUN_ROWS = 512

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
    """Arrays of one length and of the types in LAYOUTS. `topics` may be None."""

    def __cinit__(self, values, topics, dict headers not None):
        self.owners = (values, topics, tuple(headers.items()))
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

    def __dealloc__(self):
        PyMem_Free(self.headers)

    cdef rb_bytes encode_headers(self, size_t row, uint8_t *space) except *:
        cdef rb_bytes encoded = rb_bytes(space, 0)
        if not rb_columns_to_headers(self.headers, self.header_count, row, space, &encoded.size):
            refuse_headers()
        return encoded

    cdef bint surely_fit(self, uint64_t max_payload) noexcept:
        """Whether no row needs a check: they are only values, which would fit even all as one."""
        if self.has_topics or self.header_count or not self.count:
            return False
        cdef rb_bytes last = rb_column_cell(&self.value, self.count - 1)
        return last.data - rb_column_cell(&self.value, 0).data + last.size <= max_payload

    cdef size_t put_run(self, Stream stream, rb_bytes topic, size_t first, size_t stop) noexcept:
        """`put_at_once` for the next rows on `topic`, with one commit. Returns how many it took."""
        cdef rb_bytes payload
        cdef uint8_t *place
        cdef uint64_t size, used = 0
        cdef size_t row = first
        if self.header_count or stream.writable_in != rb_generation:
            return 0
        stop = min(stop, first - first % RUN_ROWS + RUN_ROWS)
        while row < stop and used < RUN_BYTES:
            if self.has_topics and not rb_bytes_equal(rb_column_cell(&self.topic, row), topic):
                break
            payload = rb_column_cell(&self.value, row)
            size = rb_record_size(topic.size, 0, payload.size)
            place = rb_writer_claim(stream.writer, used + size)
            if not place or payload.size > stream.max_payload:
                break
            rb_record_write(place + used, topic, rb_bytes(NULL, 0), payload)
            used += size
            row += 1
        if used and rb_writer_commit(stream.writer, used):
            rb_writer_offer(stream.writer)
        return row - first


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


@cython.final
cdef class Columns:
    """The topics, values and headers of some records."""

    def __cinit__(self):
        self.topics, self.values, self.headers = Cells(), Cells(), Cells()

    cdef size_t fill(self, rb_bytes records, uint64_t most, Place *place) except? 0:
        """Copies up to `most` whole records, and returns their size with that of their notes.

        They may lie in a ring. So this makes nothing that could start the collector, and stays
        within bounds even if a peer that shares the ring rewrites it between the two passes.
        """
        cdef rb_record record
        cdef size_t count = 0, size = 0, topics_size = 0, values_size = 0, headers_size = 0
        while count < most and rb_record_read(records.data + size, records.size - size, &record):
            if record.kind > RB_PLACE:
                break
            count += record.kind != RB_PLACE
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
                continue
            rb_fetch_ahead(<uint8_t *>values.values + values.used, record.payload.size, True)
            append(&topics, record.topic)
            append(&values, record.payload)
            if headers_size:
                append(&headers, record.headers)
            if offsets:
                offsets[filled], times[filled] = place.offset, place.time
                place.offset += 1
            filled += 1
        self.count = filled
        return at

    def encode_headers(self, encode):
        """For each record `encode(headers)` or None. There is no list if none has headers."""
        cdef const int32_t *offsets = <int32_t *>PyBytes_AS_STRING(self.headers.offsets)
        cdef const uint8_t *values = <uint8_t *>PyBytes_AS_STRING(self.headers.values)
        cdef rb_bytes cell
        cdef list encoded = []
        if not self.headers.values:
            return None
        for row in range(self.count):
            cell = rb_bytes(values + offsets[row], offsets[row + 1] - offsets[row])
            encoded.append(encode(decode_headers(cell)) if cell.size else None)
        return encoded
