/* One connection's OpenSSL state. It reads and writes memory, never the socket, so that one system
 * call moves many records, and nothing that has arrived stays unread where epoll cannot see it. */
#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "net/tls/tls.h"

/* ---- Fork and exit ----
 *
 * OpenSSL has locks that no child may inherit while they are held, and frees its tables at exit,
 * when workers still run. So it is called only with the core lock, with the GIL, or with this. */

static pthread_rwlock_t in_use = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static bool exiting;

static void keep_out(void)
{
    pthread_rwlock_wrlock(&in_use);
}

static void let_in(void)
{
    pthread_rwlock_unlock(&in_use);
}

static void start_child(void)
{
    in_use = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static void stop_for_good(void)
{
    keep_out();
    rb_lock();
    exiting = true;
    rb_unlock();
}

/* Left to itself, OpenSSL would tidy up after a thread with no lock at all. */
static void end_worker(void)
{
    if (!exiting) {
        OPENSSL_thread_stop();
        return;
    }
    rb_unlock();
    for (;;)
        pause();
}

static void enter(struct rb_session *session)
{
    pthread_rwlock_rdlock(&in_use);
    pthread_mutex_lock(&session->lock);
    ERR_clear_error();
}

static enum rb_status leave(struct rb_session *session, enum rb_status status)
{
    pthread_mutex_unlock(&session->lock);
    let_in();
    return status;
}

/* ---- OpenSSL's end of the wire ---- */

static BIO_METHOD *wire;

static void fill(struct rb_space *space, const void *bytes, size_t size)
{
    memcpy(space->next, bytes, size);
    space->next += size;
    space->left -= size;
}

static int write_to_wire(BIO *bio, const char *bytes, int size)
{
    struct rb_session *session = BIO_get_data(bio);
    if (size > 0 && (size_t)size <= session->sink.left && !rb_fifo_size(&session->sealed))
        fill(&session->sink, bytes, (size_t)size);
    else
        rb_fifo_append(&session->sealed, bytes, (size_t)size);
    return size;
}

static int read_from_wire(BIO *bio, char *bytes, int most)
{
    struct rb_space *arrived = &((struct rb_session *)BIO_get_data(bio))->arrived;
    size_t size = rb_min((size_t)most, arrived->left);
    BIO_clear_retry_flags(bio);
    if (!size) {
        BIO_set_retry_read(bio);
        return -1;
    }
    memcpy(bytes, arrived->next, size);
    arrived->next += size;
    arrived->left -= size;
    return (int)size;
}

static long control_wire(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

void rb_tls_init(void)
{
    if (wire)
        return;
    /* Handlers run last to first, so these come before OpenSSL's at exit and the core's at fork. */
    OPENSSL_init_ssl(0, NULL);
    atexit(stop_for_good);
    rb_workers_at_end(end_worker);
    pthread_atfork(keep_out, let_in, start_child);
    if (!(wire = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "rocketbufs")))
        abort();
    BIO_meth_set_write(wire, write_to_wire);
    BIO_meth_set_read(wire, read_from_wire);
    BIO_meth_set_ctrl(wire, control_wire);
}

/* ---- Life ---- */

struct rb_session *rb_session_create(SSL_CTX *context, const char *host)
{
    struct rb_session *session = rb_alloc(sizeof *session);
    if (!exiting)
        SSL_CTX_up_ref(session->context = context);
    session->host = host ? rb_strdup(host) : NULL;
    pthread_mutex_init(&session->lock, NULL);
    return session;
}

static bool expect_host(SSL *ssl, const char *host)
{
    X509_VERIFY_PARAM *expected = SSL_get0_param(ssl);
    X509_VERIFY_PARAM_set_hostflags(expected, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    /* OpenSSL's own reading has taken a name such as 10.0.0.5.example for an address. */
    struct in6_addr ip;
    if (inet_pton(AF_INET, host, &ip) == 1)
        return X509_VERIFY_PARAM_set1_ip(expected, (void *)&ip, sizeof(struct in_addr));
    if (inet_pton(AF_INET6, host, &ip) == 1)
        return X509_VERIFY_PARAM_set1_ip(expected, (void *)&ip, sizeof ip);
    return host[0] && X509_VERIFY_PARAM_set1_host(expected, host, 0) &&
           SSL_set_tlsext_host_name(ssl, host);
}

enum rb_status rb_session_start(struct rb_session *session)
{
    if (exiting)
        return rb_fail(RB_LOST, "the process is exiting");
    SSL *ssl = session->ssl = SSL_new(session->context);
    BIO *bio = ssl ? BIO_new(wire) : NULL;
    if (bio) {
        BIO_set_data(bio, session);
        SSL_set_bio(ssl, bio, bio);
    }
    if (!bio || (session->host && !expect_host(ssl, session->host)))
        return rb_fail(RB_LOST, "cannot start TLS: %s", rb_tls_reason());
    (session->host ? SSL_set_connect_state : SSL_set_accept_state)(ssl);
    return RB_OK;
}

void rb_session_destroy(struct rb_session *session)
{
    if (!exiting) {
        SSL_free(session->ssl);
        SSL_CTX_free(session->context);
    }
    pthread_mutex_destroy(&session->lock);
    rb_fifo_free(&session->sealed);
    rb_fifo_free(&session->leaving);
    free(session->host);
    free(session);
}

/* ---- Failures ---- */

static enum rb_status distrust(const struct rb_session *session, long fault)
{
    const char *words = X509_verify_cert_error_string(fault);
    switch (fault) {
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
        return rb_fail(RB_LOST,
                       "its TLS certificate is not for the name %s (%s); connect by a name that "
                       "it has, or give it that one",
                       session->host, words);
    case X509_V_ERR_CERT_HAS_EXPIRED:
    case X509_V_ERR_CERT_NOT_YET_VALID:
        return rb_fail(RB_LOST, "its TLS %s; renew it, or check this machine's clock", words);
    default:
        return rb_fail(RB_LOST,
                       "its TLS certificate is not trusted (%s); set ca under [tls] to the "
                       "certificate of the authority that signed it",
                       words);
    }
}

/* RB_OK if the call that returned `result` only needs more bytes. */
static enum rb_status judge(struct rb_session *session, int result)
{
    int kind = SSL_get_error(session->ssl, result);
    if (kind == SSL_ERROR_WANT_READ)
        return RB_OK;
    session->failed = true;
    long fault = SSL_get_verify_result(session->ssl);
    bool is_alert = ERR_GET_REASON(ERR_peek_error()) >= SSL_AD_REASON_OFFSET &&
                    ERR_GET_REASON(ERR_peek_error()) < SSL_AD_REASON_OFFSET + 256;
    const char *reason = rb_tls_reason();
    if (kind == SSL_ERROR_ZERO_RETURN)
        return rb_fail(RB_LOST, "it ended TLS without closing");
    if (fault != X509_V_OK && session->host)
        return distrust(session, fault);
    return rb_fail(RB_LOST, is_alert ? "it refused TLS: %s" : "TLS failed: %s", reason);
}

/* A plain peer takes a TLS record as the sign of what is wrong, so it is sent one. A plain server
 * can be heard before a client has sent its first. */
static enum rb_status refuse_plain_peer(struct rb_session *session)
{
    static const uint8_t alert[] = {SSL3_RT_ALERT,          3, 3, 0, 2, SSL3_AL_FATAL,
                                    SSL_AD_PROTOCOL_VERSION};
    session->failed = true;
    rb_fifo_append(&session->sealed, alert, sizeof alert);
    return rb_fail(RB_LOST,
                   "it does not use TLS, and this side does; give both a [tls] table, or neither");
}

static enum rb_status shake_hands(struct rb_session *session)
{
    int result = SSL_do_handshake(session->ssl);
    session->secure = result == 1;
    return session->secure ? RB_OK : judge(session, result);
}

/* ---- Keys ----
 *
 * A key of AES-GCM is good for 2^24.5 full records (RFC 8446, 5.5), and OpenSSL does not count. */

/* TLS 1.3 changes a key in microseconds, so it does so long before it must. */
#define KEY_LIFE (UINT64_C(1) << 28)
#define GCM_LIMIT (UINT64_C(1) << 38)

static enum rb_status keep_keys_fresh(struct rb_session *session)
{
    SSL *ssl = session->ssl;
    uint64_t wear = rb_max(session->wear, session->peer_wear);
    if (wear < KEY_LIFE)
        return RB_OK;
    if (SSL_version(ssl) < TLS1_3_VERSION) {
        if (wear < GCM_LIMIT ||
            SSL_CIPHER_get_cipher_nid(SSL_get_current_cipher(ssl)) == NID_chacha20_poly1305)
            return RB_OK;
        return rb_fail(RB_TOO_LARGE,
                       "its TLS 1.2 key is worn out after 256 GiB; connect again, and "
                       "let the peer use TLS 1.3 or ChaCha20");
    }
    /* The peer need not count for itself. */
    bool both = session->peer_wear >= KEY_LIFE;
    if (SSL_key_update(ssl, both ? SSL_KEY_UPDATE_REQUESTED : SSL_KEY_UPDATE_NOT_REQUESTED)) {
        session->wear = 0;
        session->peer_wear = both ? 0 : session->peer_wear;
    }
    ERR_clear_error(); /* It refuses while a message of the peer's is half read. */
    return RB_OK;
}

/* ---- Sealing ---- */

static enum rb_status seal(struct rb_session *session, const void *bytes, size_t size, size_t *used)
{
    if (keep_keys_fresh(session))
        return RB_TOO_LARGE;
    int result = SSL_write(session->ssl, bytes, (int)size);
    if (result > 0) {
        session->wear += size + RB_TLS_OVERHEAD;
        *used += size;
        return RB_OK;
    }
    return judge(session, result) ? RB_LOST : rb_fail(RB_LOST, "TLS failed: it is not set up");
}

/* Short parts share a record, since each costs as much as a few kilobytes do. */
static enum rb_status seal_parts(struct rb_session *session, const struct iovec *parts,
                                 size_t count, size_t *used)
{
    uint8_t record[RB_TLS_RECORD];
    size_t gathered = 0;
    enum rb_status status = RB_OK;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        const uint8_t *next = part->iov_base;
        for (size_t left = part->iov_len, size; left; next += size, left -= size) {
            if (status || session->sink.left < RB_TLS_RECORD + RB_TLS_OVERHEAD)
                return status;
            size = rb_min(left, sizeof record - gathered);
            if (size == sizeof record) {
                status = seal(session, next, size, used);
                continue;
            }
            memcpy(record + gathered, next, size);
            if ((gathered += size) == sizeof record) {
                status = seal(session, record, gathered, used);
                gathered = 0;
            }
        }
    }
    return gathered ? seal(session, record, gathered, used) : status;
}

enum rb_status rb_session_seal(struct rb_session *session, const struct iovec *parts, size_t count,
                               struct rb_space *out, size_t *used, bool *owes)
{
    enum rb_status status = RB_OK;
    enter(session);
    /* A client speaks first. Every later step of the handshake answers something. */
    if (session->host && !session->failed && SSL_in_before(session->ssl))
        status = shake_hands(session);
    size_t due = rb_min(rb_fifo_size(&session->sealed), out->left);
    if (due) {
        fill(out, rb_fifo_front(&session->sealed), due);
        rb_fifo_drop(&session->sealed, due);
    }
    if (!rb_fifo_size(&session->sealed))
        rb_fifo_free(&session->sealed);
    if (count && session->failed && !due)
        status = rb_fail(RB_LOST, "TLS has failed");
    if (count && !session->failed) {
        session->sink = *out;
        status = seal_parts(session, parts, count, used);
        *out = session->sink;
        session->sink = (struct rb_space){0};
    }
    *owes = rb_fifo_size(&session->sealed);
    return leave(session, status);
}

/* ---- Unsealing ---- */

static enum rb_status read_all(struct rb_session *session, struct rb_space direct, uint8_t *rest,
                               struct rb_unsealed *result)
{
    for (;;) {
        bool is_direct = result->direct < direct.left;
        size_t *size = is_direct ? &result->direct : &result->rest;
        uint8_t *place = (is_direct ? direct.next : rest) + *size;
        /* A record is longer than what it holds, so `rest` never catches up with those to come. */
        size_t room = is_direct ? direct.left - *size : (size_t)(session->arrived.next - place);
        int got = SSL_read(session->ssl, place, (int)rb_min(room, RB_TLS_RECORD));
        if (got <= 0)
            return judge(session, got);
        *size += (size_t)got;
        session->peer_wear += (size_t)got + RB_TLS_OVERHEAD;
    }
}

enum rb_status rb_session_unseal(struct rb_session *session, struct rb_space records,
                                 struct rb_space direct, uint8_t *rest, struct rb_unsealed *result)
{
    enum rb_status status = RB_OK;
    *result = (struct rb_unsealed){0};
    enter(session);
    if (session->failed)
        return leave(session, RB_OK);
    session->arrived = records;
    if (!session->heard && records.next[0] == RB_MAGIC[0]) {
        status = refuse_plain_peer(session);
    } else if (!session->secure) {
        status = shake_hands(session);
        result->secured = session->secure;
        if (session->secure && !session->host)
            result->credentials = rb_tls_credentials(session->ssl);
        ERR_clear_error();
    }
    if (session->secure)
        status = read_all(session, direct, rest, result);
    session->heard = true;
    session->arrived = (struct rb_space){0};
    result->owes = rb_fifo_size(&session->sealed);
    return leave(session, status);
}
