"""Buffers whose bytes are addresses, and others that only look like them."""

import array
import ctypes
import pickle

import numpy as np


def _record(base, *kinds, **attributes):
    fields = [(f"zOP{index}", kind) for index, kind in enumerate(kinds)]
    return type("Record", (base,), {**attributes, "_fields_": fields})


_OBJECTS = np.array(["x", "y"], dtype=object)
_WITH_POINTER = _record(ctypes.Structure, ctypes.c_int, ctypes.c_char_p)

POINTERS = {
    "objects": _OBJECTS,
    "strided objects": np.array([1, 2, 3], dtype=object)[::2],
    "a view of objects": memoryview(_OBJECTS),
    "a cast of objects": memoryview(_OBJECTS).cast("B"),
    "wrapped objects": pickle.PickleBuffer(_OBJECTS),
    "a nested field": np.zeros(2, [("n", "i4"), ("inner", [("o", "O", 2)])]),
    "a field beside a date": np.zeros(2, [("when", "M8[s]"), ("o", "O")]),
    "one record": np.zeros(2, [("n", "i4"), ("o", "O")])[0],
    "a hidden field": np.zeros(2, [("n", "i8"), ("o", "O")])[["n"]],
    "StringDType": np.array(["x" * 40], dtype="T"),
    "char *": ctypes.c_char_p(b"x"),
    "wchar_t *": ctypes.c_wchar_p("x"),
    "void *[]": (ctypes.c_void_p * 2)(),
    "int *": ctypes.pointer(ctypes.c_int()),
    "wrapped int *": pickle.PickleBuffer(ctypes.pointer(ctypes.c_int())),
    "py_object": ctypes.py_object("x"),
    "a function": ctypes.CFUNCTYPE(None)(print),
    "a structure": _WITH_POINTER(),
    "an inherited field": _record(_WITH_POINTER, ctypes.c_int)(),
    "a union": _record(ctypes.Union, ctypes.c_int, ctypes.c_void_p)(),
}

# Each is 16 zero bytes.
DATA = {
    "complex": np.zeros(1, complex),
    "wrapped complex": pickle.PickleBuffer(np.zeros(1, complex)),
    "dates": np.zeros(2, "M8[s]"),
    "text": np.zeros(2, "U2"),
    "wrapped fields": pickle.PickleBuffer(np.zeros(1, [("Oz", "i8"), ("P&X", "f8")])),
    "array": array.array("d", [0, 0]),
    "char[]": ctypes.create_string_buffer(16),
    "a structure": _record(ctypes.Structure, ctypes.c_int64, ctypes.c_double)(),
    "a union": _record(ctypes.Union, ctypes.c_int, ctypes.c_char * 16)(),
}
