/* How the three copies of one shard replicate it and elect its leader. test_replication.py runs it.
 *
 * One process takes any step that is possible, so the steps of the brokers and of etcd interleave
 * in every order. A late message is a step that is taken late, and a partition or a pause is a step
 * that is not taken. Any copy may crash at any time, and one, once, comes back short.
 *
 * `spin -DWITHOUT=RULE` takes one of these rules out. */

#define SYNC_BEFORE_ACK 1        /* A copy counts as far as it has synced. */
#define WAIT_FOR_ALL 2           /* A commit needs every member, and not just two. */
#define SHRINK_IN_ETCD_FIRST 3   /* The leader waits for a member until etcd has removed it. */
#define KEEP_TWO 4               /* The leader leaves two members in the set. */
#define ELECT_TWO 5              /* So does an election. */
#define WAIT_FOR_JOINER 6        /* The leader waits for a joiner before it adds it. */
#define WAIT_WHILE_IN_DOUBT 7    /* It goes on waiting while its swap may still take effect. */
#define JOIN_AT_COMMIT 8         /* A joiner has reached the commit point. */
#define JOIN_AT_EPOCH_START 9    /* It also has all that the leader was elected with. */
#define LEADER_COMPARES 10       /* A deposed leader's swap fails. */
#define ELECTOR_COMPARES 11      /* An election fails if the key has changed since its poll. */
#define MEMBERS_ONLY 12          /* Only members are polled. */
#define STOP_BEFORE_ANSWER 13    /* Who answers a poll no longer leads or follows in that epoch. */
#define DISTRUST_RESTARTED 14    /* A copy is not trusted when its process starts. */
#define TRUST_AT_EPOCH_START 15  /* It is once it has what a joiner needs. */
#define FORGET_OLD_ACKS 16       /* A follower that connects again counts for what it has now. */
#define TWO_ANSWERS 17           /* An untrusted copy needs another's answer to be elected. */
#define LONGEST 18               /* It must also be the longest. */
#define SESSION_OF_ANSWER 19     /* The winner leads in the session in which it answered. */
#define RESTART_ENDS_LEAD 20     /* A leader that restarts must be elected again. */
#define CUT_BY_EPOCH 21          /* A follower cuts its tail where the epochs differ. */
#define NO_OLDER_LEADER 22       /* It never goes back to the leader of an earlier epoch. */
#define SHOW_COMMITTED 23        /* Readers see no further than the commit point. */

#ifndef WITHOUT
#define WITHOUT 0
#endif
#ifndef OFFSETS
#define OFFSETS 2
#endif
#ifndef EPOCHS
#define EPOCHS 3
#endif

#define rule(name) (WITHOUT != name)
#define NOBODY 3
#define only(i) (1 << (i))
#define has(set, i) (((set) >> (i)) & 1)
#define size(set) (has(set, 0) + has(set, 1) + has(set, 2))
#define least(a, b) ((a) < (b) -> (a) : (b))

/* The shard's key in etcd. */
byte epoch = 1, leader = 0, in_sync = 7;
bool is_void;
byte swap; /* The in-sync set that a leader has sent to etcd, and that has yet to arrive. */

typedef Copy {
    byte value[OFFSETS]; /* A leader writes an offset once, so its epoch stands for the message. */
    byte end, synced;
    bool trusted = true;
    byte oldest = 1;     /* The earliest epoch in which it would lead or follow. */
    byte source = NOBODY;

    /* These are zero unless it believes that it leads. */
    bool leads;
    byte start;          /* Its end when it was elected, until that is committed. */
    byte commit;
    byte members;        /* The in-sync set as it last saw it. */
    byte awaited;        /* The members and the joiner. */
    byte acked[3]
};
Copy copy[3];

/* The poll. Of several at once only one can win, and the others just stop copies, so one is enough. */
byte answered, said_trusted, restarted, said_end[3];

/* What no broker knows. */
byte committed[OFFSETS], acknowledged;
bool one_was_short;

hidden byte j, k, reach, count;

#define me copy[i]
#define its copy[me.source]
#define counted(i) (rule(SYNC_BEFORE_ACK) -> copy[i].synced : copy[i].end)
#define is_current(i) (copy[i].leads && (copy[i].oldest == epoch || !rule(LEADER_COMPARES)))
#define holds(i, n) (copy[i].end > n && copy[i].value[n] == committed[n])

inline cut(i, length) {
    for (k : 0 .. OFFSETS - 1) { me.value[k] = (k < length -> me.value[k] : 0) }
    me.end = least(me.end, length);
    me.synced = least(me.synced, length)
}

/* Acknowledgements arrive at once. That loses no case, since the leader may commit late. */
inline report(i) {
    if
    :: me.source != NOBODY ->
        its.acked[i] = counted(i);
        me.trusted = me.trusted ||
            me.end >= its.commit && (me.end >= its.start || !rule(TRUST_AT_EPOCH_START))
    :: me.leads -> me.acked[i] = counted(i)
    :: else
    fi
}

inline stop(i) {
    for (k : 0 .. 2) {
        copy[k].source = (copy[k].source == i -> NOBODY : copy[k].source);
        me.acked[k] = 0
    }
    me.source = NOBODY;
    me.leads = false; me.start = 0; me.commit = 0; me.members = 0; me.awaited = 0
}

inline lead(i) {
    stop(i);
    me.leads = true; me.trusted = true; me.oldest = epoch;
    me.start = me.end; me.members = in_sync; me.awaited = in_sync;
    report(i)
}

inline end_poll() {
    answered = 0; said_trusted = 0; restarted = 0;
    said_end[0] = 0; said_end[1] = 0; said_end[2] = 0
}

inline restart(i, length) {
    cut(i, length);
    stop(i);
    me.trusted = me.trusted && !rule(DISTRUST_RESTARTED);
    restarted = restarted | (answered & only(i));
    if
    :: leader == i && !is_void && !rule(RESTART_ENDS_LEAD) -> lead(i)
    :: else -> is_void = is_void || leader == i; me.oldest = epoch + is_void
    fi
}

inline check() {
    for (k : 0 .. OFFSETS - 1) {
        /* Nothing acknowledged is lost: the leader has it, and so has some member's disk. */
        assert(k >= acknowledged || !copy[leader].leads || holds(leader, k));
        count = 0;
        for (j : 0 .. 2) {
            count = count + (has(in_sync, j) && holds(j, k) && copy[j].synced > k);

            /* Only committed values are read, from a leader, deposed or not, or a follower. */
            reach = (copy[j].source == NOBODY -> copy[j].commit : copy[copy[j].source].commit);
            reach = (rule(SHOW_COMMITTED) -> least(reach, copy[j].end) : copy[j].end);
            assert(k >= reach || k < acknowledged && holds(j, k))
        }
        assert(k >= acknowledged || count > 0)
    }
}

/* Clears what no later step reads, so that the search does not tell such states apart. */
inline forget() {
    for (k : 0 .. 2) {
        copy[k].trusted = copy[k].trusted && epoch < EPOCHS;
        copy[k].members = (is_current(k) -> copy[k].members : 0)
    }
}

#define step(guard, action) :: d_step { guard -> action; forget(); skip }

/* Replication */

inline append(i) { me.value[me.end] = me.oldest; me.end++; report(i) }
inline fetch(i) { me.value[me.end] = its.value[me.end]; me.end++; report(i) }
inline sync(i) { me.synced++; report(i) }

inline follow(i, l) {
    stop(i);
    me.source = l; me.oldest = copy[l].oldest;
    reach = 0;
    do
    :: reach < least(me.end, its.end) &&
       (me.value[reach] == its.value[reach] || !rule(CUT_BY_EPOCH)) -> reach++
    :: else -> break
    od;
    cut(i, reach);
    count = its.acked[i];
    report(i);
    its.acked[i] = (rule(FORGET_OLD_ACKS) || count < its.acked[i] -> its.acked[i] : count)
}

#define is_past(i, f) (copy[i].acked[f] > copy[i].commit)
#define lets(i, f) (!has(copy[i].awaited, f) || is_past(i, f))
#define may_commit(i) (copy[i].leads && is_past(i, i) && (rule(WAIT_FOR_ALL) \
    -> lets(i, 0) && lets(i, 1) && lets(i, 2) : is_past(i, 0) + is_past(i, 1) + is_past(i, 2) > 1))

inline advance(i) {
    if
    :: me.commit == acknowledged -> committed[acknowledged] = me.value[me.commit]; acknowledged++
    :: else -> assert(committed[me.commit] == me.value[me.commit]) /* An offset has one value. */
    fi;
    me.commit++;
    me.start = (me.commit < me.start -> me.start : 0)
}

/* The in-sync set. A deposed leader's swap fails, and so is no step. */

#define may_swap(i) (is_current(i) && !swap && (copy[i].members == in_sync || copy[i].oldest < epoch))
#define may_drop(i, f) (may_swap(i) && has(copy[i].members, f) && \
    (size(copy[i].members) > 2 || !rule(KEEP_TWO)))
#define may_add(i, f) (may_swap(i) && !has(copy[i].members, f) && copy[f].source == i && \
    (has(copy[i].awaited, f) || !rule(WAIT_FOR_JOINER)) && \
    (copy[i].acked[f] >= copy[i].commit || !rule(JOIN_AT_COMMIT)) && \
    (copy[i].acked[f] >= copy[i].start || !rule(JOIN_AT_EPOCH_START)))
#define may_give_up(i) (is_current(i) && copy[i].awaited != copy[i].members && \
    (may_swap(i) || !rule(WAIT_WHILE_IN_DOUBT)))

inline drop(i, f) {
    swap = me.members & ~only(f);
    me.awaited = (rule(SHRINK_IN_ETCD_FIRST) -> me.awaited : swap)
}

inline arrive() {
    in_sync = swap; swap = 0;
    if
    :: rule(ELECTOR_COMPARES) -> end_poll()
    :: else
    fi
}

/* Elections. A lease may end at any time, so the first answer stands for that too. */

inline answer(i) {
    is_void = true;
    if
    :: rule(STOP_BEFORE_ANSWER) -> stop(i); me.oldest = epoch + 1
    :: else
    fi;
    answered = answered | only(i);
    said_trusted = said_trusted | (me.trusted << i);
    said_end[i] = me.end
}

#define is_longest(i) (said_end[i] >= said_end[0] && said_end[i] >= said_end[1] && \
    said_end[i] >= said_end[2])
#define is_eligible(i) (has(answered, i) && (has(said_trusted, i) || \
    (is_longest(i) || !rule(LONGEST)) && \
    (size(answered) > 1 || answered == in_sync || !rule(TWO_ANSWERS))))

/* If the winner alone has answered, the member f stays in the set with it. */
inline elect(i, f) {
    epoch++; leader = i; swap = 0;
    in_sync = (size(answered) > 1 || !rule(ELECT_TWO) -> answered : answered | only(f));
    is_void = has(restarted, i) && rule(SESSION_OF_ANSWER);
    end_poll();
    if
    :: !is_void -> lead(i)
    :: else
    fi
}

#define steps_of_pair(i, f) \
    step(copy[f].leads && copy[i].source != f && \
         (copy[f].oldest >= copy[i].oldest || !rule(NO_OLDER_LEADER)), follow(i, f)) \
    step(may_drop(i, f), drop(i, f)) \
    step(copy[f].source == i && !has(copy[i].awaited, f) && is_current(i), \
         copy[i].awaited = copy[i].awaited | only(f)) \
    step(may_add(i, f), swap = copy[i].members | only(f)) \
    step(is_eligible(i) && has(in_sync, f), elect(i, f))

#define steps_of(i) \
    step(copy[i].leads && copy[i].end < OFFSETS, append(i)) \
    step(copy[i].source != NOBODY && copy[i].end < copy[copy[i].source].end, fetch(i)) \
    step(copy[i].synced < copy[i].end, sync(i)) \
    step(may_commit(i), advance(i)) \
    step(is_current(i) && copy[i].members != in_sync, \
         copy[i].members = in_sync; copy[i].awaited = in_sync) \
    step(may_give_up(i), copy[i].awaited = copy[i].members) \
    step(epoch < EPOCHS && !has(answered, i) && (has(in_sync, i) || !rule(MEMBERS_ONLY)), \
         answer(i)) \
    step(true, restart(i, copy[i].synced)) \
    step(!one_was_short && copy[i].synced > 0, one_was_short = true; restart(i, 0)) \
    step(!one_was_short && copy[i].synced > 1, one_was_short = true; restart(i, 1))

active proctype shard() {
    d_step { lead(0); skip }
    do
    step(true, check())
    step(swap, arrive())
    steps_of(0) steps_of_pair(0, 1) steps_of_pair(0, 2)
    steps_of(1) steps_of_pair(1, 0) steps_of_pair(1, 2)
    steps_of(2) steps_of_pair(2, 0) steps_of_pair(2, 1)
    od
}
