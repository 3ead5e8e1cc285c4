"""A compiled filter, laid out for the core."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint8_t

from c_filter cimport (
    RB_MOST_KEYS,
    RB_MOST_RANGES,
    rb_bounds,
    rb_clause,
    rb_filter_test,
    rb_key,
    rb_value_of,
)
from c_mq cimport RB_HEADER_BOOL, RB_HEADER_FLOAT, RB_HEADER_INT, RB_HEADER_STRING, rb_bytes
from rbmq._wire.encoding cimport encode_header_name, encode_text, view_of


cdef void *zeroed(size_t count, size_t size) except NULL:
    cdef void *memory = PyMem_Calloc(count + 1, size)
    if not memory:
        raise MemoryError
    return memory


cdef rb_value value_of(object value) except *:
    cdef uint8_t truth = value is True
    cdef int64_t integer
    cdef double real
    if isinstance(value, str):
        return rb_value_of(RB_HEADER_STRING, encode_text(value))
    if isinstance(value, bytes):
        return rb_value_of(RB_HEADER_STRING, view_of(<bytes>value))
    if isinstance(value, bool):
        return rb_value_of(RB_HEADER_BOOL, rb_bytes(&truth, 1))
    if isinstance(value, int):
        integer = value
        return rb_value_of(RB_HEADER_INT, rb_bytes(<uint8_t *>&integer, 8))
    real = value
    return rb_value_of(RB_HEADER_FLOAT, rb_bytes(<uint8_t *>&real, 8))


cdef int describe_clause(rb_clause *clause, tuple keys, tuple ranges, bint suffices) except -1:
    cdef rb_key *key
    cdef rb_bounds *bounds
    for name, value in keys[:RB_MOST_KEYS]:
        key = &clause.keys[clause.key_count]
        key.name, key.value = encode_header_name(name), value_of(value)
        key.is_prefix = isinstance(value, bytes)
        clause.key_count += 1
    for name, low, high in ranges[:RB_MOST_RANGES]:
        bounds = &clause.ranges[clause.range_count]
        bounds.name, bounds.low, bounds.high = encode_header_name(name), low, high
        clause.range_count += 1
    clause.suffices = suffices
    return 0


@cython.final
cdef class Filter:
    """Takes what `compile_filter` returned, which it trusts."""

    def __cinit__(self, tuple compiled not None):
        cdef tuple steps, clauses, values
        cdef rb_filter_test *test
        cdef size_t used = 0
        self.compiled = compiled
        self.filter.start, steps, clauses = compiled
        self.filter.tests = <rb_filter_test *>zeroed(len(steps), sizeof(rb_filter_test))
        self.filter.clauses = <rb_clause *>zeroed(len(clauses), sizeof(rb_clause))
        self.values = <rb_value *>zeroed(sum([len(step[5]) for step in steps]), sizeof(rb_value))
        for step in steps:
            test = &self.filter.tests[self.filter.test_count]
            self.filter.test_count += 1
            test.operation, test.if_true, test.if_false, name, other, values = step
            test.name = encode_header_name(name)
            if other is not None:
                test.other = encode_header_name(other)
            test.values, test.value_count = self.values + used, len(values)
            for value in values:
                self.values[used] = value_of(value)
                used += 1
        for keys, ranges, suffices in clauses:
            describe_clause(&self.filter.clauses[self.filter.clause_count], keys, ranges, suffices)
            self.filter.clause_count += 1

    def __dealloc__(self):
        PyMem_Free(self.filter.tests)
        PyMem_Free(self.filter.clauses)
        PyMem_Free(self.values)
