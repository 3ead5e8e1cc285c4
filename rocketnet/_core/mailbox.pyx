from libc.stdint cimport uint64_t

from c_base cimport (
    RB_AGAIN,
    RB_OK,
    rb_mailbox_bind,
    rb_mailbox_close,
    rb_mailbox_create,
    rb_mailbox_descriptor,
    rb_mailbox_destroy,
    rb_mailbox_take,
    rb_status,
)
from rocketnet._core.calls cimport (
    check,
    check_ours,
    deadline_after,
    has_time,
    is_ours,
    look_for_greenlets,
    next_slice,
)


cdef class Mailbox(Handle):
    """The tokens of the objects that have news. Each object's `bind` gives it a token."""

    def __cinit__(self):
        self.mailbox = rb_mailbox_create()
        look_for_greenlets()

    def __dealloc__(self):
        if is_ours(self):
            rb_mailbox_destroy(self.mailbox)

    def fileno(self):
        cdef int fd
        check_ours(self)
        check(rb_mailbox_descriptor(self.mailbox, &fd))
        return fd

    def poll(self):
        """A token, or None if there is none now."""
        cdef uint64_t token
        check_ours(self)
        return token if rb_mailbox_take(self.mailbox, 0, &token) == RB_OK else None

    def post(self, uint64_t token):
        """Posts a token that stands for no object of the core."""
        if is_ours(self):
            rb_mailbox_bind(self.mailbox, &self.own, token)

    def wait(self, timeout=None):
        """A token, or None once the time is up or the mailbox is closed."""
        cdef uint64_t token, deadline = deadline_after(timeout)
        cdef rb_status status = RB_AGAIN
        while is_ours(self):
            with nogil:
                status = rb_mailbox_take(self.mailbox, next_slice(deadline), &token)
            if status != RB_AGAIN or not has_time(deadline):
                break
        return token if status == RB_OK else None

    def close(self):
        if is_ours(self):
            rb_mailbox_close(self.mailbox)
