cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from c_base cimport rb_fifo, rb_map
from c_buffer cimport rb_want_body
from c_mq cimport rb_bytes
from c_queue cimport rb_answer
from rbmq._client.hand cimport Hand

# A job that has been sent ahead goes back once the program has been at another for this long.
cdef enum:
    SLOW = 50_000_000  # nanoseconds


@cython.final
cdef class JobHand(Hand):
    cdef object poke  # has `tend` called
    cdef uint32_t generation
    cdef public bint is_closed
    cdef rb_map held  # the ticket of each job that is received and not answered, by offset
    cdef readonly uint64_t reach  # the offset after the highest that it has received

    cdef rb_fifo answers  # those that are not known to be on disk
    cdef readonly uint64_t confirmed  # how many bytes of answers came before those
    cdef size_t sent  # of those, on this connection
    cdef rb_answer last  # an acknowledgement that the next may extend, unless its count is 0

    cdef uint64_t promised  # the count up to which it may receive without a report
    cdef double credit  # how many reports it can afford
    cdef uint64_t credited_at
    cdef bint is_wary  # its last job was a suspect

    cdef bint is_working  # the program's last call for a job got one
    cdef bint is_slow  # it has been at that one for long
    cdef bint is_busy  # it wants none until the program asks
    cdef bint is_one_of_many  # the program has one for each shard, and a `Desk` knows its pace
    cdef bint is_aside  # the program has turned to another shard, and all its answers are sent
    cdef list stirred  # the desk's hands that have been answered since they were set aside
    cdef bint is_watched  # `tend` will be called soon
    cdef uint64_t ignored_since, patience  # of a job that waits for a program that is not working

    cdef void send_answers(self, uint8_t flags, rb_want_body body, rb_bytes answers) noexcept
    cdef void finish_report(self) noexcept
    cdef void set_aside(self) noexcept
    cdef void stand_down(self) noexcept
    cdef bint has_just_sent(self) noexcept
    cdef void seal(self) noexcept
    cdef int watch(self) except -1
    cdef int hold(self, uint64_t offset, uint32_t ticket, bint is_suspect) except -1
    cdef int answer(self, rb_answer answer, bytes reason) except -1
