"""The records that one connection has brought.

The GIL is the consumer's lock: from finding a record to consuming it nothing runs that could
release it.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from c_mq cimport rb_largest_record
from c_net cimport RB_MAX_BUFFER_SIZE
from rocketbufs._streams.reader cimport arrived, release

from rocketbufs import BufferFull, ConnectionLost


@cython.final
@cython.no_gc
cdef class Inbox(Reader):
    """Reads the broker's stream `bid` as records. A log's notes count as its `overhead`."""

    def __init__(self, link, bid, size, bint skips, eager):
        Reader.__init__(self, link, bid, size, eager)
        self.max_payload = RB_MAX_BUFFER_SIZE
        self.skips = skips

    cdef bint find(self, rb_record *record) except -1:
        """Whether the next record has arrived. It may lie in `large`."""
        self.head = arrived(self)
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
            if pinned - (self.overhead - self.oldest.overhead) > most_pinned(self):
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
        memcpy(whole + self.filled, unread(self), size)
        self.filled += size
        self.position += size
        self.head = self.position  # so that `is_next` finds nothing meanwhile
        release(self)
        return rb_record_read(<uint8_t *>whole, self.filled, record)

    @property
    def is_empty(self):
        if not self.is_open:
            return True
        return self.large is None and arrived(self) == self.position

    def close(self):
        self.large = None
        Reader.close(self)
