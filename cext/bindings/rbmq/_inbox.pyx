"""The records that one connection has brought.

The GIL is the consumer's lock: from finding a record to consuming it nothing runs that could
release it.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy

from c_base cimport (
    RB_EVICTED,
    RB_SYSTEM,
    rb_mailbox_bind,
    rb_region_alias,
    rb_region_at,
    rb_region_ref,
    rb_region_secede,
    rb_region_unref,
    rb_status,
)
from c_buffer cimport (
    rb_reader_close,
    rb_reader_create,
    rb_reader_destroy,
    rb_reader_read_skipped,
    rb_ring_head,
)
from c_mq cimport rb_largest_record
from c_net cimport RB_MAX_BUFFER_SIZE
from rocketnet._calls cimport check, error_for, is_ours
from rocketnet._mailbox cimport Mailbox

from rocketnet._errors import BufferFull, ConnectionLost


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Lease:
    """Exports a payload where it lies, and keeps its place in the ring for as long as it lives."""

    cdef Pin pin
    cdef Inbox inbox
    cdef rb_region *view
    cdef uint8_t *data
    cdef Py_ssize_t size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, True, flags)

    def __dealloc__(self):
        cdef Pin *pin = &self.pin
        if pin.listed:
            (&pin.older.newer if pin.older else &self.inbox.oldest)[0] = pin.newer
            (&pin.newer.older if pin.newer else &self.inbox.newest)[0] = pin.older
            if not pin.older and self.inbox.is_open and is_ours(self.inbox):
                release(self.inbox)
        rb_region_unref(self.view)


@cython.final
@cython.no_gc
cdef class Inbox(Handle):
    """Subscribes to the broker's stream `bid`. With `eager`, its notice says when that is full."""

    def __cinit__(self, Link link not None, uint32_t bid, uint64_t size, bint skips, bint eager):
        check(rb_reader_create(link.conn, bid, size, eager, &self.reader))
        self.link = link
        self.capacity = size
        self.max_payload = RB_MAX_BUFFER_SIZE
        self.skips = skips
        self.is_open = True

    def __dealloc__(self):
        rb_region_unref(self.view)
        if self.reader and is_ours(self):
            rb_reader_destroy(self.reader)

    cdef bint find(self, rb_record *record) except -1:
        """Whether the next record has arrived. It may lie in `large`."""
        self.head = rb_ring_head(self.reader.ring)
        if self.large is not None:
            return self.assemble(record)
        if is_next(self, record):
            return True
        if record.size > rb_largest_record(self.max_payload):
            raise ConnectionLost("the broker sent a record that is larger than its own limit")
        cdef uint64_t pinned = self.position - self.oldest.start if self.oldest else 0
        cdef uint64_t wanted = self.capacity // 4 if self.skips else record.size
        # Keeping the last message while asking for the next must work, whatever their sizes.
        if pinned and pinned + record.size > self.capacity and record.size > self.capacity // 2:
            self.unpin_all()
        elif pinned and pinned + wanted > self.capacity:
            # Notes are not the program's doing.
            if pinned - (self.noted - self.oldest.noted) > most_pinned(self):
                raise BufferFull(
                    "the buffer is full up to a message that was received with copy=False and is "
                    "still in use; drop it and all that was made from its data, or copy what is to "
                    "be kept"
                )
            self.unpin_all()
        if record.size <= self.capacity:
            return False
        self.large = PyBytes_FromStringAndSize(NULL, record.size)
        self.filled = 0
        return self.assemble(record)

    cdef bint assemble(self, rb_record *record) except -1:
        cdef char *whole = PyBytes_AS_STRING(self.large)
        cdef size_t size = min(self.head - self.position, len(self.large) - self.filled)
        memcpy(whole + self.filled, rb_ring_at(self.reader.ring, self.position), size)
        self.filled += size
        self.position += size
        self.head = self.position  # so that `is_next` finds nothing meanwhile
        release(self)
        return rb_record_read(<uint8_t *>whole, self.filled, record)

    cdef int unpin_all(self) except -1:
        """Moves what is pinned out of the ring, and leaves it at the same addresses."""
        if not rb_region_secede(self.view, self.oldest.start, self.position - self.oldest.start):
            raise error_for(RB_SYSTEM)
        rb_region_unref(self.view)
        self.view = NULL
        while self.oldest:
            self.oldest.listed = False
            self.oldest = self.oldest.newer
        self.newest = NULL
        release(self)
        return 0

    cdef object pin(self, const rb_record *record):
        """An object with the buffer protocol over the payload of the next record."""
        if not self.view:
            self.view = rb_region_alias(self.reader.ring.region)
            if not self.view:
                raise error_for(RB_SYSTEM)
        cdef Lease lease = Lease.__new__(Lease)
        cdef size_t offset = record.payload.data - rb_ring_at(self.reader.ring, self.position)
        lease.inbox = self
        lease.view = rb_region_ref(self.view)
        lease.data = rb_region_at(self.view, self.position) + offset
        lease.size = record.payload.size
        lease.pin = Pin(self.newest, NULL, self.position, self.noted, True)
        (&self.newest.newer if self.newest else &self.oldest)[0] = &lease.pin
        self.newest = &lease.pin
        return lease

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
    def is_empty(self):
        if not self.is_open:
            return True
        return self.large is None and rb_ring_head(self.reader.ring) == self.position

    def close(self):
        self.is_open = False
        self.large = None
        rb_region_unref(self.view)
        self.view = NULL
        if is_ours(self):
            rb_reader_close(self.reader)
