from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free

from c_base cimport RB_AGAIN, RB_CLOSED, RB_NEVER, RB_OK, rb_mailbox_bind, rb_status
from c_buffer cimport (
    rb_arrival,
    rb_in,
    rb_in_await_confirmed,
    rb_in_await_released,
    rb_in_close,
    rb_in_consume,
    rb_in_create,
    rb_in_destroy,
    rb_in_list,
    rb_in_pass,
    rb_in_peek,
    rb_in_poll,
    rb_in_receive,
    rb_in_set_gated,
    rb_in_splice,
    rb_in_subscribe,
    rb_in_unsubscribe,
)
from c_net cimport RB_MAX_BUFFER_SIZE
from rocketbufs._producer cimport Producer
from rocketbufs._segment cimport Segment, new_segment
from rocketnet._core.calls cimport (
    Handle,
    again,
    as_bid,
    bounded,
    check,
    check_ours,
    deadline_after,
    is_ours,
    next_slice,
)
from rocketnet._core.link cimport Link
from rocketnet._core.mailbox cimport Mailbox

from rocketnet import Closed

ctypedef rb_status (*awaiting)(rb_in *, uint32_t, uint64_t) noexcept nogil


cdef Segment segment_of(rb_arrival arrival):
    cdef Segment segment = new_segment()
    segment.ring = arrival.ring
    segment.bid = arrival.bid
    segment.start = arrival.start
    segment.size = arrival.size
    return segment


cdef class Consumer(Handle):
    """The calls of `RIn` that run for each segment, and its handle on the core."""

    cdef rb_in *handle

    def __dealloc__(self):
        if self.handle and is_ours(self):
            rb_in_destroy(self.handle)

    cdef inline rb_in *core(self) except NULL:
        check_ours(self)
        if not self.handle:
            raise Closed("the RIn has no connection")
        return self.handle

    cdef rb_status take(self, rb_arrival *arrival, uint64_t deadline) except *:
        cdef rb_in *core = self.core()
        cdef rb_status status = rb_in_poll(core, False, arrival)
        while status == RB_AGAIN:
            with nogil:
                status = rb_in_receive(core, next_slice(deadline), arrival)
            if status == RB_AGAIN:
                again(status, deadline, "a segment")
                check_ours(self)
        return status

    def receive(self, timeout=None):
        """The next arrival, as `(bid, segment)`. An empty segment means that the buffer closed."""
        cdef rb_arrival arrival
        check(self.take(&arrival, deadline_after(timeout)))
        return arrival.bid, segment_of(arrival)

    def __iter__(self):
        return self

    def __next__(self):
        cdef rb_arrival arrival
        cdef rb_status status = self.take(&arrival, RB_NEVER)
        if status == RB_CLOSED:
            raise StopIteration
        check(status)
        return arrival.bid, segment_of(arrival)

    def get_buf_ref(self, bid):
        """One segment over all that has arrived and is not yet consumed."""
        cdef rb_arrival arrival
        check(rb_in_peek(self.core(), as_bid(bid), &arrival))
        return segment_of(arrival)

    def data_consumed(self, bid, size):
        """Free the oldest `size` bytes of the buffer, and return credit for them."""
        cdef uint64_t length = bounded(size, "the size to consume", 0, RB_NEVER)
        check(rb_in_consume(self.core(), as_bid(bid), length))

    def buffers(self):
        """The ids of the buffers that are subscribed."""
        cdef size_t count
        cdef uint32_t *bids = rb_in_list(self.core(), &count)
        try:
            return sorted([bid for bid in bids[:count]])
        finally:
            free(bids)

    def unsubscribe(self, bid):
        """End the subscription, and drop what has arrived and is not consumed."""
        check(rb_in_unsubscribe(self.core(), as_bid(bid)))
        self.wait(rb_in_await_released, bid, RB_NEVER)

    cdef int wait(self, awaiting function, uint32_t bid, uint64_t deadline) except -1:
        cdef rb_status status = RB_AGAIN
        cdef rb_in *core
        while status != RB_OK:
            core = self.core()
            with nogil:
                status = function(core, bid, next_slice(deadline))
            again(status, deadline, "an ROut to take the subscription; has it called add_conn?")
        return 0

    def _open(self, Link link not None):
        self.handle = rb_in_create(link.conn)

    def _subscribe(self, bid, size, bint grows, timeout):
        cdef uint32_t buffer = as_bid(bid)
        cdef uint64_t capacity = bounded(size, "a buffer's size", 1, RB_MAX_BUFFER_SIZE)
        cdef uint64_t deadline = deadline_after(timeout)
        self.wait(rb_in_await_released, buffer, deadline)
        check(rb_in_subscribe(self.core(), buffer, capacity, grows))
        try:
            self.wait(rb_in_await_confirmed, buffer, deadline)
        except BaseException:
            rb_in_unsubscribe(self.core(), buffer)
            raise

    def _splice(self, bid, Producer producer not None, bint lossy):
        check_ours(producer)
        check(rb_in_splice(self.core(), as_bid(bid), producer.out, lossy))

    def _bind(self, Mailbox mailbox not None, uint64_t token):
        rb_mailbox_bind(mailbox.mailbox, &self.core().notice, token)

    def _set_gated(self, bint gated):
        rb_in_set_gated(self.core(), gated)

    def _poll(self):
        """The next arrival for the callback, or None."""
        cdef rb_arrival arrival
        cdef rb_status status = rb_in_poll(self.core(), True, &arrival)
        if status == RB_AGAIN:
            return None
        check(status)
        return arrival.bid, segment_of(arrival)

    def _pass(self, uint32_t bid):
        rb_in_pass(self.core(), bid)

    def _stop(self, str fault):
        cdef bytes text = None if fault is None else fault.encode()
        if self.handle and is_ours(self):
            rb_in_close(self.handle, <const char *>NULL if text is None else <const char *>text)
