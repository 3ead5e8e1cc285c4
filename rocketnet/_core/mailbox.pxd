from c_base cimport rb_mailbox, rb_notice
from rocketnet._core.calls cimport Handle


cdef class Mailbox(Handle):
    cdef rb_mailbox *mailbox
    cdef rb_notice own
