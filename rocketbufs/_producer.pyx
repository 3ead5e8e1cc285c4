from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memcpy

from c_base cimport RB_AGAIN, RB_NEVER, RB_OK, rb_mailbox_bind, rb_status
from c_buffer cimport (
    rb_out_add_conn,
    rb_out_await_subscribers,
    rb_out_claim,
    rb_out_close,
    rb_out_close_buffer,
    rb_out_create,
    rb_out_create_buffer,
    rb_out_deliver,
    rb_out_destroy,
    rb_out_report_delivery,
    rb_out_tidy,
    rb_ring_at,
    rb_ring_head,
)
from c_net cimport RB_MAX_BUFFER_SIZE
from rocketbufs._segment cimport new_segment
from rocketnet._core.calls cimport (
    again,
    as_bid,
    bounded,
    caller,
    check,
    check_ours,
    deadline_after,
    failure,
    first_slice,
    is_ours,
    next_slice,
)
from rocketnet._core.link cimport Link
from rocketnet._core.mailbox cimport Mailbox
from rocketnet._core.pointers cimport refuse_pointers

from collections import defaultdict, deque

from rocketnet import BufferFull
from rocketnet._core import Timeout, UsageError


cdef class Producer(Handle):
    """The calls of `ROut` that run for each segment, and its handle on the core."""

    def __cinit__(self):
        self.out = rb_out_create()

    def __dealloc__(self):
        if is_ours(self):
            rb_out_destroy(self.out)

    cdef Segment claim(self, uint32_t bid, object size, object timeout):
        cdef uint64_t length = bounded(size, "a segment's size", 1, RB_NEVER)
        cdef uint64_t deadline = deadline_after(timeout)
        cdef Segment segment = new_segment()
        check_ours(self)
        cdef uint64_t claimant = caller()
        cdef rb_status status = rb_out_claim(
            self.out, bid, length, claimant, first_slice(deadline), &segment.ring
        )
        while status != RB_OK:
            again(status, deadline, "room in the buffer: a subscriber is not consuming")
            check_ours(self)
            with nogil:
                status = rb_out_claim(
                    self.out, bid, length, claimant, next_slice(deadline), &segment.ring
                )
        segment.bid = bid
        segment.start = rb_ring_head(segment.ring)
        segment.size = length
        segment.out = self.out
        segment.owner = self
        return segment

    cdef int queue(self, Segment segment, uint64_t size, object context) except -1:
        segment.out = NULL
        segment.owner = None
        entry = None if self.in_transit is None else (segment, context)
        line = None if entry is None else self.in_transit[segment.bid]
        check(rb_out_deliver(self.out, segment.bid, segment.ring, size))
        # Nothing here lets go of the GIL, so the news of the delivery finds the entry.
        if entry is not None:
            line.append(entry)
        return 0

    def get_output_segment(self, bid, size, blocking=True, *, timeout=None):
        """Claim `size` bytes to write into. Dropping the segment gives the claim up."""
        if blocking:
            return self.claim(as_bid(bid), size, timeout)
        try:
            return self.claim(as_bid(bid), size, 0)
        except Timeout:
            raise BufferFull(
                f"buffer {bid} has no room for {size} bytes; try again, or pass blocking=True"
            ) from None

    def deliver(self, Segment segment not None, size=None, ctx=None):
        """Queue a claimed segment, or its first `size` bytes, for the current subscribers."""
        cdef uint64_t length = segment.size
        if size is not None:
            length = bounded(size, "the size to deliver", 1, segment.size)
        check_ours(self)
        if segment.out != self.out:
            raise UsageError(
                "this segment was delivered already, or was not claimed from this ROut; "
                "call get_output_segment for each delivery"
            )
        self.queue(segment, length, ctx)

    def write(self, bid, data, *, timeout=None):
        """Claim a segment, copy `data` into it, and deliver it."""
        cdef Py_buffer view
        cdef Segment segment
        refuse_pointers(data)
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            segment = self.claim(as_bid(bid), view.len, timeout)
            memcpy(rb_ring_at(segment.ring, segment.start), view.buf, view.len)
            self.queue(segment, view.len, None)
        finally:
            PyBuffer_Release(&view)

    def close_buffer(self, bid):
        """Deliver what is queued, then hand each subscriber one empty segment."""
        check_ours(self)
        check(rb_out_close_buffer(self.out, as_bid(bid)))

    def wait_for_subscribers(self, bid, count=1, *, timeout=None):
        """Wait until the buffer has at least `count` subscribers."""
        cdef uint32_t buffer = as_bid(bid)
        cdef uint64_t least = bounded(count, "count", 0, RB_NEVER)
        cdef uint64_t deadline = deadline_after(timeout)
        cdef rb_status status = RB_AGAIN
        while status != RB_OK:
            check_ours(self)
            with nogil:
                status = rb_out_await_subscribers(self.out, buffer, least, next_slice(deadline))
            again(status, deadline, f"{count} subscriber(s) to buffer {bid}")

    def _create_buffer(self, bid, size, bint lossy):
        cdef uint64_t capacity = bounded(size, "a buffer's size", 1, RB_MAX_BUFFER_SIZE)
        check_ours(self)
        check(rb_out_create_buffer(self.out, as_bid(bid), capacity, lossy))

    def _add_link(self, Link link not None):
        check_ours(self)
        check(rb_out_add_conn(self.out, link.conn))

    def _bind(self, Mailbox mailbox not None, uint64_t token):
        rb_mailbox_bind(mailbox.mailbox, &self.out.notice, token)

    def _track_deliveries(self):
        check_ours(self)
        if self.in_transit is None:
            self.in_transit = defaultdict(deque)
        rb_out_report_delivery(self.out)

    def _take_delivered(self):
        """The contexts of the segments that have gone to every subscriber since the last call."""
        contexts = []
        for line in list((self.in_transit or {}).values()):
            while line and not line[0][0].intact:
                contexts.append(line.popleft()[1])
        return contexts

    def _tidy(self):
        """Frees what has drained. Returns how many splices run, and why one ended badly or None."""
        cdef size_t feeds
        fault = None if rb_out_tidy(self.out, &feeds) == RB_OK else failure()
        return feeds, fault

    def _stop(self):
        if is_ours(self):
            rb_out_close(self.out)
