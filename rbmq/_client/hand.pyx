"""What a member of a group has been dealt: how much it asks for, and what it gives back."""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.stdint cimport UINT32_MAX

from c_base cimport RB_MILLISECOND, rb_now
from c_buffer cimport RB_WANT_IDLE, RB_WANT_LASTING, RB_WANT_TO_KEEP, rb_reader_want
from c_mq cimport (
    RB_DEALT,
    RB_PLACE,
    RB_REQUEST,
    RB_RETURNED,
    rb_envelope,
    rb_expires_by,
    rb_record_read,
    rb_record_size,
    rb_record_write_as,
)
from rbmq._wire.encoding cimport next_record
from rocketbufs._streams.reader cimport arrived
from rocketnet._core.calls cimport is_ours

# It asks for as many messages as it has lately received in this time.
cdef double HORIZON = 50 * RB_MILLISECOND
cdef uint64_t REPORT_INTERVAL = 10 * RB_MILLISECOND
# One that has slowed down gives its hand back if that is this many times its appetite.
cdef uint64_t EXCESS = 3


cdef class Hand:
    """The GIL is its lock, as it is the inbox's."""

    cdef uint64_t appetite(self) noexcept:
        return min(max(<uint64_t>self.recent, self.batch, <uint64_t>1), <uint64_t>UINT32_MAX)

    cdef void reckon(self) noexcept:
        """Brings the estimate of its pace up to date."""
        cdef uint64_t now = rb_now()
        cdef double part = (now - self.reported_at) / HORIZON
        self.recent *= max(0.0, 1 - part)
        self.recent += (self.received - self.reported) / max(1.0, part)
        self.reported, self.reported_at, self.unreported_bytes = self.received, now, 0
        self.due = self.received + self.appetite() // 2
        self.due_at = now + REPORT_INTERVAL

    cdef void report(self) noexcept:
        cdef uint64_t appetite = self.appetite()
        cdef uint8_t flags = RB_WANT_IDLE if self.is_idle else 0
        flags |= RB_WANT_LASTING if appetite == self.batch else 0
        flags |= RB_WANT_TO_KEEP if self.keeps else 0
        self.allowed = max(self.allowed, self.received + appetite)
        if self.inbox is not None and self.inbox.is_open and is_ours(self.inbox):
            self.send(flags, rb_want_body(appetite, self.round))

    cdef void send(self, uint8_t flags, rb_want_body body) noexcept:
        rb_reader_want(self.inbox.reader, self.received, flags, &body, sizeof(body))

    cdef void note_received(self, Inbox inbox, uint64_t size) noexcept:
        self.batch, self.is_idle = 0, False
        if self.pause >= HORIZON:  # However fast it was before, the last message took long.
            self.recent, self.reported = 0, self.received - 1
        self.reckon()
        cdef uint64_t unread = (arrived(inbox) - inbox.position) // size
        cdef uint64_t in_hand = min(unread, self.allowed - min(self.allowed, self.received))
        # Messages for it alone would overtake what it gave back. And in an outage, what it has is
        # all that it will get.
        if in_hand > EXCESS * self.appetite() and not (self.is_mixed or self.keeps):
            if inbox is self.inbox and inbox.reader.input:
                self.round += 1
                self.allowed = self.received
        self.report()

    cdef void note_batch(self, uint64_t most) noexcept:
        """A program that takes all that it finds may be able to take twice as many."""
        cdef uint64_t count = self.received - self.reported
        if not count:
            return
        self.batch, self.is_idle = min(max(2 * count, self.batch // 2), most), False
        self.reckon()
        self.report()

    cdef void note_idle(self) noexcept:
        if self.is_member and (self.received != self.reported or not self.is_idle):
            self.is_idle = True
            self.reckon()
            self.report()

    def report_on(self, Inbox inbox not None):
        """Tells a session all that it may have missed, and reports on that inbox from now on."""
        self.inbox = inbox if inbox.is_attached else None
        self.tell_last()

    def tell_last(self):
        if self.is_member:
            self.reckon()
            self.report()

    def give_back(self):
        """Has the broker take back all that the program has not received."""
        if not self.keeps:
            self.round += 1
            self.allowed = self.received
            self.tell_last()

    def keep(self):
        """Takes any number of messages, and will return them to the next broker if it has to."""
        if self.is_member and not self.keeps:
            self.keeps = True
            self.tell_last()

    def start_over(self):
        """For a new session: nothing that was dealt before is to be received."""
        self.round += self.is_member
        self.inbox, self.keeps = None, False
        self.received = self.reported = self.allowed = self.due = 0


cdef size_t count_runs(
    rb_bytes records, uint64_t most, uint32_t round, int64_t now, Run *run
) noexcept:
    """Returns the size of the next `most` messages, short of any given back, or expired `now`.

    It moves `run` past those, and sets its `passed` to how many of them were dealt.
    """
    cdef rb_record record
    cdef size_t size = 0
    cdef uint64_t dealt = 0
    while most and rb_record_read(records.data + size, records.size - size, &record):
        if record.kind == RB_DEALT and run_of(&record).round == round:
            run[0] = run_of(&record)
        elif record.kind >= RB_PLACE or (size and rb_expires_by(&record, now)):
            break
        else:
            most -= 1
            dealt += run.left > 0
            run.left -= run.left > 0
        size += record.size
    run.passed = dealt
    return size


cdef int append_returned(bytearray into, uint64_t group, const rb_record *record) except -1:
    cdef size_t wrapping = sizeof(rb_envelope) if record.kind == RB_REQUEST else 0
    cdef bytes payload = (<const char *>&record.envelope)[:wrapping]
    payload += (<const char *>record.payload.data)[:record.payload.size]
    cdef size_t used = len(into)
    cdef size_t size = rb_record_size(record.topic.size, record.headers.size, len(payload))
    PyByteArray_Resize(into, used + size + sizeof(rb_envelope))
    rb_record_write_as(
        <uint8_t *>PyByteArray_AS_STRING(into) + used,
        RB_RETURNED,
        rb_envelope(group, record.kind),
        record.topic,
        record.headers,
        rb_bytes(payload, len(payload)),
    )
    return 0


cdef bytes dealt_among(bytearray records, Run run, uint32_t round):
    """Those of that round, as records to return. `run` is the one that they start in."""
    cdef bytearray returned = bytearray()
    cdef rb_bytes rest = rb_bytes(<uint8_t *>PyByteArray_AS_STRING(records), len(records))
    cdef rb_record record
    while next_record(&rest, &record):
        if record.kind == RB_DEALT:
            run = run_of(&record)
        elif record.kind < RB_PLACE and run.left:
            run.left -= 1
            if run.round == round:
                append_returned(returned, run.group, &record)
    return bytes(returned)
