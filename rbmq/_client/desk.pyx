"""Merges the shards for a worker. Each has a hand of its own, and one program works for all."""

cimport cython
from libc.stdint cimport uint64_t

from c_base cimport RB_MILLISECOND, rb_coarse_now, rb_now
from c_mq cimport rb_record
from rbmq._client.answers cimport SLOW, JobHand
from rbmq._client.merge cimport Merge
from rbmq._client.receiving cimport Receiving

# A slow program has no job sent ahead, and the nearest shard would always answer it first. So it
# waits for the shard whose turn it is: for this part of its last job's time, up to the limit.
cdef uint64_t PART_TO_WAIT = 20, LONGEST_WAIT = 50 * RB_MILLISECOND


@cython.final
cdef class Desk(Merge):
    cdef list hands, stirred
    cdef JobHand last  # the hand that gave the last job
    cdef uint64_t taken_at
    cdef bint is_working  # the program's last call for a job got one
    cdef bint is_slow  # it has been at that one for long
    cdef bint are_busy  # the hands want no job until the program asks

    def __init__(self, Receiving first not None, list others not None):
        cdef Receiving reader
        cdef JobHand hand
        self.hands = [reader._hand for reader in [first, *others]]
        self.stirred = []
        for hand in self.hands:
            hand.is_one_of_many, hand.stirred = True, self.stirred
        Merge.__init__(self, first, others)

    cdef Receiving choose(self, Receiving first, rb_record *record, bint passes_gaps):
        cdef uint64_t now = rb_coarse_now()
        if self.is_working and self.is_slow:
            self.waits_until = rb_now() + min((now - self.taken_at) // PART_TO_WAIT, LONGEST_WAIT)
        self.is_working = False
        if self.are_busy:
            self.are_busy = False
            self.note_idle()
        cdef Receiving reader = Merge.choose(self, first, record, passes_gaps)
        if reader is not None:
            self.take_from(<JobHand>reader._hand, now)
        return reader

    cdef void take_from(self, JobHand hand, uint64_t now) noexcept:
        if hand is not self.last and self.last is not None:
            self.last.set_aside()
        while self.stirred:
            (<JobHand>self.stirred.pop()).set_aside()
        if self.is_slow:
            self.give_back(hand)
        hand.is_slow = self.is_slow
        self.last, self.taken_at, self.is_working, self.is_slow = hand, now, True, False

    cdef void give_back(self, JobHand spared) noexcept:
        cdef JobHand hand
        self.are_busy = True
        for hand in self.hands:
            if hand is not spared:
                hand.stand_down()

    cdef void note_idle(self) noexcept:
        cdef JobHand hand
        for hand in self.hands:
            hand.note_idle()

    def tend(self):
        """Notices that the program is at a slow job. Any shard's session may call it."""
        if self.is_working and not self.is_slow and rb_coarse_now() - self.taken_at >= SLOW:
            self.is_slow = True
            self.give_back(None)
