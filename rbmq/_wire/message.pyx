cimport cython
from cpython.buffer cimport PyObject_CheckBuffer

from c_mq cimport (
    RB_BY_SUBJECT,
    RB_MAX_HEADERS,
    RB_PLAIN,
    RB_REPLY,
    rb_is_inbox,
    rb_record,
    rb_take_reply_subject,
)
from rbmq._wire.encoding cimport (
    copy_of,
    decode_headers,
    decode_text,
    encode_headers,
    encode_text,
    encode_topic,
    view_of,
)
from rocketnet._core.pointers cimport refuse_pointers

from rocketnet._core import UsageError


cdef extern from *:
    """
    #include <structmember.h>
    static int rb_make_member(PyObject *sample, PyObject *value, const char *name)
    {
        PyObject **field = (PyObject **)(sample + 1);
        while (*field != value)
            field++;
        PyMemberDef *member = PyMem_RawMalloc(sizeof *member);
        if (!member)
            return PyErr_NoMemory(), -1;
        *member = (PyMemberDef){name, T_OBJECT_EX, (char *)field - (char *)sample, READONLY, NULL};
        PyTypeObject *type = Py_TYPE(sample);
        PyObject *descriptor = PyDescr_NewMember(type, member);
        int result = descriptor ? PyDict_SetItemString(type->tp_dict, name, descriptor) : -1;
        Py_XDECREF(descriptor);
        PyType_Modified(type);
        return result;
    }
    """
    int rb_make_member(object sample, object value, const char *name) except -1


cdef bytes bytes_of(data):
    if isinstance(data, str):
        return copy_of(encode_text(data))
    if not PyObject_CheckBuffer(data):
        raise TypeError(
            f"a payload is bytes-like or a str, not {type(data).__name__}; serialise it first"
        )
    refuse_pointers(data)
    return b"".join([data])  # Unlike bytes(), it needs no format, which NumPy's dates lack.


cdef dict typed(dict headers):
    """Tells True from 1 from 1.0, and makes a NaN equal to another."""
    return {
        name: (type(value), value if value == value else None) for name, value in headers.items()
    }


# Outside the collector, making one cannot run a finalizer in the middle of a receive.
@cython.no_gc
@cython.freelist(64)
cdef class Message:
    """One message. The constructor makes what a subscriber would receive for these arguments.

    Messages are equal if their topics, data and headers are. A copy has `bytes` for data, keeps
    the shard, the offset and the timestamp, and cannot reply.
    """

    def __init__(self, topic, data, headers=None):
        cdef uint8_t space[RB_MAX_HEADERS]
        self.topic = decode_text(encode_topic(topic, False))
        self.data = bytes_of(data)
        self.stored_headers = copy_of(encode_headers(headers, space))
        self.is_made = True

    @property
    def headers(self):
        """The headers, with the types that they were published with."""
        stored = self.stored_headers
        if type(stored) is not dict:
            self.stored_headers = {} if stored is None else decode_headers(view_of(stored))
        return self.stored_headers

    @property
    def shard(self):
        """Which shard of a log it was read from, counting from 0, or None if it is live."""
        return self.shard_number if self.time else None

    @property
    def offset(self):
        """Its number in that shard of the log, or None if it is live."""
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
        """Whether it was sent with `request`, and is not a copy."""
        return self.responder is not None

    def reply(self, data, headers=None):
        """Answer a request. It never waits."""
        if self.is_made:
            raise UsageError(
                f"this message on {self.topic!r} is a copy, or was made by the program; "
                "reply through the one that the subscriber received"
            )
        if self.responder is None:
            raise UsageError(
                f"nobody asked for a reply to this message on {self.topic!r}; "
                "look at expects_reply first"
            )
        refuse_pointers(data)
        kind, topic = RB_REPLY, self.topic
        if self.envelope.address == RB_BY_SUBJECT:
            kind = RB_REPLY if rb_is_inbox(view_of(self.reply_subject)) else RB_PLAIN
            topic = decode_text(view_of(self.reply_subject))
        self.responder(kind, self.envelope.address, self.envelope.token, topic, data, headers)

    def __eq__(self, other):
        if not isinstance(other, Message):
            return NotImplemented
        return self is other or (
            self.topic == other.topic
            and self.data == other.data
            and typed(self.headers) == typed(other.headers)
        )

    def __hash__(self):
        # Two deliveries of equal messages are two jobs: a set or a dict must not merge them.
        return hash((self.topic, self.data)) if self.is_made else object.__hash__(self)

    def __reduce__(self):
        # Without a shard, a release that has none can load it.
        shard = (self.shard_number,) if self.shard_number else ()
        state = (self.headers, self.place, self.time, *shard)
        return type(self), (self.topic, bytes(self.data)), state

    def __setstate__(self, state):
        headers, self.place, self.time, self.shard_number = (*state, 0)[:4]
        self.stored_headers = dict(headers)

    def __repr__(self):
        data = repr(bytes(self.data[:40])) + ("..." if len(self.data) > 40 else "")
        return f"Message(topic={self.topic!r}, data={data}, headers={self.headers!r})"


cdef Message new_message(str topic, object data, bytes headers):
    cdef Message message = Message.__new__(Message)
    message.topic = topic
    message.data = data
    message.stored_headers = headers
    return message


cdef int set_reply_subject_aside(Message message) except -1:
    cdef rb_record record
    cdef bytes headers = message.stored_headers or b""
    record.kind, record.envelope, record.headers = message.kind, message.envelope, view_of(headers)
    message.reply_subject = copy_of(rb_take_reply_subject(&record))
    message.stored_headers = copy_of(record.headers)
    return 0


# Cython makes each attribute a property. The interpreter reads a member without any call.
cdef Message sample = new_message("topic", b"data", None)
rb_make_member(sample, sample.topic, "topic")
rb_make_member(sample, sample.data, "data")
