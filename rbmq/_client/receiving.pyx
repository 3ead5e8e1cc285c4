"""The calls of a subscriber that run for each message, across any number of connections."""

cimport cython

from c_base cimport RB_LOST, RB_NEVER, rb_generation, rb_status, rb_wall_time
from c_mq cimport (
    RB_DEALT,
    RB_GAP,
    RB_LOG_END,
    RB_LOG_FAULT,
    RB_PLACE,
    RB_REQUEST,
    RB_REWOUND,
    RB_UNKNOWN_COUNT,
    rb_after_handling,
    rb_bytes_equal,
    rb_has_reply_subject,
    rb_hash_bytes,
)
from rbmq._client.hand cimport count_dealt, count_runs, dealt_among
from rbmq._client.inbox cimport advance, most_pinned, pass_over, payload_in, take_payload
from rbmq._client.payloads cimport forget_payloads, is_reused, keep_message, spare_message
from rbmq._wire.encoding cimport copy_of, decode_text, encode_text, view_of
from rbmq._wire.message cimport new_message, set_reply_subject_aside
from rocketbufs._streams.reader cimport catch_up, release, see_more, unread
from rocketnet._core.calls cimport again, bounded, check_ours, deadline_after, time_left

from functools import partial

from rbmq._client.gaps import Gap, Gaps
from rbmq._wire.errors import LogError
from rocketbufs import BufferFull, Closed, ConnectionLost

cdef enum:
    TOPIC_SLOTS = 1024


cdef inline uint64_t limit_of(object max_messages) except 0:
    return RB_NEVER if max_messages is None else bounded(max_messages, "max_messages", 1, RB_NEVER)


cdef int pass_spent(Receiving self, rb_record *record) except -1:
    """Passes over the message that was found, and those after it that make one gap with it."""
    cdef Inbox inbox = self.inbox
    cdef uint64_t first = self.place.offset, count = 0
    cdef uint64_t until = inbox.reader.skipped_at if is_outrun(self) else 0
    if inbox.large is None:
        see_more(inbox)
    while not count or (
        is_next_message(self, record)
        and self.place.offset == first + count
        and (inbox.position < until if until else rb_has_expired(record, self._skew))
    ):
        self.pass_message(record)
        count += 1
    if until and inbox.position >= until:
        self.spared = self.place.offset
    offsets = (first, first + count - 1, self.shard) if self.reads_log else ()
    self._gaps.note_passed(Gap("dropped" if until else "expired", count, *offsets))
    return check_ours(self)


cdef object why_no_more(Receiving self):
    if self._is_at_end and not self.closed:
        return EOFError(f"{self.session.label} has received all that is before its end")
    return Closed(f"the {getattr(self, '_kind', None) or 'subscriber'} is closed")


cdef inline bint is_plainly_timeout(object timeout) except -1:
    if type(timeout) is float:
        return <double>timeout >= 0
    return timeout is None or (type(timeout) is int and timeout >= 0)


cdef inline Receiving source_of_batch(Receiving self, rb_record *record, object timeout):
    if self.sources is None and is_plainly_timeout(timeout) and is_ready(self, record):
        return self
    cdef Receiving source = self.source_of_next(record, timeout)
    if self.sources is not None:
        self.sources.end_turn()
    return source


cdef inline Message next_message(Receiving self):
    cdef rb_record record
    cdef Receiving source
    if self.sources is None and is_ready(self, &record):
        return self.take(&record)
    if (source := ALONE.find(self, &record, RB_NEVER)) is not None:
        return source.take(&record)
    raise StopIteration


@cython.final
@cython.internal
cdef class Messages:
    """A subscriber's iterator. Its Python subclass would look `__next__` up for every message."""

    cdef Receiving source

    def __cinit__(self, Receiving source not None):
        self.source = source

    def __iter__(self):
        return self

    def __next__(self):
        return next_message(self.source)


cdef class Sources:
    """These are the ways of a reader that has no others."""

    cdef Receiving find(self, Receiving first, rb_record *record, uint64_t deadline):
        check_ours(first)
        while first.sources is None:  # It may get some while it waits.
            if first.poll(record):
                return first
            if not first.readable_in:
                return None
            first.sleep(deadline, "a message")
        return first.sources.find(first, record, deadline)

    cdef Receiving find_now(self, Receiving first, rb_record *record):
        return first if first.poll(record, False) else None

    cdef void end_turn(self) noexcept:
        pass


cdef Sources ALONE = Sources()


cdef class Receiving(Handle):
    def __cinit__(self):
        self.later = []
        self._hand = Hand()
        self.topic, self.spared = "", RB_NEVER

    def __dealloc__(self):
        forget_payloads(&self.payloads)

    cdef bint heed(self, const rb_record *note) except -1:
        """Acts on a note. One that ends the reading stays, for every later call."""
        if note.size > self.inbox.capacity:
            raise ConnectionLost("the broker sent a note that is larger than the buffer")
        if note.kind == RB_PLACE or note.kind == RB_DEALT:
            note_place(self, note)
            pass_over(self.inbox, note)
        elif note.kind == RB_GAP:
            self.pass_gap(note)
        elif note.kind == RB_LOG_END:
            self.place = Place(note.envelope.address, 0, True)
            self.readable_in, self._is_at_end = 0, True
        else:
            raise LogError(f"{self.session.label} cannot read on: {decode_text(note.payload)}")
        return 0

    cdef int discard(self, const rb_record *record) except -1:
        """For what the broker sent before it rewound the reading."""
        cdef Inbox inbox = self.inbox
        self.rewinds -= record.kind == RB_PLACE and record.envelope.token == RB_REWOUND
        pass_over(inbox, record)
        inbox.head = inbox.position
        return 0

    cdef int pass_gap(self, const rb_record *note) except -1:
        """Moves past the note first, because the program's callback may raise, or receive."""
        cdef uint64_t start = note.envelope.address, count = note.envelope.token
        cdef bint is_counted = count != RB_UNKNOWN_COUNT
        cdef uint64_t end = start + count if is_counted else start
        reason = decode_text(note.payload)
        pass_over(self.inbox, note)
        first = last = shard = None
        if self.reads_log:
            self.place, self._received = Place(end, 0, True), end
            first, last = start if is_counted else None, end - 1
            shard = self.shard
        self._gaps.tell(Gap(reason, count if is_counted else None, first, last, shard))
        return check_ours(self)

    cdef int turn_to_next_inbox(self) except -1:
        """A later one comes only once this one's subscription is over, so no more can arrive."""
        cdef Inbox done = self.inbox, inbox = self.later[0]
        if inbox.origin == done.origin:
            inbox.carry_on_from(done)
        else:
            self.run.left = 0
        self.inbox = self.later.pop(0)
        done.close()
        self.session.poke()  # It may be waiting for the room to attach another.
        if inbox.follows_gap:
            self._gaps.tell(Gap("away"))
        return check_ours(self)

    cdef bint poll(self, rb_record *record, bint passes_gaps=True) except -1:
        """Whether there is a next record, in this inbox or a later one."""
        while self.readable_in:
            if not self.inbox.find(record):
                if self.inbox.overhead:
                    release(self.inbox)
                if not self.later or (self.later[0].follows_gap and not passes_gaps):
                    break
                self.turn_to_next_inbox()
            elif self.rewinds and record.kind != RB_LOG_FAULT:
                self.discard(record)
            elif record.kind == RB_GAP and not passes_gaps:
                break
            elif record.kind >= RB_PLACE:
                self.heed(record)
            elif is_given_back(self):
                self.run.left -= 1
                pass_over(self.inbox, record)
            elif not is_spent(self, record):
                return True
            elif passes_gaps:
                pass_spent(self, record)
            else:
                break
        return False

    cdef int pass_message(self, const rb_record *record) except -1:
        self.take(record)
        return 0

    cdef int sleep(self, uint64_t deadline, str awaited) except -1:
        """Until more has come than `poll` has just seen."""
        cdef Inbox inbox = self.inbox
        self._hand.note_idle()
        cdef rb_status status = inbox.await_more(deadline)
        check_ours(self)
        if not inbox.is_open:
            return 0
        if status != RB_LOST:
            return again(status, deadline, awaited)
        try:
            self.session.await_connection(
                inbox.link, time_left(deadline), unless=partial(self._is_followed, inbox)
            )
        except Closed:
            self.readable_in = 0
        return 0

    def _is_followed(self, inbox):
        return inbox is not self.inbox or bool(self.later)

    cdef Receiving source_of_next(self, rb_record *record, object timeout):
        """Finds the next record, here or on another shard."""
        cdef Receiving source = ALONE.find(self, record, deadline_after(timeout))
        if source is None:
            raise why_no_more(self)
        return source

    cdef int turn_to(self, rb_bytes encoded) except -1:
        cdef size_t slot = rb_hash_bytes(0, encoded) % TOPIC_SLOTS
        cdef str topic = <str>self.topics[slot]
        if not rb_bytes_equal(encode_text(topic), encoded):
            self.topics[slot] = topic = decode_text(encoded)
        self.encoded_topic, self.topic = encode_text(topic), topic
        return 0

    cdef Message take(self, const rb_record *record, bint in_batch=False, Message message=None):
        """It fills `message`, if that is given."""
        cdef Inbox inbox = self.inbox
        if not rb_bytes_equal(record.topic, self.encoded_topic):
            self.turn_to(record.topic)
        cdef bytes headers = None
        if record.headers.size:
            headers = copy_of(rb_after_handling(record.headers))
        cdef bint is_plain = message is None and self.copies and not (in_batch or record.kind)
        cdef bint is_kept = is_plain and is_reused(record.payload.size)
        if is_kept and (message := spare_message(&self.payloads)) is not None:
            is_kept = message.is_made = False
        data = take_payload(inbox, record, &self.payloads, self.copies)
        if message is None:
            message = new_message(self.topic, data, headers)
        else:
            message.topic, message.data, message.stored_headers = self.topic, data, headers
        message.place, message.time = self.place.offset, self.place.time
        message.shard_number = self.shard
        self.place.offset += 1
        self._received = self.place.offset
        if record.kind:
            message.kind, message.envelope = record.kind, record.envelope
            message.responder = self.responder if record.kind == RB_REQUEST else None
            if rb_has_reply_subject(record):
                set_reply_subject_aside(message)
        if inbox.large is None:
            advance(inbox, record.size)
        else:
            inbox.large = None
        if self.run.left:
            self.run.left -= 1
            if count_dealt(self._hand, record.size) and not in_batch:
                self._hand.note_received(inbox, record.size)
        # Last, because making a memoryview may run the collector, and so anything.
        if not self.copies:
            message.data = memoryview(data)
        elif is_kept:
            keep_message(&self.payloads, message)
        return message

    def receive(self, timeout=None):
        """The next message."""
        cdef rb_record record
        # This saves reading the clock.
        if self.sources is None and is_plainly_timeout(timeout) and is_ready(self, &record):
            return self.take(&record)
        return self.source_of_next(&record, timeout).take(&record)

    def _receive_now(self):
        """The next message if it has arrived and no gap is before it, or None."""
        cdef rb_record record
        cdef Receiving source
        check_ours(self)
        if self.sources is not None:
            source = self.sources.find_now(self, &record)
            return None if source is None else source.take(&record)
        return self.take(&record) if is_ready(self, &record) or self.poll(&record, False) else None

    def __iter__(self):
        return Messages(self)

    def __next__(self):
        return next_message(self)

    def receive_many(self, max_messages=None, *, timeout=None):
        """Wait for one message, then take those that have arrived, as a list, from one shard."""
        cdef uint64_t most = limit_of(max_messages)
        cdef list messages = []  # Making it may run the collector, so not once a record is found.
        cdef rb_record record
        return source_of_batch(self, &record, timeout).take_many(messages, &record, most)

    cdef list take_many(self, list messages, rb_record *record, uint64_t most):
        cdef uint64_t left = most
        # A list that is kept while the next is asked for must leave room for that one.
        cdef uint64_t room = RB_NEVER if self.copies else most_pinned(self.inbox)
        if self.inbox.large is None:
            see_more(self.inbox)
        while True:
            room -= min(room, record.size)
            messages.append(self.take(record, True))
            left -= 1
            if not (left and is_ready(self, record) and record.size <= room):
                self._hand.note_batch(most)
                return messages

    def _receive_columns(self, max_messages, timeout):
        """As `receive_many`, but copied straight from the buffer into columns."""
        cdef uint64_t most = limit_of(max_messages)
        cdef Columns columns = Columns()
        cdef rb_record record
        return source_of_batch(self, &record, timeout).take_columns(columns, &record, most)

    cdef object take_columns(self, Columns columns, const rb_record *first, uint64_t most):
        cdef rb_bytes records
        cdef Inbox inbox = self.inbox
        cdef Run run = self.run
        if inbox.large is None:
            see_more(inbox)
            records = rb_bytes(unread(inbox), max(inbox.head - inbox.position, first.size))
        else:
            records = view_of(inbox.large)
        run.passed, self.spared = 0, RB_NEVER
        cdef int64_t now = <int64_t>rb_wall_time() + self._skew
        if self._hand.is_member:
            records.size = count_runs(records, most, self._hand.round, now, &run)
        cdef size_t size = columns.fill(records, most, now, &self.place, payload_in, <void *>inbox)
        if inbox.large is None:
            advance(inbox, size)
        inbox.large = None
        self.run, self._received = run, self.place.offset
        self._hand.received += run.passed
        self._hand.note_batch(most)
        columns.shard = self.shard
        return columns

    @property
    def _skipped(self):
        return max([inbox.skipped_before + inbox.skipped for inbox in self._inboxes], default=0)

    @property
    def _inboxes(self):
        return [] if self.inbox is None else [self.inbox, *self.later]

    @property
    def _is_closed(self):
        return self.closed

    def _prepare(self, session, responder, bint copies):
        self.topics = [""] * TOPIC_SLOTS
        self.session, self.responder, self.copies = session, responder, copies
        self._gaps = Gaps(session)

    def _add_inbox(self, Inbox inbox not None):
        """One that brought nothing, and is not being read, gives way to it."""
        cdef Inbox idle = None
        if self.closed:
            inbox.close()
        elif self.inbox is None:
            self.inbox = inbox
            self.readable_in = rb_generation
        else:
            if self.later and not self.later[-1].unread_size:
                idle = self.later.pop()
                inbox.follows_gap |= idle.follows_gap
            self.later.append(inbox)
        if idle is not None:
            idle.close()
        self.session.stir()

    def _leave_hand(self):
        """Gives up all that was dealt and not received, and returns that as records to return."""
        return self._peek_at_hand(True)

    def _peek_at_hand(self, bint leaves=False):
        cdef bytearray records = bytearray()
        cdef Inbox inbox, last = self.later[-1] if self.later else self.inbox
        cdef Run run = self.run
        cdef uint32_t round = self._hand.round
        if self._hand.is_member and last is not None and not self.closed:
            if self.inbox.origin == last.origin:
                self.inbox.copy_unread(records)
            else:
                run.left = 0
            for inbox in self.later:
                if inbox.origin == last.origin:
                    inbox.copy_unread(records)
        if leaves and last is not None:
            self._hand.start_over()
        return dealt_among(records, run, round)

    def _pass_given_back(self):
        """Frees the room of what it has given back, without waiting for the program to receive."""
        cdef rb_record record
        try:
            self.poll(&record, False)
        except BufferFull:  # The program will hear of that itself.
            pass

    def _note_shard(self, uint8_t shard):
        self.shard = shard

    def _stop_reading(self):
        self.readable_in = 0

    def _replace_inbox(self, Inbox inbox not None):
        """Drops all that has not been received, and returns the offset of that, if it is known."""
        cdef Inbox old = self.inbox
        cdef rb_record record
        self.reads_log = True
        if self.news is not None:
            inbox.bind(self.news, 0)
        if old is not None and not self.closed:
            # Its notes may say that the reading had passed offsets that retention has now removed.
            if old.is_open and old.large is None and not self.rewinds:
                catch_up(old)
                is_ready(self, &record)
            self.inbox, self.rewinds = inbox, 0
        else:
            self._add_inbox(inbox)
        offset = self.place.offset if self.place.is_known else None
        if old is not None:
            old.close()
        return offset

    def _rewind(self):
        """Drops all that comes until the broker has rewound the reading. Returns the offset to
        rewind to, if it is known, and `_received`."""
        self.rewinds += 1
        self.inbox.head = self.inbox.position  # so that every record goes through `poll`
        return self.place.offset if self.place.is_known else None, self._received

    def _close_inboxes(self):
        if not self.closed:
            self._hand.tell_last()
        self.closed = True
        self.readable_in = 0
        forget_payloads(&self.payloads)
        for inbox in self._inboxes:
            inbox.close()
