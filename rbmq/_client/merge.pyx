"""Lets the readers of a log's shards take turns in the receiving calls of one client."""

from c_base cimport (
    RB_AGAIN,
    RB_MILLISECOND,
    RB_OK,
    rb_coarse_now,
    rb_mailbox_bind,
    rb_mailbox_take,
    rb_now,
    rb_status,
)
from rbmq._client.receiving cimport is_ready
from rocketnet._core.calls cimport again, check_ours, has_time, is_ours, next_slice


cdef extern from "net/link.h" nogil:
    void rb_lock()
    rb_status rb_leave(rb_status)
    void rb_links_end_bursts()


# A turn ends with the first of these, so neither a fast program nor a slow one starves a shard.
cdef size_t MOST_IN_TURN = 256
cdef uint64_t LONGEST_TURN = 10 * RB_MILLISECOND


cdef inline void pass_turn(Merge self) noexcept:
    self.turn = 0 if self.turn == <size_t>len(self.others) else self.turn + 1
    self.taken = 0


cdef class Merge(Sources):
    """The turn stays with a shard that raises, so a program never reads on without it."""

    def __init__(self, Receiving first not None, list others not None):
        cdef Receiving reader
        self.others, self.news = others, Mailbox()
        for reader in [first, *others]:
            reader.news = reader.session.news = self.news
            reader.inbox.bind(self.news, 0)
        first.sources = self

    cdef Receiving reader_of(self, Receiving first, size_t shard):
        return <Receiving>self.others[shard - 1] if shard else first

    cdef Receiving choose(self, Receiving first, rb_record *record, bint passes_gaps):
        """The reader that has the next record, or None if none has one now."""
        cdef Receiving reader
        cdef size_t untried = len(self.others) + 1
        cdef uint64_t now = rb_coarse_now()
        check_ours(first)
        if self.taken and (self.taken >= MOST_IN_TURN or now >= self.turn_ends):
            pass_turn(self)
        if self.waits_until and rb_now() >= self.waits_until:
            self.waits_until = 0
        while untried:
            reader = self.reader_of(first, self.turn)
            if is_ready(reader, record) or reader.poll(record, passes_gaps):
                if not self.taken:
                    self.turn_ends, self.waits_until = now + LONGEST_TURN, 0
                self.taken += 1
                return reader
            if reader.readable_in:
                if reader.session.fault is not None:
                    reader.session.check_open()
                if self.waits_until or (not passes_gaps and reader.inbox.find(record)):
                    break
            # A gap's callback may have received, and so have moved the turn past unasked shards.
            untried = untried - 1 if reader.shard == self.turn else len(self.others) + 1
            pass_turn(self)
        return None

    cdef Receiving find_now(self, Receiving first, rb_record *record):
        return self.choose(first, record, False)

    cdef Receiving find(self, Receiving first, rb_record *record, uint64_t deadline):
        cdef Receiving reader
        try:
            while True:
                reader = self.choose(first, record, True)
                if reader is not None or not is_any_readable(first, self.others):
                    return reader
                self.sleep(deadline)
        finally:
            # This thread may have taken the news of more than it receives.
            if self.sleepers and is_ours(first):
                rb_mailbox_bind(self.news.mailbox, &self.news.own, 0)

    cdef void end_turn(self) noexcept:
        self.taken = MOST_IN_TURN

    cdef void note_idle(self) noexcept:
        pass

    cdef int sleep(self, uint64_t deadline) except -1:
        cdef uint64_t token, until = min(deadline, self.waits_until or deadline)
        cdef rb_status status = RB_AGAIN
        cdef size_t more = len(self.others)
        self.note_idle()
        # A call that does not wait leaves the news to the event loop, which wakes all its tasks.
        if deadline:
            self.sleepers += 1
            with nogil:
                rb_lock()
                rb_links_end_bursts()
                rb_leave(RB_OK)
                status = rb_mailbox_take(self.news.mailbox, next_slice(until), &token)
                while status == RB_OK and more:  # One look at the shards does for all the news.
                    more = 0 if rb_mailbox_take(self.news.mailbox, 0, &token) else more - 1
        try:
            if status == RB_AGAIN and until < deadline:
                has_time(until)
            elif status == RB_AGAIN:
                again(status, deadline, "a message")
        finally:
            self.sleepers -= deadline != 0
        return 0

    @property
    def looks_again_in(self):
        """The seconds after which a receiving call may succeed without news, or None."""
        if not self.waits_until:
            return None
        return 0.001 + (self.waits_until - min(self.waits_until, rb_now())) / 1e9


cdef bint is_any_readable(Receiving first, list others) noexcept:
    cdef Receiving reader
    for reader in others:
        if reader.readable_in:
            return True
    return first.readable_in != 0
