"""Copies payloads into `bytes`, using one again once the program has let go of it.

Past the sizes that Python's own allocator serves, malloc and free cost more than the copy.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.string cimport memcpy

from c_mq cimport rb_bytes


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
    LEAST_REUSED = 448
    MOST_REUSED = 1 << 20


# Two, because a loop still has the last message while it asks for the next.
cdef struct Payloads:
    PyObject *lent[2]
    size_t capacity[2]
    bint turn


cdef inline bytes copy_payload(Payloads *payloads, rb_bytes data):
    if not LEAST_REUSED <= data.size <= MOST_REUSED:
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


cdef inline void forget_payloads(Payloads *payloads) noexcept:
    cdef int turn
    for turn in range(2):
        Py_XDECREF(payloads.lent[turn])
        payloads.lent[turn], payloads.capacity[turn] = NULL, 0
