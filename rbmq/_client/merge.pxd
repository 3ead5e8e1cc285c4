from libc.stdint cimport uint64_t

from c_mq cimport rb_record
from rbmq._client.receiving cimport Receiving, Sources
from rocketnet._core.mailbox cimport Mailbox


cdef class Merge(Sources):
    cdef list others  # the readers of shard 1 and up. That of shard 0 owns this.
    cdef readonly Mailbox news  # of arrivals on any shard, and of any change in a session
    cdef size_t sleepers
    cdef size_t turn  # the shard that is asked first
    cdef size_t taken  # in this turn
    cdef uint64_t turn_ends
    cdef uint64_t waits_until  # unless it is 0, no other shard is asked before this

    cdef Receiving reader_of(self, Receiving first, size_t shard)
    cdef Receiving choose(self, Receiving first, rb_record *record, bint passes_gaps)
    cdef int sleep(self, uint64_t deadline) except -1
    cdef void note_idle(self) noexcept
