"""A live subscriber's urgent messages, which come in a stream of their own and go first."""

cimport cython
from libc.stdint cimport uint64_t

from c_mq cimport rb_record
from rbmq._client.receiving cimport Receiving, Sources, is_ready
from rbmq._wire.message cimport Message


@cython.final
cdef class Express(Receiving):
    """It always copies, since a view that is kept would soon fill its small buffer."""

    cdef bint gives_views

    def __init__(self, Receiving main not None):
        self._prepare(main.session, main.responder, True)
        self._gaps, self._keeps_newest = main._gaps, main._keeps_newest
        self.gives_views = not main.copies
        main.sources = Lanes(self)

    cdef Message take(self, const rb_record *record, bint in_batch=False, Message message=None):
        message = Receiving.take(self, record, True)
        if self.gives_views:
            message.data = memoryview(message.data)
        return message


@cython.final
@cython.internal
cdef class Lanes(Sources):
    cdef Express express

    def __cinit__(self, Express express not None):
        self.express = express

    cdef Receiving choose(self, Receiving main, rb_record *record, bint passes_gaps):
        cdef Express express = self.express
        if not main.readable_in:
            return None
        main.inbox.nudges = main.inbox.reader.conn.nudges  # First, so that no arrival is missed.
        if express.poll(record, passes_gaps):
            return express
        if not passes_gaps and express.readable_in and express.inbox.find(record):
            return None
        return main if is_ready(main, record) or main.poll(record, passes_gaps) else None

    cdef Receiving find_now(self, Receiving first, rb_record *record):
        return self.choose(first, record, False)

    cdef Receiving find(self, Receiving first, rb_record *record, uint64_t deadline):
        cdef Receiving source
        while (source := self.choose(first, record, True)) is None and first.readable_in:
            first.sleep(deadline, "a message")
        return source
