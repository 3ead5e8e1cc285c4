"""The calls of a worker that run for each job."""

from libc.stdint cimport uint32_t, uint64_t

from c_mq cimport rb_record
from c_queue cimport RB_ATTEMPT_MASK
from rbmq._client.answers cimport JobHand
from rbmq._client.hand cimport is_report_due
from rbmq._client.inbox cimport Inbox
from rbmq._client.job cimport Job
from rbmq._client.receiving cimport Receiving
from rbmq._wire.message cimport Message

from rbmq._wire.errors import LogError


cdef inline uint32_t portion_of(Working self) noexcept:
    """If the next job is a suspect, how many may be received with it, and otherwise 0."""
    return self.run.group >> 32


cdef class Working(Receiving):
    cdef readonly JobHand _jobs

    cdef Message take(self, const rb_record *record, bint in_batch=False, Message message=None):
        cdef JobHand hand = self._jobs
        cdef Inbox inbox = self.inbox
        cdef Job job = Job.__new__(Job)
        job.hand, job.ticket = hand, <uint32_t>self.run.group
        job.attempt = job.ticket & RB_ATTEMPT_MASK
        Receiving.take(self, record, True, job)
        hand.hold(job.place, job.ticket, portion_of(self))
        if not in_batch and (hand.received > hand.promised or hand.is_wary or is_report_due(hand)):
            hand.note_received(inbox, record.size)
            hand.finish_report()
        hand.watch()
        return job

    cdef int pass_message(self, const rb_record *record) except -1:
        self.take(record).ack()
        return 0

    def receive_many(self, max_messages=None, *, timeout=None):
        """Wait for one job, then take those that have arrived, as a list. All are of one shard."""
        return Receiving.receive_many(self, max_messages, timeout=timeout)

    cdef list take_many(self, list jobs, rb_record *record, uint64_t most):
        cdef uint32_t portion = portion_of(self)
        cdef uint64_t left = min(most, portion) if portion else most
        while True:
            jobs.append(self.take(record, True))
            left -= 1
            if not (left and self.has_next(record) and portion_of(self) == portion):
                self._hand.note_batch(most)
                self._jobs.finish_report()
                return jobs

    cdef bint has_next(self, rb_record *record) except -1:
        try:
            return self.poll(record, False)
        except LogError:  # The program will hear of that at its next call.
            return False

    def _prepare_to_work(self, session):
        self._prepare(session, None, True)
        self._hand = self._jobs = JobHand(session.poke)

    def _drop_given_back(self):
        cdef rb_record record
        self.has_next(&record)

    def _work_on(self, Inbox inbox not None):
        """Goes on with a new connection. What the last one sent ahead is dealt again."""
        self._jobs.claim_on(inbox)
        self._replace_inbox(inbox)
        self.run.left = 0
