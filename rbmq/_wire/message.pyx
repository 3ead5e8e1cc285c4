cimport cython

from rbmq._wire.encoding cimport decode_headers, view_of

from rocketnet._core import UsageError


# Outside the collector, making one cannot run a finalizer in the middle of a receive.
@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Message:
    """One message, as a subscriber receives it."""

    def __init__(self):
        raise TypeError("messages come from a Subscriber")

    @property
    def headers(self):
        """The headers, with the types that they were published with."""
        stored = self.stored_headers
        if type(stored) is not dict:
            self.stored_headers = {} if stored is None else decode_headers(view_of(stored))
        return self.stored_headers

    @property
    def offset(self):
        """Its number in the log that it was read from, or None if it is live."""
        return self.place if self.time else None

    @property
    def timestamp(self):
        """When the broker appended it to that log, in UTC, or None if it is live."""
        if not self.time:
            return None
        from datetime import UTC, datetime, timedelta  # Only the readers of logs pay for it.

        return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=self.time)

    @property
    def expects_reply(self):
        """Whether it was sent with `request`."""
        return self.responder is not None

    def reply(self, data, headers=None):
        """Answer a request. It never waits."""
        if self.responder is None:
            raise UsageError(
                f"nobody asked for a reply to this message on {self.topic!r}; "
                "look at expects_reply first"
            )
        self.responder(self.envelope.address, self.envelope.token, self.topic, data, headers)

    def __repr__(self):
        data = repr(bytes(self.data[:40])) + ("..." if len(self.data) > 40 else "")
        return f"Message(topic={self.topic!r}, data={data}, headers={self.headers!r})"


cdef Message new_message(str topic, object data, bytes headers):
    cdef Message message = Message.__new__(Message)
    message.topic = topic
    message.data = data
    message.stored_headers = headers
    return message
