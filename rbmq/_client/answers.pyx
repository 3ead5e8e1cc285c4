"""A worker's hand: which jobs its program has, and what that has answered."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from c_base cimport (
    RB_MILLISECOND,
    RB_SECOND,
    rb_coarse_now,
    rb_fifo_append,
    rb_fifo_drop,
    rb_fifo_free,
    rb_fifo_front,
    rb_fifo_size,
    rb_generation,
    rb_map_free,
    rb_map_get,
    rb_map_put,
    rb_map_remove,
    rb_now,
)
from c_buffer cimport RB_WANT_BUSY, rb_reader_finish_sending, rb_reader_want
from c_net cimport RB_MAX_BODY
from c_queue cimport RB_ACK, RB_HOLD, RB_MOST_ANSWERED, rb_answer_read, rb_leeway
from rbmq._client.inbox cimport Inbox
from rocketnet._core.calls cimport refuse_child

from rocketbufs import Closed

# If the broker hears of each job before the program does, it knows which one has killed a worker.
# That takes a system call, so it is done as far as this rate and burst allow.
cdef double REPORT_EVERY = 0.5 * RB_MILLISECOND
cdef double BURST = 4096
cdef rb_leeway LEEWAY = 1024
cdef uint64_t MOST_PATIENCE = 2 * RB_SECOND
cdef double TICK = 0.01, IDLE_TICK = 0.25


cdef inline rb_bytes contents(const rb_fifo *fifo, size_t start) noexcept:
    return rb_bytes(<const uint8_t *>rb_fifo_front(fifo) + start, rb_fifo_size(fifo) - start)


cdef inline bint extends(const rb_answer *last, const rb_answer *answer) noexcept:
    return (
        answer.offset == last.offset + last.count
        and answer.ticket == last.ticket
        and 0 < last.count < RB_MOST_ANSWERED
    )


@cython.final
cdef class JobHand(Hand):
    def __cinit__(self, poke):
        self.poke, self.generation = poke, rb_generation
        self.is_member, self.credit, self.patience = True, BURST, SLOW

    def __dealloc__(self):
        rb_map_free(&self.held)
        rb_fifo_free(&self.answers)

    cdef void send(self, uint8_t flags, rb_want_body body) noexcept:
        cdef uint64_t now = rb_now()
        cdef double earned = (now - self.credited_at) / REPORT_EVERY
        self.credit, self.credited_at = max(0.0, min(BURST, self.credit + earned) - 1), now
        self.promised = self.received + (0 if self.credit >= 1 or self.is_wary else LEEWAY)
        self.seal()
        flags |= RB_WANT_BUSY if self.is_busy else 0
        self.send_answers(flags, body, contents(&self.answers, self.sent))
        self.sent = rb_fifo_size(&self.answers)

    cdef void send_answers(self, uint8_t flags, rb_want_body body, rb_bytes answers) noexcept:
        """In as many frames as it takes, and at least one."""
        cdef uint8_t frame[RB_MAX_BODY]
        cdef rb_leeway leeway = self.promised - self.received
        cdef size_t start = sizeof(body) + sizeof(leeway), size
        cdef rb_bytes rest, reason
        cdef rb_answer answer
        memcpy(frame, &body, sizeof(body))
        memcpy(frame + sizeof(body), &leeway, sizeof(leeway))
        while True:
            rest, size = answers, 0
            while not rb_answer_read(&rest, &answer, &reason):
                if start + answers.size - rest.size > RB_MAX_BODY:
                    break
                size = answers.size - rest.size
            if size:
                memcpy(frame + start, answers.data, size)
            rb_reader_want(self.inbox.reader, self.received, flags, frame, start + size)
            answers = rb_bytes(answers.data + size, answers.size - size)
            if not (size and answers.size):
                return

    cdef void note_idle(self) noexcept:
        self.is_working = self.is_busy = False
        self.is_idle &= not (self.last.count or self.sent < rb_fifo_size(&self.answers))
        Hand.note_idle(self)

    cdef void finish_report(self) noexcept:
        """Before the program gets the jobs that it has reported, since they may kill it."""
        if self.inbox is not None and self.inbox.is_open:
            rb_reader_finish_sending(self.inbox.reader)

    cdef void set_aside(self) noexcept:
        """The program turns to another shard. If a job there kills it, none here is to blame."""
        self.is_working, self.is_aside = False, True
        if self.last.count or self.sent < rb_fifo_size(&self.answers) or (
            self.received != self.reported
        ):
            self.reckon()
            self.report()
        self.finish_report()

    cdef void stand_down(self) noexcept:
        """Gives back what was sent ahead, and wants no more until the program asks."""
        self.is_busy, self.is_idle = True, False
        self.round += 1
        self.allowed = self.received
        self.reckon()
        self.report()

    cdef bint has_just_sent(self) noexcept:
        return rb_now() - self.credited_at < REPORT_EVERY

    cdef void seal(self) noexcept:
        if self.last.count:
            rb_fifo_append(&self.answers, &self.last, sizeof(self.last))
        self.last.count = 0

    cdef int watch(self) except -1:
        if not self.is_watched:
            self.is_watched = True
            self.poke()
        return 0

    cdef int hold(self, uint64_t offset, uint32_t ticket, bint is_suspect) except -1:
        rb_map_put(&self.held, offset, <void *><uintptr_t>ticket)
        self.reach = max(self.reach, offset + 1)
        self.is_wary, self.is_aside = is_suspect, False
        self.is_working, self.is_busy, self.is_slow, self.is_idle = True, self.is_slow, False, False
        self.ignored_since, self.patience = 0, SLOW
        return 0

    cdef int answer(self, rb_answer answer, bytes reason) except -1:
        if self.generation != rb_generation:
            refuse_child()
        if self.is_closed:
            raise Closed("the worker is closed, and has given its unanswered jobs to others")
        if <uintptr_t>rb_map_get(&self.held, answer.offset) == answer.ticket:
            rb_map_remove(&self.held, answer.offset)
        if answer.verdict == RB_ACK and extends(&self.last, &answer):
            self.last.count += 1
        elif answer.verdict == RB_ACK:
            self.seal()
            self.last = answer
        else:
            self.seal()
            answer.reason_size = len(reason)
            rb_fifo_append(&self.answers, &answer, sizeof(answer))
            rb_fifo_append(&self.answers, <const char *>reason, answer.reason_size)
        if self.is_aside:
            self.is_aside = False
            self.stirred.append(self)
        # The other half is kept for telling what it receives. A frame for each job of a batch
        # would fill the socket, and hold up the next report.
        if self.credit > BURST / 2 and not (self.held.count and self.has_just_sent()):
            self.report()
        return self.watch()

    def end(self):
        """What `confirmed` has to reach for all the answers so far to be on disk."""
        self.seal()
        return self.confirmed + rb_fifo_size(&self.answers)

    def confirm(self, uint64_t end):
        """`end` is from before a report on this connection."""
        cdef size_t size = end - self.confirmed
        rb_fifo_drop(&self.answers, size)
        self.sent -= min(self.sent, size)
        self.confirmed = end

    def claim_on(self, Inbox inbox not None):
        """Starts over on a new connection, and tells it what the program has, and has answered."""
        cdef rb_fifo claims
        cdef rb_answer claim = rb_answer(0, 0, 0, 1, 0, RB_HOLD)
        cdef size_t index
        self.start_over()
        self.inbox, self.sent, self.promised = inbox, 0, 0
        self.tell_last()
        memset(&claims, 0, sizeof(claims))
        for index in range(self.held.capacity):
            claim.offset = self.held.slots[index].key
            claim.ticket = <uintptr_t>self.held.slots[index].value
            if claim.ticket:
                rb_fifo_append(&claims, &claim, sizeof(claim))
        if rb_fifo_size(&claims):
            self.send_answers(0, rb_want_body(1, self.round), contents(&claims, 0))
        rb_fifo_free(&claims)
        self.is_idle = False  # so that a program that is waiting says so again
        self.report()

    def tend(self):
        """Does what a program that is busy, or absent, cannot. Returns how soon to do it again."""
        cdef uint64_t now = rb_coarse_now()
        cdef bint is_quiet = now - self.taken_at >= SLOW
        if self.is_working and is_quiet and not (self.is_slow or self.is_one_of_many):
            self.is_slow = self.is_busy = True
            self.give_back()
        elif self.is_working or self.inbox is None or not self.inbox.unread_size:
            self.ignored_since = 0
        elif not self.ignored_since:
            self.ignored_since = now
        elif now - self.ignored_since >= self.patience:
            # It may only be polling, so it gets the job again unless another worker is waiting.
            self.ignored_since, self.patience = 0, min(2 * self.patience, MOST_PATIENCE)
            self.is_idle = False
            self.give_back()
        if self.end() > self.confirmed + self.sent or self.received != self.reported:
            self.tell_last()
        self.is_watched = not is_quiet or (self.is_one_of_many and self.ignored_since != 0)
        return TICK if self.is_watched else IDLE_TICK
