"""Topics and headers, between Python objects and their bytes in a record."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from c_mq cimport (
    RB_HEADER_BOOL,
    RB_HEADER_BYTES,
    RB_HEADER_FLOAT,
    RB_HEADER_INT,
    RB_HEADER_STRING,
    RB_MAX_HEADER_NAME,
    RB_MAX_HEADERS,
    rb_header,
    rb_header_append,
    rb_header_next,
    rb_is_inbox,
    rb_topic_fault,
)

import sys
from numbers import Integral, Real

from rbmq._wire.errors import InvalidTopic
from rocketbufs import MessageTooLarge
from rocketnet._core import UsageError

cdef union Number:
    int64_t integer
    double real
    uint8_t flag


cdef rb_bytes encode_text(object text) except *:
    """The bytes live as long as `text`."""
    cdef Py_ssize_t size
    cdef const char *data = PyUnicode_AsUTF8AndSize(text, &size)
    return rb_bytes(<const uint8_t *>data, size)


cdef str decode_text(rb_bytes encoded):
    return PyUnicode_DecodeUTF8(<const char *>encoded.data, encoded.size, "replace")


cdef int refuse_topic(str text, bint is_pattern, const char *fault) except -1:
    shown = repr(text) if len(text) <= 80 else f"{text[:60]!r}..."
    raise InvalidTopic(f"the {'pattern' if is_pattern else 'topic'} {shown} {fault.decode()}")


cdef rb_bytes encode_topic(object topic, bint is_pattern) except *:
    cdef rb_bytes encoded
    if not isinstance(topic, str):
        raise TypeError(
            f"a {'pattern' if is_pattern else 'topic'} is a str, not {type(topic).__name__}"
        )
    try:
        encoded = encode_text(topic)
    except UnicodeEncodeError:
        refuse_topic(str(topic), is_pattern, "has a lone surrogate, so it is not UTF-8")
    cdef const char *fault = rb_topic_fault(encoded, is_pattern)
    if fault:
        refuse_topic(str(topic), is_pattern, fault)
    return encoded


cdef int check_encoded_topic(rb_bytes topic) except -1:
    cdef const char *fault = rb_topic_fault(topic, False)
    return refuse_topic(decode_text(topic), False, fault) if fault else 0


def check_topic(topic):
    encode_topic(topic, False)


def is_inbox(str pattern not None):
    return rb_is_inbox(encode_text(pattern))


def check_pattern(pattern):
    encode_topic(pattern, True)


cdef rb_bytes encode_header_name(object name) except *:
    if not isinstance(name, str):
        raise TypeError(f"a header's name is a str, not {type(name).__name__}")
    cdef rb_bytes encoded = encode_text(name)
    if encoded.size > RB_MAX_HEADER_NAME:
        raise MessageTooLarge(
            f"the name of the header {name[:60]!r}... is longer than {RB_MAX_HEADER_NAME} bytes"
        )
    return encoded


cdef bint is_integer(object value) except -1:
    """NumPy calls a timedelta64 integral too, but its number means nothing without its unit."""
    return isinstance(value, Integral) and hasattr(value, "__index__")


cdef int encode_value(rb_header *header, Number *number, object name, object value) except -1:
    cdef int overflow
    header.value = rb_bytes(<const uint8_t *>number, 8)
    if isinstance(value, str):
        header.type = RB_HEADER_STRING
        header.value = encode_text(value)
    elif isinstance(value, bool):
        header.type = RB_HEADER_BOOL
        header.value.size = 1
        number.flag = value is True
    elif isinstance(value, bytes):
        header.type = RB_HEADER_BYTES
        header.value = view_of(<bytes>value)
    elif isinstance(value, int) or not isinstance(value, float) and is_integer(value):
        header.type = RB_HEADER_INT
        number.integer = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            raise UsageError(f"the header {name!r} does not fit 64 bits; send it as a str")
    elif isinstance(value, float) or isinstance(value, Real) and not isinstance(value, Integral):
        header.type = RB_HEADER_FLOAT
        number.real = value
    elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.bool_):
        encode_value(header, number, name, True if value else False)
    else:
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"the header {name!r} is a {kind}; use str, bytes, int, float or bool")
    return 0


cdef int refuse_headers() except -1:
    raise MessageTooLarge(
        f"a message's headers take more than {RB_MAX_HEADERS} bytes; put the rest in its payload"
    )


cdef rb_bytes encode_headers(object headers, uint8_t *space) except *:
    """`space` has RB_MAX_HEADERS bytes."""
    cdef rb_bytes encoded = rb_bytes(space, 0)
    cdef rb_header header
    cdef Number number
    if headers is None:
        return encoded
    if type(headers) is not dict:
        if not hasattr(headers, "items"):
            raise TypeError(f"headers are a mapping, not {type(headers).__name__}")
        headers = dict(headers.items())
    for name, value in (<dict>headers).items():
        header.name = encode_header_name(name)
        encode_value(&header, &number, name, value)
        if not rb_header_append(space, &encoded.size, &header):
            refuse_headers()
    return encoded


cdef object decode_value(const rb_header *header):
    cdef Number number
    if header.type == RB_HEADER_STRING:
        return decode_text(header.value)
    if header.type == RB_HEADER_BYTES:
        return copy_of(header.value)
    if header.type == RB_HEADER_BOOL:
        return header.value.data[0] != 0
    memcpy(&number, header.value.data, 8)
    if header.type == RB_HEADER_INT:
        return number.integer
    return number.real


cdef dict decode_headers(rb_bytes encoded):
    cdef dict headers = {}
    cdef rb_header header
    while rb_header_next(&encoded, &header):
        headers[decode_text(header.name)] = decode_value(&header)
    return headers
