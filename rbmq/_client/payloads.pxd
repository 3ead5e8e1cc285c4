"""Copies payloads into `bytes`, and uses those and their messages again once the program has let
go of them. Making and freeing the objects would cost more than the copy.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.ref cimport Py_CLEAR, Py_INCREF, Py_XDECREF, PyObject
from libc.string cimport memcpy

from c_mq cimport rb_bytes
from rbmq._wire.message cimport Message


cdef extern from *:
    """
    #pragma GCC diagnostic push
    #pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    static inline int rb_reset_bytes(PyObject *bytes, Py_ssize_t size)
    {
        if (Py_REFCNT(bytes) != 1)
            return 0;
        Py_SET_SIZE(bytes, size);
        ((PyBytesObject *)bytes)->ob_shash = -1;
        PyBytes_AS_STRING(bytes)[size] = 0;
        return 1;
    }
    #pragma GCC diagnostic pop
    """
    bint rb_reset_bytes(PyObject *, Py_ssize_t size)

cdef enum:
    LEAST_REUSED = 2  # Python shares the shorter ones.
    MOST_REUSED = 1 << 20


# Two, because a loop still has the last message while it asks for the next.
cdef struct Payloads:
    PyObject *lent[2]
    size_t capacity[2]
    bint turn
    PyObject *messages[2]


cdef inline bint is_reused(size_t size) noexcept:
    return LEAST_REUSED <= size <= MOST_REUSED


cdef inline bytes copy_payload(Payloads *payloads, rb_bytes data):
    if not is_reused(data.size):
        return PyBytes_FromStringAndSize(<const char *>data.data, data.size)
    cdef bint turn = not payloads.turn
    cdef size_t capacity = payloads.capacity[turn]
    cdef bytes copy
    payloads.turn = turn
    # A payload that the program keeps should not take much more memory than its size.
    if capacity - capacity // 4 <= data.size <= capacity:
        if rb_reset_bytes(payloads.lent[turn], data.size):
            copy = <bytes>payloads.lent[turn]
            memcpy(PyBytes_AS_STRING(copy), data.data, data.size)
            return copy
    copy = PyBytes_FromStringAndSize(<const char *>data.data, data.size)
    Py_INCREF(copy)
    Py_XDECREF(payloads.lent[turn])
    payloads.lent[turn], payloads.capacity[turn] = <PyObject *>copy, data.size
    return copy


cdef inline Message spare_message(Payloads *payloads):
    """The one that had the `bytes` whose turn is next, now without them; or None."""
    cdef PyObject *spare = payloads.messages[not payloads.turn]
    # A dict may hold anything, and freeing that could run any code.
    if not spare or spare.ob_refcnt != 1 or type((<Message>spare).stored_headers) is dict:
        return None
    (<Message>spare).data = None
    return <Message>spare


cdef inline void keep_message(Payloads *payloads, Message message) noexcept:
    """It has the last payload that was copied. This may run any code."""
    cdef PyObject *last = payloads.messages[payloads.turn]
    Py_INCREF(message)
    payloads.messages[payloads.turn] = <PyObject *>message
    Py_XDECREF(last)


cdef inline void forget_payloads(Payloads *payloads) noexcept:
    cdef int turn
    for turn in range(2):
        Py_CLEAR(payloads.lent[turn])
        payloads.capacity[turn] = 0
        Py_CLEAR(payloads.messages[turn])
