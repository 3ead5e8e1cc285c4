"""The receiving end of a stream.

The GIL is the consumer's lock: from looking at bytes to releasing them nothing may run that could
release it.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint32_t

from c_base cimport (
    RB_EVICTED,
    RB_OK,
    RB_SYSTEM,
    rb_mailbox_bind,
    rb_region_alias,
    rb_region_ref,
    rb_region_secede,
    rb_region_unref,
)
from c_buffer cimport (
    RB_GROWS,
    RB_INPUT_STREAM,
    RB_NO_LOANS,
    RB_NUDGING,
    RB_ON_ARRIVALS,
    RB_ON_REQUESTS,
    RB_ON_SKIPS,
    RB_READS_LOANS,
    RB_SHRINKS,
    rb_alertness,
    rb_input_terms,
    rb_loan_let_go,
    rb_reader_await,
    rb_reader_close,
    rb_reader_create,
    rb_reader_destroy,
    rb_reader_read_skipped,
)
from rocketnet._core.calls cimport (
    again,
    bounded,
    check,
    check_ours,
    deadline_after,
    error_for,
    is_ours,
    next_slice,
)
from rocketnet._core.mailbox cimport Mailbox

ON_SKIPS = RB_ON_SKIPS
ON_REQUESTS = RB_ON_REQUESTS
ON_ARRIVALS = RB_ON_ARRIVALS
NUDGING = RB_NUDGING
GROWS = RB_GROWS
SHRINKS = RB_SHRINKS


@cython.final
@cython.no_gc
@cython.freelist(64)
@cython.internal
cdef class Lease:
    """Exports bytes where they lie, and keeps their loan or their place in the ring."""

    cdef Pin pin
    cdef Reader reader
    cdef rb_region *view
    cdef rb_loan *loan
    cdef uint8_t *data
    cdef Py_ssize_t size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, True, flags)

    def __dealloc__(self):
        cdef Pin *pin = &self.pin
        if pin.listed:
            (&pin.older.newer if pin.older else &self.reader.oldest)[0] = pin.newer
            (&pin.newer.older if pin.newer else &self.reader.newest)[0] = pin.older
            if not pin.older and self.reader.is_open and is_ours(self.reader):
                release(self.reader)
        if self.loan and is_ours(self.reader):
            rb_loan_let_go(self.loan)
        rb_region_unref(self.view)


@cython.no_gc
cdef class Reader(Handle):
    """Subscribes to the peer's stream `bid`. `alertness` says what its notice tells of."""

    def __init__(
        self,
        Link link not None,
        uint32_t bid,
        uint64_t size,
        rb_alertness alertness,
        unsigned sizing=0,
        bint borrows=False,
    ):
        cdef rb_input_terms terms = rb_input_terms(
            size, RB_INPUT_STREAM, sizing, RB_READS_LOANS if borrows else RB_NO_LOANS, False
        )
        check(rb_reader_create(link.conn, bid, terms, alertness, &self.reader))
        self.link = link
        self.region, self.capacity = self.reader.ring.region, size
        self.borrows = self.reader.borrows
        self.is_open = True

    def __dealloc__(self):
        rb_region_unref(self.view)
        if self.reader and is_ours(self):
            rb_reader_destroy(self.reader)

    cdef rb_status await_more(self, uint64_t deadline) noexcept:
        """Waits until bytes have arrived past `head`, or there are more `nudges`."""
        cdef uint64_t seen = self.head, nudges = self.nudges
        with nogil:
            return rb_reader_await(self.reader, seen, nudges, next_slice(deadline))

    cdef int unpin_all(self) except -1:
        """Moves what is pinned out of the ring, and leaves it at the same addresses."""
        if not rb_region_secede(self.view, self.oldest.start, self.newest.end - self.oldest.start):
            raise error_for(RB_SYSTEM)
        rb_region_unref(self.view)
        self.view = NULL
        while self.oldest:
            self.oldest.listed = False
            self.oldest = self.oldest.newer
        self.newest = NULL
        release(self)
        return 0

    cdef object pin(self, const uint8_t *data, size_t size):
        """An object with the buffer protocol over `data`, which lies in what is `unread`."""
        if self.viewed != self.region and self.oldest:
            self.unpin_all()
        if self.viewed != self.region or not self.view:
            rb_region_unref(self.view)
            self.view, self.viewed = rb_region_alias(self.region), self.region
            if not self.view:
                raise error_for(RB_SYSTEM)
        cdef Lease lease = Lease.__new__(Lease)
        cdef size_t offset = data - unread(self)
        lease.reader = self
        lease.view = rb_region_ref(self.view)
        lease.data = rb_region_at(self.view, self.position) + offset
        lease.size = size
        lease.pin = Pin(
            self.newest, NULL, self.position, self.position + offset + size, self.overhead, True
        )
        (&self.newest.newer if self.newest else &self.oldest)[0] = &lease.pin
        self.newest = &lease.pin
        return lease

    cdef object pin_loan(self, rb_loan *loan, size_t offset, size_t size):
        """The same for bytes of a loan, whose reference it takes. They keep nothing else back."""
        cdef Lease lease = Lease.__new__(Lease)
        lease.reader, lease.loan, lease.data, lease.size = self, loan, loan.bytes + offset, size
        return lease

    def read(self, size, timeout):
        """Consumes so many bytes, up to half its size. Only the thread that reads may close it."""
        cdef uint64_t length = bounded(size, "the size to read", 0, self.capacity // 2)
        cdef uint64_t deadline = deadline_after(timeout)
        check_ours(self)
        while not self.is_open or self.head - self.position < length:
            if not again(self.await_more(deadline), deadline, "more of a stream"):
                catch_up(self)
            check_ours(self)
        data = PyBytes_FromStringAndSize(<const char *>unread(self), length)
        self.position += length
        release(self)
        return data

    def bind(self, Mailbox mailbox not None, uint64_t token):
        if self.is_open:
            rb_mailbox_bind(mailbox.mailbox, &self.reader.notice, token)

    @property
    def skipped(self):
        cdef rb_status ending
        return rb_reader_read_skipped(self.reader, &ending) if is_ours(self) else 0

    @property
    def evicted(self):
        cdef rb_status ending
        rb_reader_read_skipped(self.reader, &ending)
        return ending == RB_EVICTED

    @property
    def has_ended(self):
        cdef rb_status ending
        rb_reader_read_skipped(self.reader, &ending)
        return ending != RB_OK

    def close(self):
        self.is_open = False
        rb_region_unref(self.view)
        self.view = NULL
        if is_ours(self):
            rb_reader_close(self.reader)
