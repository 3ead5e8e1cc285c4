from libc.stdint cimport uint32_t

from c_base cimport rb_status
from c_buffer cimport rb_conn
from c_mq cimport rb_log, rb_span


cdef extern from "mq/relay.h" nogil:
    cdef struct rb_relay:
        pass

    rb_status rb_relay_create(rb_conn *client, rb_conn *upstream, uint32_t bid, rb_relay **)
    void rb_relay_destroy(rb_relay *)
    rb_status rb_log_check_span(const rb_log *, rb_span)
