cimport cython
from libc.math cimport ceil

from c_mq cimport RB_PLAIN, rb_after_handling, rb_bytes, rb_record, rb_record_read
from c_queue cimport RB_ACK, RB_MOST_REASON, RB_REJECT, RB_RETRY, rb_answer
from rbmq._wire.encoding cimport copy_of, decode_text, view_of

import traceback

from rbmq._wire import protocol
from rocketbufs import Closed, ConnectionLost
from rocketnet._core import UsageError

cdef double LONGEST_BACKOFF = 60


cdef double backoff(uint32_t attempt) noexcept:
    return min(2.0 ** (min(attempt, 10) - 1.0), LONGEST_BACKOFF)


cdef bytes shortened(str reason):
    cdef bytes text = reason[:RB_MOST_REASON].encode(errors="replace")
    return text[:RB_MOST_REASON].decode(errors="ignore").encode()


@cython.final
@cython.no_gc
cdef class Job(Message):
    """A message for a worker to answer. `attempt` counts from 1, and a dead one has a `reason`.

    Only the first answer counts. None waits, and any thread may give it. In a `with` block, it is
    acknowledged at the end, or retried if an exception ends the block. A copy cannot answer.
    """

    def __init__(self, topic, data, headers=None):
        Message.__init__(self, topic, data, headers)
        self.attempt = 1

    cdef int answer(self, rb_verdict verdict, uint32_t delay, bytes reason) except -1:
        """`delay` is in milliseconds."""
        if self.hand is None:
            raise UsageError(
                f"this job on {self.topic!r} is a copy, is dead, or was made by the program; "
                "answer through the one that the worker received"
            )
        if not self.is_answered:
            self.hand.answer(rb_answer(self.place, self.ticket, delay, 1, 0, verdict), reason)
        self.is_answered = True
        return 0

    def ack(self):
        """It is done."""
        self.answer(RB_ACK, 0, None)

    def retry(self, delay=None):
        """Have it tried again after `delay` seconds: by default 1, doubling up to 60.

        After its last attempt, it is dead instead.
        """
        cdef double seconds = backoff(self.attempt) if delay is None else delay
        if not 0 <= seconds <= protocol.LONGEST_DELAY:
            raise UsageError(f"delay is None or seconds from 0 up to 30 days, not {delay!r}")
        self.answer(RB_RETRY, <uint32_t>ceil(seconds * 1000), b"its last attempt asked for a retry")

    def reject(self, reason=""):
        """It can never be done, and is dead at once. The first 1,000 bytes of `reason` are kept."""
        if not isinstance(reason, str):
            raise TypeError(f"reason is a str, not {type(reason).__name__}")
        self.answer(RB_REJECT, 0, shortened(str(reason)))

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if kind is None:
            self.answer(RB_ACK, 0, None)
            return
        reason = "".join(traceback.format_exception_only(kind, error)).strip()
        try:
            self.answer(RB_RETRY, <uint32_t>(backoff(self.attempt) * 1000), shortened(reason))
        except (Closed, UsageError):  # The program's own exception says more.
            pass

    def __reduce__(self):
        kind, arguments, state = Message.__reduce__(self)
        return kind, arguments, (state, self.attempt, self.reason)

    def __setstate__(self, state):
        Message.__setstate__(self, state[0])
        self.attempt, self.reason = state[1:]

    def __repr__(self):
        parts = Message.__repr__(self).removeprefix("Message")[:-1]
        reason = "" if self.reason is None else f", reason={self.reason!r}"
        return f"Job{parts}, attempt={self.attempt}{reason})"


def dead_job(grave, shard):
    cdef rb_bytes stored = view_of(grave.record)
    cdef rb_record record
    if not rb_record_read(stored.data, stored.size, &record) or record.kind != RB_PLAIN:
        raise ConnectionLost("the broker sent a dead job that is malformed")
    cdef Job job = Job.__new__(Job)
    job.topic, job.data = decode_text(record.topic), copy_of(record.payload)
    job.stored_headers, job.is_made = copy_of(rb_after_handling(record.headers)), True
    job.shard_number, job.place, job.time = shard, grave.offset, grave.time
    job.attempt, job.reason = grave.attempt, grave.reason
    return job
