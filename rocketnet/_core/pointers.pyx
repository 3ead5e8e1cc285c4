"""Refuses buffers whose bytes are addresses: they mean nothing to a peer, and give ours away."""

from cpython.buffer cimport (
    PyBUF_FULL_RO,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from libc.string cimport strchr

import sys


cdef bint format_has_pointers(const char *code) noexcept:
    """Reads a format of PEP 3118, to which ctypes adds `z` and `Z` for its strings."""
    cdef bint in_name = False
    while code and code[0]:
        if code[0] == b":":
            in_name = not in_name
        elif in_name:
            pass
        elif code[0] == b"Z" and code[1] and strchr("efdg", code[1]):  # a complex number
            pass
        elif strchr("OP&XzZ", code[0]):
            return True
        code += 1
    return False


cdef bint ctype_has_pointers(ctypes, kind) except -1:
    if issubclass(kind, ctypes.Array):
        return ctype_has_pointers(ctypes, kind._type_)
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        for base in kind.__mro__:
            for field in vars(base).get("_fields_", ()):
                if ctype_has_pointers(ctypes, field[1]):
                    return True
        return False
    return not issubclass(kind, ctypes._SimpleCData) or kind._type_ in "OPzZ"


cdef bint has_pointers(data) except -1:
    cdef Py_buffer view
    if type(data) is memoryview:
        data = data.obj  # A cast hides the format.
    if type(data) is bytes or type(data) is bytearray or not PyObject_CheckBuffer(data):
        return False
    # NumPy has no format for dates or for StringDType, even as one field of many.
    if (has_objects := getattr(getattr(data, "dtype", None), "hasobject", None)) is not None:
        return has_objects
    # The formats of ctypes leave out inherited fields, and those of unions and packed structures.
    if type(type(data)) is not type and (ctypes := sys.modules.get("ctypes")):
        if isinstance(data, ctypes.Array.__base__):
            return ctype_has_pointers(ctypes, type(data))
    PyObject_GetBuffer(data, &view, PyBUF_FULL_RO)
    try:
        return format_has_pointers(view.format)
    finally:
        PyBuffer_Release(&view)


cdef int check_exporter(object data) except -1:
    if has_pointers(data):
        raise TypeError(
            f"this {type(data).__name__} holds objects or pointers, so its bytes are addresses in "
            "this process and not data; serialise it first"
        )
    return 0
