"""The control plane's handles on NATS connections. `mq/nats/` explains each call."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from c_base cimport rb_fifo, rb_fifo_free, rb_mailbox_bind
from c_nats cimport (
    RB_CALL_CONNECT,
    RB_CALL_JETSTREAM,
    RB_CALL_SUB,
    RB_CALL_UNSUB,
    RB_PULLER_RING_SIZE,
    rb_call,
    rb_nats,
    rb_nats_close,
    rb_nats_destroy,
    rb_nats_dismiss,
    rb_nats_finish_call,
    rb_nats_make,
    rb_nats_message,
    rb_nats_of,
    rb_nats_open_inlet,
    rb_nats_port,
    rb_nats_port_set_info,
    rb_nats_read_call,
    rb_nats_read_state,
    rb_nats_send,
    rb_nats_send_answer,
    rb_nats_set_terms,
    rb_nats_state,
    rb_nats_subscribe,
    rb_nats_terms,
    rb_pull_terms,
    rb_puller,
    rb_puller_add,
    rb_puller_attach,
    rb_puller_create,
    rb_puller_destroy,
    rb_puller_read_state,
    rb_puller_refuse,
    rb_puller_send_answer,
    rb_puller_start,
    rb_puller_state,
)
from c_net cimport rb_link_options, rb_listener_close
from c_queue cimport RB_ACK, RB_HOLD, RB_REJECT, RB_RETRY, rb_verdict
from rbmq._wire.encoding cimport copy_of, view_of
from rbmq._wire.permit cimport Permit, core_of
from rbmq.broker._router cimport Router
from rbmq.broker._routing cimport Inlet, Outlet
from rocketnet._core.acceptor cimport Acceptor
from rocketnet._core.calls cimport Handle, check, failure, is_ours
from rocketnet._core.endpoint cimport Endpoint
from rocketnet._core.link cimport Link
from rocketnet._core.mailbox cimport Mailbox

from collections import namedtuple

from rocketbufs import Closed

PULLER_RING_SIZE = RB_PULLER_RING_SIZE
Call = namedtuple("Call", "verb parts most is_followed")
State = namedtuple("State", "is_over fault unsent")
PullerState = namedtuple("PullerState", "has_jobs fault")
cdef dict VERBS = {
    RB_CALL_CONNECT: "connect",
    RB_CALL_SUB: "sub",
    RB_CALL_UNSUB: "unsub",
    RB_CALL_JETSTREAM: "jetstream",
}
cdef dict VERDICTS = {"ack": RB_ACK, "nak": RB_RETRY, "term": RB_REJECT, "progress": RB_HOLD}


@cython.final
cdef class NatsAcceptor(Acceptor):
    """`info` is the JSON object that each client is greeted with."""

    cdef rb_nats_port port

    def __init__(self, Endpoint listening not None, config, bytes info, uint64_t max_payload):
        cdef rb_link_options options = listening.options(config)
        options.context = &self.port
        self.port.max_payload = max_payload
        self.set_info(info)
        self.listen(listening, options, rb_nats_make)

    def __dealloc__(self):
        if self.listener and is_ours(self):
            rb_listener_close(self.listener)
        if is_ours(self):
            rb_nats_port_set_info(&self.port, NULL)

    def set_info(self, bytes info not None):
        cdef bytes members = info[1:-1]
        rb_nats_port_set_info(&self.port, members)

    def accept_client(self, timeout):
        cdef NatsLink link = NatsLink.__new__(NatsLink)
        link.nats = rb_nats_of(self.take(timeout))
        return link


# Outside the collector, so that what the core points to is sure to outlive it.
@cython.final
@cython.no_gc
cdef class NatsLink(Handle):
    cdef rb_nats *nats
    cdef Router router
    cdef tuple permits

    def __dealloc__(self):
        if self.nats and is_ours(self):
            rb_nats_destroy(self.nats)

    @property
    def id(self):
        return self.nats.id

    @property
    def peer(self):
        return self.nats.link.peer.decode()

    @property
    def credentials(self):
        cdef char *text = self.nats.link.credentials
        return text.decode() if text else None

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when it has a call, and when it is over."""
        rb_mailbox_bind(mailbox.mailbox, &self.nats.notice, token)

    def call(self):
        """The one that waits until `finish_call`, or None."""
        cdef rb_call call
        cdef rb_fifo copy
        memset(&copy, 0, sizeof(copy))
        if not rb_nats_read_call(self.nats, &call, &copy):
            return None
        try:
            parts = copy_of(call.parts[0]), copy_of(call.parts[1]), copy_of(call.parts[2])
        finally:
            rb_fifo_free(&copy)
        return Call(VERBS[call.kind], parts, call.count, call.is_followed)

    def finish_call(self):
        rb_nats_finish_call(self.nats)

    def set_terms(self, options, Permit publishing, Permit subscribing):
        cdef rb_nats_terms terms = rb_nats_terms(
            options.verbose,
            options.pedantic,
            options.headers,
            options.no_responders,
            options.lang == "python3",
            core_of(publishing),
            core_of(subscribing),
        )
        rb_nats_set_terms(self.nats, terms)
        self.permits = publishing, subscribing

    def open_inlet(self, Router router not None, uint64_t size, uint64_t key):
        cdef Inlet inlet = Inlet.__new__(Inlet)
        self.router = inlet.router = router
        check(rb_nats_open_inlet(self.nats, router.router, size, key, &inlet.inlet))
        return inlet

    def subscribe(self, Outlet outlet not None, bytes sid not None, bytes pattern not None):
        check(rb_nats_subscribe(self.nats, outlet.core(), view_of(sid), view_of(pattern)))

    def send(self, bytes text not None):
        rb_nats_send(self.nats, view_of(text))

    def answer(self, bytes subject not None, bytes payload=b"", bytes headers=b""):
        cdef rb_nats_message message
        message.subject = view_of(subject)
        message.reply = view_of(b"")
        message.headers = view_of(headers)
        message.payload = view_of(payload)
        rb_nats_send_answer(self.nats, message)

    def dismiss(self):
        rb_nats_dismiss(self.nats)

    def close(self, bytes error=None):
        rb_nats_close(self.nats, <const char *>error if error else NULL)

    def state(self):
        cdef rb_nats_state state = rb_nats_read_state(self.nats)
        fault = failure() if state.has_fault else None
        return State(state.is_over, fault, state.unsent)


@cython.final
@cython.no_gc
cdef class Puller(Handle):
    cdef rb_puller *puller
    cdef NatsLink link

    def __cinit__(self, NatsLink link not None, bytes name not None):
        self.link = link
        self.puller = rb_puller_create(link.nats, view_of(name))

    def __dealloc__(self):
        self.destroy()

    cdef void destroy(self) noexcept:
        if self.puller and is_ours(self):
            rb_puller_destroy(self.puller)
        self.puller = NULL

    cdef rb_puller *core(self) except NULL:
        if not self.puller:
            raise Closed("the puller is closed")
        return self.puller

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when it has a fault."""
        rb_mailbox_bind(mailbox.mailbox, &self.core().notice, token)

    def attach(self, Link link not None, uint32_t bid):
        check(rb_puller_attach(self.core(), link.conn, bid))

    def start(self):
        rb_puller_start(self.core())

    def add(self, bytes subject not None, pull, size_t most):
        cdef rb_pull_terms terms = rb_pull_terms(
            pull.batch or 1, pull.max_bytes, pull.expires, pull.idle_heartbeat, pull.no_wait
        )
        return rb_puller_add(self.core(), view_of(subject), terms, most)

    def answer(self, uint64_t offset, uint32_t attempt, str verdict, uint32_t delay, bytes reason):
        cdef rb_verdict code = VERDICTS[verdict]
        rb_puller_send_answer(self.core(), offset, attempt, code, delay, view_of(reason))

    def refuse(self, bytes status not None):
        rb_puller_refuse(self.core(), status)

    def state(self):
        cdef rb_puller_state state = rb_puller_read_state(self.core())
        return PullerState(state.has_jobs, failure() if state.has_fault else None)

    def close(self):
        self.destroy()
