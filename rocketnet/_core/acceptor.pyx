from libc.stdint cimport uint64_t

from c_base cimport RB_OK, rb_mailbox_bind, rb_status
from c_buffer cimport rb_conn_make, rb_conn_of
from c_net cimport (
    rb_link_spare_descriptors,
    rb_listener_accept,
    rb_listener_close,
    rb_listener_create,
    rb_listener_destroy,
    rb_listener_take_refusals,
)
from rocketnet._core.calls cimport (
    again,
    check,
    check_ours,
    deadline_after,
    failure,
    is_ours,
    look_for_greenlets,
    next_slice,
)
from rocketnet._core.link cimport Link
from rocketnet._core.mailbox cimport Mailbox


def spare_descriptors():
    """How many descriptors a listener lets unfinished connections have."""
    return rb_link_spare_descriptors()


cdef class Acceptor(Handle):
    """Takes an endpoint that listens, and greets whoever connects to it."""

    def __init__(self, Endpoint listening not None, config, most_subscriptions):
        cdef rb_link_options options = listening.options(config)
        if most_subscriptions is not None:
            options.most_subscriptions = most_subscriptions
        self.listen(listening, options, rb_conn_make)

    cdef int listen(
        self, Endpoint listening, rb_link_options options, rb_link_factory factory
    ) except -1:
        look_for_greenlets()
        return check(rb_listener_create(&options, factory, listening.take(), &self.listener))

    def __dealloc__(self):
        if self.listener and is_ours(self):
            rb_listener_destroy(self.listener)

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when a connection is ready or has failed, or an outage starts or ends."""
        check_ours(self)
        rb_mailbox_bind(mailbox.mailbox, &self.listener.notice, token)

    def accept(self, timeout):
        cdef Link link = Link.__new__(Link)
        link.conn = rb_conn_of(self.take(timeout))
        return link

    cdef rb_link *take(self, timeout) except NULL:
        cdef uint64_t deadline = deadline_after(timeout)
        cdef rb_link *accepted
        cdef rb_status status
        while True:
            check_ours(self)
            with nogil:
                status = rb_listener_accept(self.listener, next_slice(deadline), &accepted)
            if status == RB_OK:
                return accepted
            again(status, deadline, "a connection")

    def take_refusals(self):
        """How many connections failed since the last call, and why the last one did."""
        check_ours(self)
        cdef uint64_t count = rb_listener_take_refusals(self.listener)
        return count, failure()

    def close(self):
        if is_ours(self):
            rb_listener_close(self.listener)
