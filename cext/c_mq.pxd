from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from c_base cimport rb_notice, rb_status
from c_buffer cimport rb_conn


cdef extern from "mq/record.h" nogil:
    enum:
        RB_MAX_HEADER_NAME
        RB_MAX_HEADERS

    cdef enum rb_header_type:
        RB_HEADER_STRING
        RB_HEADER_BYTES
        RB_HEADER_INT
        RB_HEADER_FLOAT
        RB_HEADER_BOOL

    cdef struct rb_bytes:
        const uint8_t *data
        size_t size

    cdef enum rb_kind:
        RB_PLAIN
        RB_REQUEST
        RB_REPLY
        RB_NO_RESPONDERS
        RB_PADDING
        RB_PLACE
        RB_LOG_END
        RB_LOG_FAULT
        RB_GAP
        RB_DEALT
        RB_DEPOSIT
        RB_FORGET
        RB_RETURNED

    const uint64_t RB_UNKNOWN_COUNT

    cdef struct rb_envelope:
        uint64_t address
        uint64_t token

    cdef struct rb_record:
        uint8_t kind
        rb_envelope envelope
        rb_bytes topic
        rb_bytes headers
        rb_bytes payload
        uint64_t size

    cdef struct rb_header:
        rb_header_type type
        rb_bytes name
        rb_bytes value

    void rb_fetch_ahead(const uint8_t *, size_t size, bint to_write)
    uint64_t rb_record_size(size_t topic, size_t headers, size_t payload)
    uint64_t rb_largest_record(size_t payload)
    bint rb_record_read(const uint8_t *, uint64_t available, rb_record *)
    bint rb_is_padding(const rb_record *record)
    size_t rb_record_wrapping(const rb_record *)
    uint8_t *rb_record_write_label(uint8_t *, rb_bytes topic, rb_bytes headers, size_t payload_size)
    void rb_record_write(uint8_t *, rb_bytes topic, rb_bytes headers, rb_bytes payload)
    void rb_record_write_as(uint8_t *, rb_kind, rb_envelope, rb_bytes, rb_bytes, rb_bytes)
    bint rb_bytes_equal(rb_bytes, rb_bytes)
    bint rb_header_append(uint8_t *headers, size_t *size, const rb_header *)
    bint rb_header_next(rb_bytes *rest, rb_header *)


cdef extern from "mq/topic.h" nogil:
    const char *rb_topic_fault(rb_bytes, bint is_pattern)
    uint64_t rb_hash_bytes(uint64_t hash, rb_bytes)


cdef extern from "mq/handling.h" nogil:
    enum:
        RB_HANDLING_SIZE

    cdef struct rb_handling:
        int64_t expiry
        bint is_urgent

    bint rb_has_handling(rb_bytes headers)
    rb_bytes rb_after_handling(rb_bytes headers)
    void rb_handling_write(uint8_t *, rb_handling)
    bint rb_expires_by(const rb_record *, int64_t time)
    bint rb_has_expired(const rb_record *, int64_t skew)


cdef extern from "mq/foreign.h" nogil:
    enum:
        RB_BY_SUBJECT

    bint rb_has_reply_subject(const rb_record *)
    bint rb_is_answer(const rb_record *)
    bint rb_is_inbox(rb_bytes)
    rb_bytes rb_take_reply_subject(rb_record *)
    bint rb_take_mark(rb_bytes *headers, rb_bytes *original)
    rb_bytes rb_marked_headers(const rb_record *)


cdef extern from "mq/permit.h" nogil:
    cdef struct rb_permit:
        pass

    void rb_permit_add(rb_permit *, rb_bytes pattern)
    void rb_permit_clear(rb_permit *)
    bint rb_permit_allows(rb_permit *, rb_bytes topic)


cdef extern from "mq/column.h" nogil:
    cdef struct rb_column:
        rb_header_type type
        rb_bytes name
        const uint8_t *validity
        const uint8_t *offsets
        bint wide
        const uint8_t *values
        size_t first

    bint rb_column_is_null(const rb_column *, size_t row)
    rb_bytes rb_column_cell(const rb_column *, size_t row)
    bint rb_columns_to_headers(const rb_column *, size_t count, size_t row, uint8_t *, size_t *size)


cdef extern from "mq/log/cursor.h" nogil:
    const uint64_t RB_ANY_OFFSET
    const uint64_t RB_REWOUND

    cdef struct rb_folder:
        uint64_t log_id

    cdef struct rb_copies:
        rb_notice notice

    cdef struct rb_log:
        rb_folder folder
        rb_copies copies
        rb_notice notice

    cdef struct rb_quota:
        pass

    cdef struct rb_retention:
        uint64_t max_age
        uint64_t max_size

    cdef struct rb_file:
        uint64_t first_offset
        uint64_t end

    cdef struct rb_mark:
        uint64_t key
        uint64_t value
        uint64_t run
        uint64_t attempt

    cdef struct rb_commit:
        rb_log **stages
        size_t stage_count
        uint64_t count
        rb_mark mark

    cdef struct rb_log_stats:
        uint64_t first_offset
        uint64_t next_offset
        uint64_t synced_offset
        uint64_t size
        bint has_fault
        bint is_over_quota

    cdef struct rb_span:
        uint64_t offset
        uint64_t time
        uint64_t until
        bint reads_on
        uint64_t sent
        uint64_t until_time

    rb_status rb_log_open(
        const char *, bint, uint64_t id, rb_retention, rb_quota *, rb_log **, uint64_t *cut
    )
    rb_status rb_log_commit(rb_log *, rb_commit *, const rb_bytes *patterns, size_t count)
    rb_status rb_log_find_time(rb_log *, uint64_t *time, uint64_t *offset)
    void rb_log_begin_epoch(rb_log *, uint64_t epoch)
    void rb_log_seal(rb_log *)
    void rb_log_close(rb_log *)
    void rb_log_set_retention(rb_log *, rb_retention)
    void rb_log_set_done(rb_log *, uint64_t offset)
    void rb_log_pin(rb_log *, bint pinned)
    rb_file *rb_log_copy_files(rb_log *, size_t *count)
    rb_log_stats rb_log_read_stats(rb_log *)
    bint rb_log_find_mark(rb_log *, uint64_t key, rb_mark *)
    void rb_log_destroy(rb_log *)


cdef extern from "mq/keeper.h" nogil:
    enum:
        RB_MOST_SHARDS

    cdef struct rb_courier

    cdef struct rb_shard:
        rb_log *log
        rb_courier *courier

    cdef struct rb_keeper:
        const char *name
        uint32_t count
        rb_shard shards[RB_MOST_SHARDS]

    uint32_t rb_shard_of(rb_bytes topic, uint32_t count)


cdef extern from "mq/group.h" nogil:
    cdef struct rb_router:
        rb_quota staged
        rb_quota disk
        rb_notice notice

    cdef struct rb_interest
    cdef struct rb_inlet:
        rb_notice notice

    enum:
        RB_LEAST_COPIES

    cdef struct rb_outlet:
        rb_notice notice
        void *sink

    cdef enum rb_policy:
        RB_BLOCK
        RB_DROP
        RB_DISCONNECT
        RB_DROP_OLDEST
        RB_REPLIES
        RB_READS_LOG
        RB_VAULT

    cdef struct rb_outlet_terms:
        rb_policy policy
        bint resumes
        bint hears_gaps
        uint64_t vault
        rb_permit *permit
        uint64_t deaf_to
        uint64_t express
        bint drops_expired

    cdef struct rb_limits:
        uint64_t publish_rate
        uint64_t deliver_rate
        uint64_t memory
        uint64_t disk
        uint64_t staged
        uint64_t whole_memory

    cdef struct rb_membership:
        uint64_t group
        uint64_t user
        uint64_t key
        const char *name

    cdef struct rb_expiry:
        uint64_t messages
        uint64_t next
        char *group

    cdef struct rb_group_stats:
        char *name
        uint64_t members
        uint64_t backlog
        uint64_t deserted

    cdef struct rb_terms:
        bint of_replies
        bint resumes
        uint64_t user
        uint64_t vault
        rb_permit *permit
        rb_permit *publishing
        rb_keeper *stage
        unsigned sizing
        bint is_checked
        bint is_guarded
        bint is_urgent
        bint is_owed_memory
        uint64_t address

    cdef struct rb_resumption:
        uint64_t key
        uint64_t base
        uint64_t repeats

    cdef struct rb_progress:
        uint64_t safe
        uint64_t routed

    cdef struct rb_traffic:
        uint64_t messages
        uint64_t bytes

    cdef struct rb_router_stats:
        rb_traffic incoming "in"
        rb_traffic outgoing "out"
        rb_traffic crossed
        uint64_t unmatched
        uint64_t held
        uint64_t dropped
        uint64_t expired
        uint64_t memory
        uint64_t disk

    cdef struct rb_inlet_stats:
        rb_traffic traffic
        uint64_t backlog
        uint64_t memory
        uint64_t held_for
        uint64_t held_by
        uint64_t starved_at
        bint busy
        bint done
        bint is_recalled

    cdef struct rb_outlet_stats:
        rb_traffic traffic
        uint64_t backlog
        uint64_t unconfirmed
        uint64_t progress
        uint64_t dropped
        bint full
        bint evicted
        bint over
        bint attached
        bint starved

    rb_router *rb_router_create(uint64_t max_payload, uint64_t patience)
    rb_router *rb_router_create_beside(const rb_router *first, const char *tenant)
    void rb_router_set_limits(rb_router *, rb_limits)
    rb_status rb_router_check_room(const rb_router *, uint64_t size, bint in_reserve)
    void rb_router_charge(rb_router *, uint64_t *charged, uint64_t size)
    void rb_router_note_passed(rb_router *, uint64_t expired, uint64_t dropped)
    rb_router_stats rb_router_read_stats(rb_router *)
    rb_expiry rb_groups_expire(rb_router *, bint at_once)
    rb_group_stats *rb_groups_read_stats(rb_router *, size_t *count)
    void rb_router_begin_closing(rb_router *)
    void rb_router_destroy(rb_router *)
    rb_interest *rb_router_add_log(rb_router *, rb_keeper *, rb_bytes pattern)
    void rb_router_remove_log(rb_router *, rb_interest *)

    rb_status rb_inlet_create(
        rb_router *, rb_conn *, uint32_t bid, uint64_t size, rb_terms, rb_resumption, rb_inlet **
    )
    rb_status rb_inlet_create_replay(rb_router *, rb_log *stage, uint64_t key, rb_inlet **)
    rb_inlet_stats rb_inlet_read_stats(rb_inlet *, bint watch)
    void rb_inlet_set_permits(rb_inlet *, rb_permit *permit, rb_permit *publishing)
    void rb_inlet_stop(rb_inlet *)
    void rb_inlet_pause(rb_inlet *, bint paused)
    rb_progress rb_inlet_retire(rb_inlet *)
    void rb_inlet_destroy(rb_inlet *)

    rb_status rb_outlet_create(
        rb_router *, uint64_t id, uint64_t size, rb_outlet_terms, rb_outlet **
    )
    rb_status rb_outlet_attach(rb_outlet *, rb_conn *, uint32_t bid, uint64_t position)
    void rb_outlet_retire_vault(rb_outlet *)
    void rb_outlet_set_ration(rb_outlet *, uint64_t messages)
    void rb_outlet_set_permit(rb_outlet *, rb_permit *)
    void rb_outlet_detach(rb_outlet *)
    rb_interest *rb_outlet_add_interest(rb_outlet *, rb_bytes, const void *filter)
    rb_interest *rb_outlet_join(rb_outlet *, rb_membership, rb_bytes, const void *filter)
    void rb_outlet_remove_interest(rb_interest *)
    rb_outlet_stats rb_outlet_read_stats(rb_outlet *, bint closely)
    rb_status rb_outlet_read_log(rb_outlet *, rb_log *, rb_span)
    uint64_t rb_outlet_follow(rb_outlet *, uint64_t offset)
    void rb_outlet_stop_reading(rb_outlet *, const char *reason)
    void rb_outlet_tell_absence(rb_outlet *)
    void rb_outlet_evict(rb_outlet *)
    void rb_outlet_destroy(rb_outlet *)


cdef extern from "mq/peer.h" nogil:
    enum:
        RB_TENANT_TRUNKS
        RB_URGENT_TRUNK
        RB_REPLY_TRUNK
        RB_TRUNKS

    cdef enum rb_peer_state:
        RB_PEER_CUT_OFF
        RB_PEER_OPEN
        RB_PEER_PARTED

    cdef struct rb_peer:
        rb_notice notice

    cdef struct rb_peer_stats:
        uint64_t missed[2]
        bint owes

    rb_peer *rb_peer_create(rb_router *, rb_outlet **trunks, uint64_t max_payload)
    void rb_peer_set_state(rb_peer *, rb_peer_state)
    void rb_peer_set_max_payload(rb_peer *, uint64_t)
    rb_interest *rb_peer_add_interest(
        rb_peer *, rb_bytes, const void *filter, const rb_membership *, bint blocks
    )
    void rb_peer_set_blocks(rb_interest *, bint blocks)
    void rb_peer_remove_interest(rb_interest *)
    void rb_peer_set_requester(rb_peer *, uint64_t address, bint is_there)
    rb_peer_stats rb_peer_read_stats(rb_peer *)
    bint rb_peer_recall(rb_peer *)
    void rb_peer_destroy(rb_peer *)
    void rb_inlet_make_trunk(rb_inlet *, uint32_t index, const rb_inlet *elder)
