"""A client's records on their way to the broker, across any number of connections.

The GIL is the producer's lock: from the claim to the commit nothing runs that could release it.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from c_base cimport RB_LOST, RB_NEVER, rb_status
from c_buffer cimport rb_leftover, rb_slot_request, rb_writer_progress
from c_mq cimport (
    RB_BY_SUBJECT,
    RB_HANDLING_SIZE,
    RB_MAX_HEADERS,
    RB_PLAIN,
    RB_REQUEST,
    rb_bytes_equal,
    rb_envelope,
    rb_handling_write,
    rb_is_answer,
    rb_is_padding,
    rb_kind,
    rb_record,
    rb_record_read,
    rb_record_wrapping,
    rb_record_write,
    rb_record_write_as,
)
from rbmq._client.label cimport handling_for, may_be_lent, needs_handling, pad, plain, size_of
from rbmq._wire.encoding cimport (
    copy_of,
    decode_text,
    encode_headers,
    encode_text,
    encode_topic,
    next_record,
    refuse_headers,
    view_of,
)
from rocketbufs._streams.writer cimport capacity_of, lends, written_at
from rocketnet._core.calls cimport again, check_ours, deadline_after, is_ours, time_left

from rocketbufs import Closed, ConnectionLost, MessageTooLarge, NotAuthorized
from rocketnet._core import UsageError

REQUEST = RB_REQUEST

cdef enum:
    # The first records of a batch wait for the rest, up to this size, so that all go in one send.
    MOST_HELD = 65536
    # For a smaller payload, a loan costs more than the copy that it saves.
    LEND_FROM = 32768


cdef uint8_t *allocate(size_t size) except NULL:
    cdef uint8_t *memory = <uint8_t *>malloc(size)
    if not memory:
        raise MemoryError(f"no memory for a message of {size} bytes")
    return memory


cdef inline rb_loan *take_slot(Writer writer, const Label *label, size_t size) noexcept:
    """A subscriber can read all of a pool that it is lent from, so each topic has its own."""
    cdef rb_bytes topic = label.topic
    return writer.take_slot(
        rb_slot_request(
            topic.data,
            topic.size,
            rb_record_size(topic.size, label.headers.size, size),
            rb_record_size(topic.size, label.headers.size, 0),
        )
    )


cdef inline uint64_t room_to_lend(Writer writer, uint64_t size) noexcept:
    """A loan takes none of the ring, so one that is larger than that can go too."""
    return min(size, capacity_of(writer) // 2)


@cython.final
cdef class Stream(Handle):
    """One buffer. It keeps each record until the broker has said that no subscriber could miss it.

    Its positions count bytes from its first record, whichever connection carries them.
    """

    def __cinit__(self, session, uint32_t bid, uint64_t capacity, bytes records=b""):
        self.session = session
        self.bid = bid
        self.capacity = capacity
        self.unsent = records
        self.withdrawn = ()

    def note_held(self, str why):
        """The broker's word on why it does not take what this has now. "" is the usual cause."""
        self.why_held, self.held_until = why, self.end() or 0

    cdef str awaited(self, str what, str usual_cause):
        if self.why_held and self.writer is not None:
            if self.base + self.writer.progress().taken < self.held_until:
                return f"{what}: {self.why_held}"
        return f"{what}: {usual_cause}"

    cdef void offer_held(self) noexcept:
        if self.held and self.writer is not None and is_ours(self):
            offer(self.writer)
        self.held = 0

    cdef int check_open(self) except -1:
        check_ours(self)
        if self.stopped:
            raise Closed(f"{self.session.label} is closed")
        return 0

    cdef int forbid(self, rb_bytes topic) except -1:
        raise NotAuthorized(
            f"{self.session.label} may not publish on {decode_text(topic)!r}: the publish "
            f"permission of its user covers {self.permit.summary}"
        )

    cdef int check_size(self, rb_bytes topic, size_t size) except -1:
        if size > self.max_payload:
            raise MessageTooLarge(
                f"a message of {size} bytes on {decode_text(topic)!r} is over the broker's "
                f"limit of {self.max_payload}; {self.way_out}"
            )
        return 0

    cdef bint try_lend(self, const Label *label, rb_bytes payload, uint8_t *place) noexcept:
        """The ring gets the record's size and topic at `place`, for `end_of_topic`."""
        cdef rb_loan *loan = label.written
        if not loan:
            loan = take_slot(self.writer, label, payload.size)
            if not loan:
                return False
            rb_record_write(loan.bytes, label.topic, label.headers, payload)
        memcpy(place, loan.bytes, rb_record_size(label.topic.size, 0, 0))
        self.writer.commit_loan(loan, loan == label.written)
        return True

    cdef uint64_t try_put(self, const Label *label, rb_bytes payload) except? 1:
        """Returns 0, or else for how many bytes it has to have room."""
        cdef uint64_t size = size_of(label, payload.size)
        cdef uint8_t *place
        if self.writable_in != rb_generation or payload.size > self.max_payload:
            return size
        if label.written or (payload.size > self.max_in_ring and may_be_lent(label)):
            place = claim(self.writer, room_to_lend(self.writer, size))
            if not place:
                return room_to_lend(self.writer, size)
            if self.try_lend(label, payload, place):
                return 0
        cdef bint large = size > capacity_of(self.writer)
        if large and self.writer.progress().has_one_off:
            return size
        place = allocate(size) if large else claim(self.writer, size)
        if not place:
            return size
        rb_record_write_as(place, label.kind, label.envelope, label.topic, label.headers, payload)
        if not large:
            if commit(self.writer, size):
                self.held += size
                if not label.in_batch or self.held >= MOST_HELD:
                    self.offer_held()
        elif not self.writer.put_one_off(place, size):
            free(place)
            return size
        return 0

    cdef int await_writer(self, Link link, uint64_t deadline, bint to_flush) except -1:
        """`link` is the last one that it had. Without one, it may yet be opened on the present."""
        if link is None:
            self.session.await_connection(
                self.session.link, time_left(deadline), to_flush, self.has_been_opened
            )
        else:
            self.session.await_connection(link, time_left(deadline), to_flush)
        return 0

    def has_been_opened(self):
        return self.link is not None

    cdef int wait_for_room(self, uint64_t size, uint64_t deadline) except -1:
        """Or for a connection. There may be neither when it returns."""
        cdef rb_status status = RB_LOST
        cdef Writer writer = self.writer
        link = self.link
        if writer is not None:
            status = writer.await_room(size, deadline)
            self.check_open()
        if status == RB_LOST:
            self.await_writer(link, deadline, False)
        elif status:
            awaited = self.awaited("room in the buffer", "a slow subscriber holds it back")
            again(status, deadline, awaited)
        return 0

    cdef int reserve(
        self, const Label *label, size_t size, uint64_t deadline, rb_loan **loan
    ) except -1:
        """Waits for room for a payload of that size, and sets `loan` if it can be lent."""
        cdef uint64_t room = rb_record_size(label.topic.size, label.headers.size, size)
        while True:
            self.check_open()
            self.check_size(label.topic, size)
            if label.handling.is_urgent:
                break
            if self.writer is not None:
                room = room_to_lend(self.writer, room)
                if claim(self.writer, room):
                    break
            self.wait_for_room(room, deadline)
        cdef bint can_lend = size >= LEND_FROM and may_be_lent(label)
        loan[0] = take_slot(self.writer, label, size) if can_lend else NULL
        return 0

    cdef int put_moved(self, Label label, rb_bytes payload, uint64_t deadline) except -1:
        """Returns 1 if the topic has got a stream of its own since the caller chose this one."""
        cdef Stream heir = self.moved.get(copy_of(label.topic))
        if heir is None:
            return 0
        self.offer_held()
        label.in_batch = False
        heir.put_as_is(&label, payload, deadline)
        return 1

    cdef int put_as_is(self, const Label *label, rb_bytes payload, uint64_t deadline) except -1:
        cdef uint64_t lacking
        while self.moved is None or not self.put_moved(label[0], payload, deadline):
            lacking = self.try_put(label, payload)
            if not lacking:
                break
            self.offer_held()
            self.check_open()
            self.check_size(label.topic, payload.size)
            self.wait_for_room(lacking, deadline)
        return 0

    cdef bint keep_for_opening(self, const Label *label, rb_bytes payload) except -1:
        """Has the session open it, and takes the record for then if there is room."""
        if self.is_dormant:
            self.is_dormant = False
            self.session.poke()
        self.check_open()
        if self.link is not None or <uint64_t>len(self.unsent) >= self.capacity:
            return False
        cdef bytes record = PyBytes_FromStringAndSize(NULL, size_of(label, payload.size))
        cdef uint8_t *place = <uint8_t *>PyBytes_AS_STRING(record)
        rb_record_write_as(place, label.kind, label.envelope, label.topic, label.headers, payload)
        self.unsent += record
        return True

    cdef int put_handled(self, Label label, rb_bytes payload, uint64_t deadline) except -1:
        cdef uint8_t space[RB_MAX_HEADERS]
        if not self.is_handled and (label.handling.expiry or label.handling.is_urgent):
            raise UsageError("the broker lacks the capability 'handling'; upgrade it")
        if label.headers.size > RB_MAX_HEADERS - RB_HANDLING_SIZE:
            refuse_headers()
        rb_handling_write(space, label.handling)
        if label.headers.size:
            memcpy(space + RB_HANDLING_SIZE, label.headers.data, label.headers.size)
        label.headers = rb_bytes(&space[0], RB_HANDLING_SIZE + label.headers.size)
        if not label.handling.is_urgent:
            return self.put_as_is(&label, payload, deadline)
        self.check_size(label.topic, payload.size)
        label.in_batch = False
        if self.express.link is None:
            self.express.max_payload, self.express.way_out = self.max_payload, self.way_out
            if self.express.keep_for_opening(&label, payload):
                return 0
        return self.express.put_as_is(&label, payload, deadline)

    cdef int put(self, const Label *label, rb_bytes payload, uint64_t deadline) except -1:
        if needs_handling(label):
            return self.put_handled(label[0], payload, deadline)
        return self.put_as_is(label, payload, deadline)

    cdef int put_object(self, const Label *label, object data, uint64_t deadline) except -1:
        cdef Py_buffer view
        if type(data) is bytes:
            return self.put(label, view_of(<bytes>data), deadline)
        if isinstance(data, str):
            return self.put(label, encode_text(data), deadline)
        if not PyObject_CheckBuffer(data):
            raise TypeError(
                f"a payload is bytes-like or a str, not {type(data).__name__}; serialise it first"
            )
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            return self.put(label, rb_bytes(<uint8_t *>view.buf, view.len), deadline)
        finally:
            PyBuffer_Release(&view)

    cdef int put_with_headers(
        self, Label label, object headers, object data, uint64_t deadline
    ) except -1:
        cdef uint8_t space[RB_MAX_HEADERS]
        label.headers = encode_headers(headers, space)
        return self.put_object(&label, data, deadline)

    def send(
        self,
        rb_kind kind,
        uint64_t address,
        uint64_t token,
        topic,
        data,
        headers,
        timeout,
        ttl=None,
        urgent=False,
    ):
        """Queues a request or a reply. The broker alone judges a reply to a reply subject."""
        cdef Label label = plain(encode_topic(topic, False))
        label.kind, label.envelope = kind, rb_envelope(address, token)
        label.handling = handling_for(ttl, urgent)
        if address == RB_BY_SUBJECT:
            self.has_replies = True
        else:
            check_permit(self, label.topic)
        self.put_with_headers(label, headers, data, deadline_after(timeout))

    def end(self):
        """The position after its last record, or None if the broker has routed them all."""
        check_ours(self)
        if self.writer is None:
            return self.base + len(self.unsent) if self.unsent else None
        cdef rb_writer_progress progress = self.writer.progress()
        return self.base + progress.end if progress.taken < progress.end else None

    @property
    def is_empty(self):
        """Whether it has nothing that it would send to another broker."""
        if self.writer is None:
            return not self.unsent
        cdef rb_writer_progress progress = self.writer.progress()
        return progress.consumed == progress.end

    cdef uint64_t end_of_topic(self, rb_bytes topic) noexcept:
        """A position past every message on `topic` that is not yet routed; 0 if none is."""
        if self.writer is None:
            return self.base + len(self.unsent) if self.unsent else 0
        cdef rb_writer_progress progress = self.writer.progress()
        if progress.is_within_loan or (progress.has_one_off and progress.taken < progress.end):
            return self.base + progress.end
        cdef uint64_t end = 0, position = progress.taken
        cdef rb_record record
        while rb_record_read(
            written_at(self.writer, position), progress.end - position, &record
        ):
            position += record.size
            if rb_bytes_equal(record.topic, topic):
                end = self.base + position
        return end

    cdef int wait_until_routed(self, uint64_t position, uint64_t deadline) except -1:
        cdef rb_status status
        cdef Writer writer
        cdef uint64_t ahead
        check_ours(self)
        self.offer_held()  # This may be a signal's handler, in the middle of a batch.
        while position > self.base and (end := self.end()) is not None:
            writer, link, status = self.writer, self.link, RB_LOST
            if writer is not None:
                ahead = min(position, <uint64_t>end) - self.base
                status = writer.await_taken(ahead, deadline)
                check_ours(self)
            if status == RB_LOST:
                self.await_writer(link, deadline, True)
            elif not status:
                return 0
            else:
                awaited = self.awaited("the broker", "a subscriber or its disk is slow")
                again(status, deadline, awaited)
        if self.cut_short and position > self.base:
            raise Closed(f"{self.session.label} was closed before all that it had was routed")
        return 0

    def await_routed(self, uint64_t position, timeout):
        self.wait_until_routed(position, deadline_after(timeout))

    def suspend(self):
        """Lets go of the connection. Returns the position of the first record that it keeps."""
        cdef rb_leftover left
        cdef rb_bytes rest
        cdef rb_record record
        writer, self.writer, self.writable_in = self.writer, None, 0
        if writer is not None:
            left = writer.close()
            rest = rb_bytes(left.bytes, left.size)
            while rb_record_read(rest.data, left.consumed - left.start, &record):
                next_record(&rest, &record)
                left.start += record.size
            self.base += left.start
            try:
                self.unsent = copy_of(rest)
            finally:
                free(left.bytes)
        return self.base

    def resume(
        self, Link link not None, uint64_t position, uint64_t max_payload, Permit permit, bint polls
    ):
        """Sends all from `position` again. Returns how many records are too large for that now."""
        # First, because making an object may run the collector, and so let another thread close.
        cdef Writer writer = Writer(link, self.bid, self.capacity, polls)
        if not self.base <= position <= self.base + len(self.unsent):
            raise ConnectionLost("the broker wants to resume at a position that was never sent")
        cdef rb_bytes rest = view_of(self.unsent)
        cdef uint8_t *kept = allocate(rest.size + 1)
        cdef size_t size = 0, too_large = 0, forbidden = 0
        cdef rb_record record
        rest = rb_bytes(rest.data + (position - self.base), rest.size - (position - self.base))
        while next_record(&rest, &record):
            memcpy(kept + size, rest.data - record.size, record.size)
            if rb_is_padding(&record):
                pass
            elif record.kind == RB_REQUEST and record.envelope.token in self.withdrawn:
                pad(kept + size, record.size)
            elif record.payload.size - rb_record_wrapping(&record) > max_payload:
                too_large += 1
                pad(kept + size, record.size)
            elif self.has_replies and (record.kind == RB_PLAIN or rb_is_answer(&record)):
                pass
            elif not rb_permit_allows(core_of(permit), record.topic):
                forbidden += 1
                pad(kept + size, record.size)
            size += record.size
        if not size or not writer.put_one_off(kept, size):
            free(kept)
            if size:
                raise ConnectionLost("the connection ended as it was made")
        self.writer, self.link = writer, link
        self.base, self.unsent = position, b""
        self.set_max_payload(max_payload)
        self.permit = permit
        self.forbidden += forbidden
        self.too_large += too_large
        self.writable_in = 0 if self.stopped else rb_generation
        return too_large

    def set_max_payload(self, uint64_t most):
        self.max_payload = most
        is_lent = self.writer is not None and lends(self.writer)
        self.max_in_ring = min(most, <uint64_t>LEND_FROM - 1 if is_lent else RB_NEVER)

    def hurry(self):
        """Asks the broker to let it become empty as soon as that is safe."""
        if self.writer is not None:
            self.writer.ask()

    def stop(self):
        """Takes no more records, and wakes those who wait for room."""
        self.stopped = True
        self.writable_in = 0
        if self.writer is not None:
            self.writer.stop()

    def close(self):
        """Returns how many messages, and bytes of payload, the broker has not routed."""
        cdef uint64_t messages = 0, size = 0, routed = 0
        cdef rb_record record
        self.stop()
        if self.writer is not None:
            routed = self.base + self.writer.progress().taken
        cdef uint64_t position = self.suspend()
        unsent, self.unsent = self.unsent, b""
        cdef rb_bytes rest = view_of(unsent)
        while next_record(&rest, &record):
            position += record.size
            self.cut_short = self.cut_short or position > routed
            if position > routed and not rb_is_padding(&record):
                messages += 1
                size += record.payload.size
        return messages, size
