"""Matches the replies that come to a publisher with the requests that wait for them."""

cimport cython
from libc.stdint cimport uint64_t

from c_mq cimport RB_NO_RESPONDERS, rb_record
from rbmq._client.receiving cimport Receiving
from rbmq._wire.message cimport Message
from rocketnet._core.calls cimport check_ours, deadline_after

from rbmq._wire.errors import NoResponders
from rocketbufs import Closed
from rocketnet._core import SystemRefusal

cdef enum:
    MOST_UNHEARD = 65536


cdef extern from "sys/random.h" nogil:
    ssize_t getrandom(void *, size_t, unsigned flags)


@cython.final
cdef class Replies(Receiving):
    """Tokens are random, so a late reply finds nobody, and one request tells nothing of the next.

    A reply has its request's topic. One on another topic is from a subscriber that has not been
    asked, and perhaps may not be.
    """

    cdef dict awaited  # by token: the request's topic, until the reply has come
    cdef public list arrived  # if it is a list, the tokens that `sort` has filled
    cdef readonly dict unheard  # the tokens of the last requests that no subscriber matched

    def __cinit__(self):
        self.awaited = {}
        self.unheard = {}

    def expect(self, topic):
        cdef uint64_t token
        if getrandom(&token, sizeof(token), 0) != sizeof(token):
            raise SystemRefusal("cannot draw a random number for a request")
        self.awaited[token] = topic
        return token

    def forget(self, token):
        self.awaited.pop(token, None)

    cpdef sort(self):
        """Takes in all that has arrived."""
        cdef rb_record record
        cdef Message message
        check_ours(self)
        while self.poll(&record):
            message = self.take(&record)
            token = message.envelope.token
            if self.awaited.get(token) == message.topic:
                self.awaited[token] = message
                if self.arrived is not None:
                    self.arrived.append(token)

    def collect(self, token, timeout):
        """Waits for the reply. Any number of threads may, each for its own."""
        cdef uint64_t deadline = deadline_after(timeout)
        while True:
            self.sort()
            if isinstance(self.awaited[token], Message):
                break
            if not self.readable_in:
                raise Closed("the publisher is closed")
            self.sleep(deadline, "a reply")
        cdef Message message = self.awaited[token]
        if message.kind == RB_NO_RESPONDERS:
            if len(self.unheard) >= MOST_UNHEARD:
                for old in list(self.unheard)[:MOST_UNHEARD // 2]:
                    self.unheard.pop(old, None)
            self.unheard[token] = None
            raise NoResponders(
                f"no subscriber matches {message.topic!r}; start the service, or check the topic"
            )
        return message
