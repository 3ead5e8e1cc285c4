from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint8_t, uint64_t

from c_base cimport RB_AGAIN, RB_OK, rb_mailbox_bind, rb_status
from c_buffer cimport (
    rb_conn_attach,
    rb_conn_await_flush,
    rb_conn_await_gone,
    rb_conn_await_greeting,
    rb_conn_check,
    rb_conn_close,
    rb_conn_count,
    rb_conn_create,
    rb_conn_destroy,
    rb_conn_detach,
    rb_conn_start_flush,
    rb_conn_trust,
    rb_control_ending,
    rb_control_has_mail,
    rb_control_send,
    rb_control_take,
)
from c_net cimport (
    RB_END_IN,
    RB_END_OUT,
    RB_MAX_BODY,
    rb_end,
    rb_endpoint_descriptors,
    rb_link_options,
)
from rocketnet._core.calls cimport (
    again,
    check,
    check_ours,
    deadline_after,
    error_for,
    has_time,
    is_ours,
    look_for_greenlets,
    next_slice,
)
from rocketnet._core.endpoint cimport Endpoint
from rocketnet._core.mailbox cimport Mailbox

OUT = RB_END_OUT
IN = RB_END_IN


cdef class Link(Handle):
    """One connection in the core. An `end` is OUT or IN."""

    def __dealloc__(self):
        if self.conn and is_ours(self):
            rb_conn_destroy(self.conn)

    @staticmethod
    def over(Endpoint endpoint not None, config):
        """Takes the endpoint, and starts the handshake."""
        cdef rb_link_options options = endpoint.options(config)
        cdef Link link = Link.__new__(Link)
        look_for_greenlets()
        link.conn = rb_conn_create(&options, endpoint.take())
        return link

    @property
    def peer(self):
        return self.conn.link.peer.decode()

    @property
    def credentials(self):
        """What the peer's TLS certificate says, as `net/tls/credentials.c` writes it, or None."""
        cdef char *text = self.conn.link.credentials
        return text.decode() if text else None

    def trust(self):
        """Lifts the limits on subscriptions. The peer has to do the same."""
        rb_conn_trust(self.conn)

    @property
    def descriptors(self):
        return rb_endpoint_descriptors(&self.conn.link.endpoint)

    @property
    def unsent(self):
        """How many bytes of data have not left, or had not when the connection ended."""
        cdef uint64_t unsent, unconfirmed
        check_ours(self)
        rb_conn_count(self.conn, &unsent, &unconfirmed)
        return unsent

    @property
    def unconfirmed(self):
        """How many bytes of data have started to leave since the last flush that succeeded."""
        cdef uint64_t unsent, unconfirmed
        check_ours(self)
        rb_conn_count(self.conn, &unsent, &unconfirmed)
        return unconfirmed

    @property
    def is_over(self):
        return not is_ours(self) or rb_conn_check(self.conn) != RB_OK

    def has_control(self, rb_end end):
        return is_ours(self) and rb_control_has_mail(self.conn, end)

    def ending(self, rb_end end):
        """The error that says why nothing more will pass between `end` and the peer, or None."""
        check_ours(self)
        cdef rb_status status = rb_control_ending(self.conn, end)
        return None if status == RB_OK else error_for(status)

    def await_greeting(self, timeout):
        cdef uint64_t deadline = deadline_after(timeout)
        cdef rb_status status
        while True:
            check_ours(self)
            with nogil:
                status = rb_conn_await_greeting(self.conn, next_slice(deadline))
            if not again(status, deadline, f"the handshake of {self.peer}"):
                return

    def bind(self, Mailbox mailbox not None, rb_end end, uint64_t token):
        """Posts `token` when a control message has come for `end`, or no more can."""
        check_ours(self)
        rb_mailbox_bind(mailbox.mailbox, &self.conn.ends[<int>end].notice, token)

    def send_control(self, rb_end end, data):
        cdef Py_buffer view
        check_ours(self)
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            check(rb_control_send(self.conn, end, view.buf, view.len))
        finally:
            PyBuffer_Release(&view)

    def take_control(self, rb_end end):
        """The next message or None. After the last, it raises why no more can come."""
        cdef uint8_t data[RB_MAX_BODY]
        cdef size_t size
        check_ours(self)
        cdef rb_status status = rb_control_take(self.conn, end, data, &size)
        if status == RB_OK:
            return data[:size]
        if status != RB_AGAIN:
            check(status)

    def start_flush(self):
        check_ours(self)
        return rb_conn_start_flush(self.conn)

    def await_flush(self, uint64_t flush, timeout):
        cdef uint64_t deadline = deadline_after(timeout)
        cdef rb_status status
        while True:
            check_ours(self)
            with nogil:
                status = rb_conn_await_flush(self.conn, flush, next_slice(deadline))
            if not again(status, deadline, f"{self.peer} to take what is queued"):
                return

    def attach(self, rb_end end):
        check_ours(self)
        check(rb_conn_attach(self.conn, end))

    def detach(self, rb_end end):
        if is_ours(self):
            rb_conn_detach(self.conn, end)

    def close(self, str fault=None):
        cdef bytes text = None if fault is None else fault.encode("ascii", "backslashreplace")
        cdef const char *reason = NULL
        if text is not None:
            reason = text
        if is_ours(self):
            rb_conn_close(self.conn, reason)

    def linger(self, double seconds):
        """If the connection is over, waits that long at most for the peer to hang up too."""
        cdef uint64_t deadline = deadline_after(seconds)
        cdef rb_status status
        while is_ours(self):
            with nogil:
                status = rb_conn_await_gone(self.conn, next_slice(deadline))
            if status != RB_AGAIN or not has_time(deadline):
                return
