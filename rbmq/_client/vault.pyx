"""Keeps the copies of a group's backlog that the broker deposits, in case that broker dies."""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from c_mq cimport RB_DEPOSIT, RB_FORGET, rb_bytes, rb_record
from rbmq._client.hand cimport append_returned
from rbmq._client.inbox cimport pass_over
from rbmq._client.receiving cimport Receiving
from rbmq._wire.encoding cimport copy_of, next_record, view_of

from rocketbufs import ConnectionLost


@cython.final
@cython.internal
cdef class Deposit:
    cdef uint64_t group
    cdef bytes records
    cdef dict forgotten  # sizes, by offset
    cdef uint64_t left


@cython.final
cdef class Vault(Receiving):
    """Only the session's thread uses it."""

    cdef dict deposits  # by ticket, oldest first

    def __cinit__(self):
        self.deposits = {}

    def __len__(self):
        return len(self.deposits)

    cdef bint heed(self, const rb_record *note) except -1:
        cdef Deposit deposit
        cdef uint64_t size
        if note.kind == RB_DEPOSIT:
            self.deposits[note.envelope.token] = deposit = Deposit.__new__(Deposit)
            deposit.group, deposit.records = note.envelope.address, copy_of(note.payload)
            deposit.forgotten, deposit.left = {}, note.payload.size
        elif note.kind != RB_FORGET or note.payload.size != sizeof(size):
            raise ConnectionLost("the broker sent a note that is not for a vault")
        elif (deposit := self.deposits.get(note.envelope.token)) is not None:
            memcpy(&size, note.payload.data, sizeof(size))
            deposit.forgotten[note.envelope.address] = size
            deposit.left -= min(size, deposit.left)
            if not deposit.left:
                del self.deposits[note.envelope.token]
        pass_over(self.inbox, note)
        return 0

    def sort(self):
        """Takes in all that has arrived."""
        cdef rb_record record
        if self.poll(&record):
            raise ConnectionLost("the broker sent a message to a vault")

    def returns(self):
        """What it has, as records to return."""
        cdef bytearray returned = bytearray()
        cdef Deposit deposit
        cdef rb_bytes rest
        cdef rb_record record
        cdef uint64_t offset, resume_at
        for deposit in self.deposits.values():
            rest, offset, resume_at = view_of(deposit.records), 0, 0
            while next_record(&rest, &record):
                resume_at = max(resume_at, offset + <uint64_t>deposit.forgotten.get(offset, 0))
                if offset >= resume_at:
                    append_returned(returned, deposit.group, &record)
                offset += record.size
        return bytes(returned)
