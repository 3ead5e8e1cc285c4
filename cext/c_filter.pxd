from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from c_base cimport rb_fifo
from c_mq cimport rb_bytes, rb_header_type


cdef extern from "mq/filter/index.h" nogil:
    enum:
        RB_MOST_KEYS
        RB_MOST_RANGES

    cdef struct rb_value:
        pass

    cdef struct rb_filter_test:
        uint8_t operation "operator"
        int32_t if_true
        int32_t if_false
        rb_bytes name
        rb_bytes other
        const rb_value *values
        size_t value_count

    cdef struct rb_key:
        rb_bytes name
        rb_value value
        bint is_prefix

    cdef struct rb_bounds:
        rb_bytes name
        double low
        double high

    cdef struct rb_clause:
        rb_key *keys
        rb_bounds *ranges
        size_t key_count
        size_t range_count
        bint suffices

    cdef struct rb_filter:
        int32_t start
        rb_filter_test *tests
        rb_clause *clauses
        size_t test_count
        size_t clause_count

    cdef struct rb_name
    cdef struct rb_names:
        pass

    enum:
        RB_HOLDS

    cdef struct rb_rule:
        uint64_t id
        int32_t start

    cdef struct rb_search:
        const rb_names *names
        rb_fifo *ids
        int64_t effort

    cdef struct rb_index:
        size_t count

    rb_value rb_value_of(rb_header_type, rb_bytes)
    rb_name *rb_names_find(const rb_names *, rb_bytes)
    void rb_names_clear(rb_names *)
    void rb_names_read(rb_names *, rb_bytes headers, bint is_text)
    void rb_names_set(rb_names *, rb_name *, rb_value)
    int32_t rb_rule_try(const rb_rule *, int64_t *effort)
    void rb_rule_destroy(rb_names *, rb_rule *)
    rb_rule *rb_index_add(rb_index *, rb_names *, const rb_filter *, uint64_t id)
    void rb_index_remove(rb_index *, rb_rule *)
    void rb_index_match(const rb_index *, rb_search *)
