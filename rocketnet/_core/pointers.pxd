cdef int check_exporter(object data) except -1


cdef inline int refuse_pointers(object data) except -1:
    """Raises TypeError if `data` is a buffer that holds addresses. Anything else passes."""
    return 0 if type(data) is bytes or type(data) is str else check_exporter(data)
