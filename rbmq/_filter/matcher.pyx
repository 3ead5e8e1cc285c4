"""The broker's index of filters by itself, over headers, Arrow columns or received records.

The GIL is its lock: from an event's first value to its last match nothing runs that could release
it.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memset

from c_base cimport (
    rb_fifo,
    rb_fifo_append,
    rb_fifo_clear,
    rb_fifo_free,
    rb_fifo_front,
    rb_fifo_size,
)
from c_filter cimport (
    RB_HOLDS,
    rb_index,
    rb_index_add,
    rb_index_match,
    rb_index_remove,
    rb_name,
    rb_names,
    rb_names_clear,
    rb_names_find,
    rb_names_read,
    rb_names_set,
    rb_rule,
    rb_rule_destroy,
    rb_rule_try,
    rb_search,
    rb_value_of,
)
from c_mq cimport RB_MAX_HEADERS, rb_bytes, rb_column, rb_column_cell, rb_column_is_null
from rbmq._filter.compiled cimport Filter
from rbmq._wire.encoding cimport encode_headers
from rbmq._wire.rows cimport Columns, Rows

from rocketbufs import MessageTooLarge

cdef enum:
    LARGEST_CELL = 0x7fffffff


cdef struct Source:
    rb_name *name
    const rb_column *column


cdef bytes contents(const rb_fifo *fifo):
    return PyBytes_FromStringAndSize(<const char *>rb_fifo_front(fifo), rb_fifo_size(fifo))


@cython.final
cdef class Matcher:
    """Numbers its filters from 0, as they are added. With `scan`, a call tries each in turn, which
    is what the index is tested and measured against."""

    cdef rb_names names
    cdef rb_index index
    cdef rb_fifo rules  # by number; NULL once removed
    cdef rb_fifo found

    def __dealloc__(self):
        cdef size_t number
        for number in range(self.added()):
            self.discard(number)
        rb_fifo_free(&self.rules)
        rb_fifo_free(&self.found)

    cdef inline size_t added(self) noexcept:
        return rb_fifo_size(&self.rules) // sizeof(rb_rule *)

    cdef void discard(self, size_t number) noexcept:
        cdef rb_rule **rules = <rb_rule **>rb_fifo_front(&self.rules)
        if number < self.added() and rules[number]:
            rb_index_remove(&self.index, rules[number])
            rb_rule_destroy(&self.names, rules[number])
            rules[number] = NULL

    cdef void find(self, bint scan) noexcept:
        cdef rb_rule **rules = <rb_rule **>rb_fifo_front(&self.rules)
        cdef rb_rule *rule
        cdef rb_search search
        memset(&search, 0, sizeof(search))
        search.names, search.ids, search.effort = &self.names, &self.found, INT64_MAX
        if not scan:
            rb_index_match(&self.index, &search)
            return
        for rule in rules[: self.added()]:
            if rule and rb_rule_try(rule, &search.effort) == RB_HOLDS:
                rb_fifo_append(&self.found, &rule.id, sizeof(uint64_t))

    def __len__(self):
        return self.index.count

    def add(self, tuple compiled not None):
        cdef size_t number = self.added()
        self.put(number, compiled)
        return number

    def put(self, size_t number, tuple compiled not None):
        """Under a number of the caller's choice, in place of the filter that has it."""
        cdef Filter described = Filter(compiled)
        cdef rb_rule *rule = NULL
        while self.added() <= number:
            rb_fifo_append(&self.rules, &rule, sizeof(rule))
        self.discard(number)
        rule = rb_index_add(&self.index, &self.names, &described.filter, number)
        (<rb_rule **>rb_fifo_front(&self.rules))[number] = rule

    def remove(self, size_t number):
        self.discard(number)

    def match(self, headers, *, bint scan=False):
        """The numbers of the filters that hold for these headers, in no order."""
        cdef uint8_t space[RB_MAX_HEADERS]
        rb_names_read(&self.names, encode_headers(headers, space), False)
        rb_fifo_clear(&self.found)
        self.find(scan)
        return memoryview(contents(&self.found)).cast("q").tolist()

    def match_records(self, Columns columns not None, size_t start, size_t stop, size_t most):
        """As `match_rows`, for the records from `start` to `stop`, as the broker matches them."""
        cdef rb_fifo offsets
        cdef rb_bytes headers
        cdef bint is_text
        cdef size_t row = start
        cdef int64_t total = 0
        memset(&offsets, 0, sizeof(offsets))
        rb_fifo_clear(&self.found)
        try:
            rb_fifo_append(&offsets, &total, sizeof(total))
            while row < min(stop, columns.count) and <size_t>total <= most:
                is_text = columns.find_headers(row, &headers)
                rb_names_read(&self.names, headers, is_text)
                self.find(False)
                total = rb_fifo_size(&self.found) // sizeof(uint64_t)
                rb_fifo_append(&offsets, &total, sizeof(total))
                row += 1
            return contents(&offsets), contents(&self.found)
        finally:
            rb_fifo_free(&offsets)

    def match_rows(self, Rows rows not None, size_t start, size_t most, *, bint scan=False):
        """Matches rows from `start` on, whose header columns are the event, until it has passed
        `most` matches. Returns the offsets and the numbers of a large list array, as bytes."""
        cdef rb_fifo sources, offsets
        cdef Source source
        cdef rb_bytes cell
        cdef size_t row = start, index
        cdef int64_t total = 0
        memset(&sources, 0, sizeof(sources))
        memset(&offsets, 0, sizeof(offsets))
        rb_fifo_clear(&self.found)
        try:
            for index in range(rows.header_count):
                source.column = &rows.headers[index]
                source.name = rb_names_find(&self.names, source.column.name)
                if source.name:
                    rb_fifo_append(&sources, &source, sizeof(source))
            rb_fifo_append(&offsets, &total, sizeof(total))
            while row < rows.count and <size_t>total <= most:
                rb_names_clear(&self.names)
                for index in range(rb_fifo_size(&sources) // sizeof(source)):
                    source = (<Source *>rb_fifo_front(&sources))[index]
                    if rb_column_is_null(source.column, row):
                        continue
                    cell = rb_column_cell(source.column, row)
                    if cell.size > LARGEST_CELL:
                        raise MessageTooLarge("a filter cannot read a cell of 2 GiB or more")
                    rb_names_set(&self.names, source.name, rb_value_of(source.column.type, cell))
                self.find(scan)
                total = rb_fifo_size(&self.found) // sizeof(uint64_t)
                rb_fifo_append(&offsets, &total, sizeof(total))
                row += 1
            return contents(&offsets), contents(&self.found)
        finally:
            rb_fifo_free(&sources)
            rb_fifo_free(&offsets)
