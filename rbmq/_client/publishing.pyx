"""The calls of a publisher that run for each message."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint8_t, uint64_t

from c_base cimport RB_NEVER, rb_generation
from c_mq cimport (
    RB_HANDLING_SIZE,
    RB_MAX_HEADERS,
    rb_bytes,
    rb_bytes_equal,
    rb_column_cell,
    rb_record_size,
    rb_record_write,
)
from rbmq._client.label cimport Label, handling_for, needs_handling, plain
from rbmq._client.stream cimport Stream, check_permit, put_at_once
from rbmq._wire.encoding cimport (
    check_encoded_topic,
    copy_of,
    decode_text,
    encode_headers,
    encode_topic,
    refuse_headers,
    view_of,
)
from rbmq._wire.rows cimport Rows
from rocketbufs._streams.writer cimport Writer, claim, commit, offer
from rocketnet._core.calls cimport Handle, deadline_after
from rocketnet._core.pointers cimport refuse_pointers

from rocketbufs import Closed

cdef enum:
    RUN_BYTES = 64 << 10
    # Runs end at multiples of this, so a caller that acts on round numbers of rows meets them all.
    RUN_ROWS = 512


cdef size_t put_run(Rows rows, Stream stream, rb_bytes topic, size_t first, size_t stop) noexcept:
    """`put_at_once` for the next rows on `topic`, with one commit. Returns how many it took."""
    cdef rb_bytes payload
    cdef uint8_t *place
    cdef uint64_t size, used = 0
    cdef size_t row = first
    cdef Writer writer = stream.writer
    if rows.has_headers or stream.writable_in != rb_generation:
        return 0
    stop = min(stop, first - first % RUN_ROWS + RUN_ROWS)
    while row < stop and used < RUN_BYTES:
        if rows.has_topics and not rb_bytes_equal(rb_column_cell(&rows.topic, row), topic):
            break
        payload = rb_column_cell(&rows.value, row)
        size = rb_record_size(topic.size, 0, payload.size)
        place = claim(writer, used + size)
        if not place or payload.size > stream.max_in_ring:
            break
        rb_record_write(place + used, topic, rb_bytes(NULL, 0), payload)
        used += size
        row += 1
    if used and commit(writer, used):
        offer(writer)
    return row - first


cdef inline bint is_at_hand(items) noexcept:
    """Whether nothing has to be waited for between one item and the next, as in a generator."""
    return type(items) is list or type(items) is tuple


cdef inline int share_the_thread(Stream stream, size_t count) except -1:
    """Lets Ctrl-C and other threads in during a batch that never has to wait."""
    if count % 32768 == 0:
        stream.offer_held()
        with nogil:
            pass
        PyErr_CheckSignals()
    return 0


cdef class Publishing(Handle):
    cdef Stream shared
    cdef dict dedicated
    # The topic of the last call, encoded, and its stream.
    cdef object topic
    cdef rb_bytes encoded_topic
    cdef Stream stream

    def __cinit__(self):
        self.dedicated = {}
        self.topic = object()

    cpdef Stream _stream_for(self, object topic):
        if self.shared is None:
            raise Closed("the publisher is not connected")
        return self.dedicated.get(topic, self.shared) if self.dedicated else self.shared

    cdef int turn_to(self, object topic) except -1:
        cdef rb_bytes encoded = encode_topic(topic, False)
        cdef Stream stream = self.shared
        if self.dedicated or stream is None:
            stream = self._stream_for(topic)
        check_permit(stream, encoded)
        self.encoded_topic, self.stream, self.topic = encoded, stream, topic
        return 0

    cdef inline int put(self, topic, data, headers, uint64_t deadline, ttl, urgent) except -1:
        if topic is not self.topic:
            self.turn_to(topic)
        cdef Stream stream = self.stream
        cdef bint is_usual = ttl is None and urgent is False
        if headers is None and is_usual and type(data) is bytes:
            if put_at_once(stream, self.encoded_topic, view_of(<bytes>data)):
                return 0
        cdef Label label = plain(self.encoded_topic)
        if not is_usual:
            label.handling = handling_for(ttl, urgent)
        refuse_pointers(data)
        if headers is None:
            return stream.put_object(&label, data, deadline)
        return stream.put_with_headers(label, headers, data, deadline)

    def publish(self, topic, data, headers=None, *, timeout=None, ttl=None, urgent=False):
        """Queue one message. Waits while the buffer is full; it leaves without a `flush`.

        Nobody is given it once the broker has had it for `ttl` seconds. If it is `urgent`, it
        overtakes the waiting messages that are not.
        """
        cdef uint64_t deadline = RB_NEVER if timeout is None else deadline_after(timeout)
        self.put(topic, data, headers, deadline, ttl, urgent)

    def _publish_now(self, topic, data, headers, ttl, urgent):
        self.put(topic, data, headers, 0, ttl, urgent)

    def publish_many(self, topic, payloads, headers=None, *, timeout=None, ttl=None, urgent=False):
        """Publish each payload with the same topic and headers.

        If it raises, the error's `sent` is how many were published before.
        """
        cdef uint8_t space[RB_MAX_HEADERS]
        cdef Label label = plain(encode_topic(topic, False))
        label.headers, label.handling = encode_headers(headers, space), handling_for(ttl, urgent)
        cdef uint64_t deadline = deadline_after(timeout)
        cdef Stream stream = self._stream_for(topic)
        cdef size_t sent = 0
        if isinstance(payloads, (str, bytes, bytearray)):
            raise TypeError("publish_many takes a sequence of payloads; for one, call publish")
        stream.check_open()
        check_permit(stream, label.topic)
        label.in_batch = is_at_hand(payloads)
        try:
            for data in payloads:
                refuse_pointers(data)
                stream.put_object(&label, data, deadline)
                sent += 1
                share_the_thread(stream, sent)
        except BaseException as error:
            error.sent = sent
            raise
        finally:
            stream.offer_held()

    def publish_batch(self, messages, *, timeout=None, ttl=None, urgent=False):
        """Publish each `(topic, data)` or `(topic, data, headers)`. Those of a list leave together.

        If it raises, the error's `sent` is how many were published before.
        """
        cdef Label label = plain(rb_bytes(NULL, 0))
        cdef uint64_t deadline = deadline_after(timeout)
        cdef Stream stream = self._stream_for(None)
        cdef size_t sent = 0
        cdef tuple parts
        label.handling = handling_for(ttl, urgent)
        stream.check_open()
        label.in_batch = is_at_hand(messages)
        try:
            for message in messages:
                if not isinstance(message, (tuple, list)) or not 2 <= len(message) <= 3:
                    raise TypeError(
                        "publish_batch takes a sequence of (topic, data) or (topic, data, headers)"
                    )
                parts = tuple(message)
                refuse_pointers(parts[1])
                if parts[0] is not self.topic:
                    self.turn_to(parts[0])
                if self.stream is not stream:
                    stream.offer_held()
                label.topic, stream = self.encoded_topic, self.stream
                stream.put_with_headers(
                    label, parts[2] if len(parts) == 3 else None, parts[1], deadline
                )
                sent += 1
                share_the_thread(stream, sent)
        except BaseException as error:
            error.sent = sent
            raise
        finally:
            stream.offer_held()

    def _check_payload(self, data):
        refuse_pointers(data)

    def _put_rows(
        self, Rows rows not None, topic, size_t start, size_t stop, timeout, bint dry, ttl, urgent
    ):
        """Publishes those rows as `publish_many` would, or if `dry` checks that it can."""
        cdef uint8_t space[RB_MAX_HEADERS]
        cdef Label label = plain(rb_bytes(NULL, 0))
        cdef uint64_t deadline = deadline_after(timeout)
        cdef Stream stream = self._stream_for(topic)
        cdef rb_bytes cell
        cdef size_t run, row = start
        label.handling = handling_for(ttl, urgent)
        cdef bint is_usual = not needs_handling(&label)
        try:
            stream.check_open()
            if not rows.has_topics:
                label.topic = encode_topic(topic, False)
                check_permit(stream, label.topic)
            if dry and rows.surely_fit(stream.max_payload):
                return
            stop = min(stop, rows.count)
            while row < stop:
                if rows.has_topics:
                    cell = rb_column_cell(&rows.topic, row)
                    if row == start or not rb_bytes_equal(cell, label.topic):
                        label.topic = cell
                        if dry:
                            check_encoded_topic(cell)
                            check_permit(stream, cell)
                        if self.dedicated:
                            stream = self._stream_for(decode_text(cell))
                if rows.has_headers:
                    label.headers = rows.encode_headers(row, space)
                cell = rb_column_cell(&rows.value, row)
                if dry:
                    if cell.size > stream.max_payload:
                        stream.check_size(label.topic, cell.size)
                    if not is_usual and label.headers.size > RB_MAX_HEADERS - RB_HANDLING_SIZE:
                        refuse_headers()
                    row += 1
                elif is_usual and stream.moved is None and (
                    run := put_run(rows, stream, label.topic, row, stop)
                ):
                    row += run
                else:
                    stream.put(&label, cell, deadline)
                    row += 1
                share_the_thread(stream, row)
        except BaseException as error:
            error.sent = 0 if dry else row - start
            raise

    def _share(self, Stream stream not None):
        """Sends every topic that has no stream of its own through `stream`."""
        self.shared = stream

    def _forget_topic(self):
        """Has the topic of the next call checked, even if it is the last one's."""
        self.topic = object()

    def _dedicate(self, topic, Stream stream not None, timeout):
        """Sends `topic` through `stream`, once nothing on it could be overtaken."""
        cdef rb_bytes encoded = encode_topic(topic, False)
        cdef uint64_t end, deadline = deadline_after(timeout)
        nothing = object()
        while True:
            self.shared.check_open()
            end = self.shared.end_of_topic(encoded)
            if not end:
                break
            self.shared.wait_until_routed(end, deadline)
        self.dedicated[topic] = stream
        # For calls that have chosen the shared stream already, and wait or have more to put.
        if self.shared.moved is None:
            self.shared.moved = {}
        self.shared.moved[copy_of(encoded)] = stream
        self.topic = nothing
