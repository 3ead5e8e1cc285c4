cimport cython

from c_net cimport (
    rb_doorbell,
    rb_doorbell_answer,
    rb_doorbell_arm,
    rb_doorbell_attach,
    rb_doorbell_close,
    rb_doorbell_create,
    rb_doorbell_destroy,
    rb_doorbell_ring,
)
from rocketnet._core.calls cimport Handle, check, check_ours, is_ours
from rocketnet._core.link cimport Link


@cython.final
cdef class Doorbell(Handle):
    """A descriptor on which an event loop waits for a link: see net/doorbell.h."""

    cdef rb_doorbell *doorbell

    def __cinit__(self):
        check(rb_doorbell_create(&self.doorbell))

    def __dealloc__(self):
        if is_ours(self):
            rb_doorbell_destroy(self.doorbell)

    def fileno(self):
        return self.doorbell.fd

    def attach(self, Link link not None):
        check_ours(self)
        rb_doorbell_attach(self.doorbell, &link.conn.link)

    def arm(self):
        check_ours(self)
        rb_doorbell_arm(self.doorbell)

    def ring(self):
        if is_ours(self):
            rb_doorbell_ring(self.doorbell)

    def answer(self):
        check_ours(self)
        rb_doorbell_answer(self.doorbell)

    def close(self):
        if is_ours(self):
            rb_doorbell_close(self.doorbell)
