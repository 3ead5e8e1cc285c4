from libc.stdint cimport uint8_t, uint32_t, uint64_t


cdef extern from "base/status.h" nogil:
    cdef enum rb_status:
        RB_OK
        RB_AGAIN
        RB_CLOSED
        RB_LOST
        RB_FULL
        RB_TOO_LARGE
        RB_MISUSE
        RB_SYSTEM
        RB_UNAVAILABLE
        RB_EVICTED
        RB_STORAGE

    const char *rb_failure()


cdef extern from "base/clock.h" nogil:
    const uint64_t RB_MILLISECOND
    const uint64_t RB_SECOND
    const uint64_t RB_NEVER
    const uint64_t RB_PARK
    uint64_t rb_now()
    uint64_t rb_wall_time()
    uint64_t rb_coarse_now()


cdef extern from "base/fifo.h" nogil:
    cdef struct rb_fifo:
        pass

    size_t rb_fifo_size(const rb_fifo *)
    void *rb_fifo_front(const rb_fifo *)
    void rb_fifo_append(rb_fifo *, const void *data, size_t size)
    void rb_fifo_drop(rb_fifo *, size_t size)
    void rb_fifo_clear(rb_fifo *)
    void rb_fifo_free(rb_fifo *)


cdef extern from "base/map.h" nogil:
    cdef struct rb_map_slot:
        uint64_t key
        void *value

    cdef struct rb_map:
        rb_map_slot *slots
        size_t capacity
        size_t count

    void *rb_map_get(const rb_map *, uint64_t key)
    void rb_map_put(rb_map *, uint64_t key, void *value)
    void rb_map_remove(rb_map *, uint64_t key)
    void rb_map_free(rb_map *)


cdef extern from "base/parking.h" nogil:
    cdef struct rb_lot

    uint64_t rb_parking_take()
    rb_lot *rb_lot_create(int bell)
    uint64_t rb_lot_take(rb_lot *)
    void rb_lot_destroy(rb_lot *)


cdef extern from "base/process.h" nogil:
    uint32_t rb_generation


cdef extern from "base/region.h" nogil:
    cdef struct rb_region:
        uint64_t size

    rb_region *rb_region_alias(const rb_region *)
    bint rb_region_secede(rb_region *, uint64_t position, uint64_t size)
    rb_region *rb_region_ref(rb_region *)
    void rb_region_unref(rb_region *)
    uint8_t *rb_region_at(const rb_region *, uint64_t position)


cdef extern from "base/mailbox.h" nogil:
    cdef struct rb_mailbox
    cdef struct rb_notice:
        pass

    rb_mailbox *rb_mailbox_create()
    void rb_mailbox_bind(rb_mailbox *, rb_notice *, uint64_t token)
    rb_status rb_mailbox_descriptor(rb_mailbox *, int *fd)
    rb_status rb_mailbox_take(rb_mailbox *, uint64_t deadline, uint64_t *token)
    void rb_mailbox_close(rb_mailbox *)
    void rb_mailbox_destroy(rb_mailbox *)
