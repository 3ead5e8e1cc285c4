"""The control plane's handles on the way from the router to a log's shards."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.string cimport memset

from c_base cimport RB_SECOND, rb_fifo, rb_fifo_free, rb_fifo_front, rb_fifo_size
from c_cluster cimport (
    rb_courier_attach,
    rb_courier_attach_log,
    rb_courier_close,
    rb_courier_create,
    rb_courier_destroy,
    rb_courier_detach,
    rb_courier_review,
    rb_courier_stalled_for,
)
from c_mq cimport RB_MOST_SHARDS, rb_interest, rb_router_add_log, rb_router_remove_log, rb_shard_of
from rbmq._wire.encoding cimport encode_topic
from rbmq.broker._logs.log cimport Log
from rocketnet._core.calls cimport check, is_ours
from rocketnet._core.link cimport Link


def shard_of(str topic not None, uint32_t count):
    return rb_shard_of(encode_topic(topic, False), count)


@cython.final
cdef class Courier(Handle):
    """`mq/courier.h` explains each call."""

    def __cinit__(self):
        self.courier = rb_courier_create()

    def __dealloc__(self):
        if is_ours(self):
            rb_courier_destroy(self.courier)

    def attach(self, Link link not None, uint32_t bid):
        check(rb_courier_attach(self.courier, link.conn, bid))
        self.destination = link

    def attach_log(self, Log log not None):
        rb_courier_attach_log(self.courier, log.log)
        self.destination = log

    def detach(self, destination):
        """Unless it has another by now."""
        if destination is self.destination:
            rb_courier_detach(self.courier)
            self.destination = None

    def stalled_for(self):
        return <double>rb_courier_stalled_for(self.courier) / RB_SECOND

    def review(self):
        cdef rb_fifo keys
        memset(&keys, 0, sizeof(keys))
        rb_courier_review(self.courier, &keys)
        cdef uint64_t *first = <uint64_t *>rb_fifo_front(&keys)
        try:
            return {first[index] for index in range(rb_fifo_size(&keys) // sizeof(uint64_t))}
        finally:
            rb_fifo_free(&keys)

    def close(self):
        rb_courier_close(self.courier)
        self.destination = None


# Outside the collector, so that its shards are sure to outlive it.
@cython.final
@cython.no_gc
cdef class Keeper(Handle):
    """Gives each record to the shard of its topic, which is a `Log` or a `Courier`."""

    def __cinit__(self, shards, str name not None=""):
        self.name = name.encode()
        self.keeper.name = self.name
        self.shards, self.interests = tuple(shards), {}
        if not 0 < len(self.shards) <= RB_MOST_SHARDS:
            raise ValueError(f"a log cannot have {len(self.shards)} shards")
        for shard in self.shards:
            if isinstance(shard, Log):
                self.keeper.shards[self.keeper.count].log = (<Log>shard).log
            else:
                self.keeper.shards[self.keeper.count].courier = (<Courier?>shard).courier
            self.keeper.count += 1

    def __dealloc__(self):
        if self.interests and is_ours(self):
            withdraw(self, ())

    def only(self, shard):
        """One that gives all records to that shard."""
        return Keeper([self.shards[shard]])

    def keep(self, Router router not None, tuple patterns not None):
        """In place of those that it had. A topic that both match is kept throughout."""
        self.router = router
        for pattern in patterns:
            if pattern not in self.interests:
                self.interests[pattern] = <uintptr_t>rb_router_add_log(
                    router.router, &self.keeper, encode_topic(pattern, True)
                )
        withdraw(self, patterns)


cdef int withdraw(Keeper self, tuple spared) except -1:
    for pattern in self.interests.keys() - spared:
        rb_router_remove_log(
            self.router.router, <rb_interest *><uintptr_t>self.interests.pop(pattern)
        )
    return 0
