/* TLS over TCP, as a transport of its own. context.c makes OpenSSL's contexts from the config,
 * session.c turns bytes into records and back, and transport.c moves those through the socket.
 *
 * A link sends and receives on two threads at once, and an SSL object bears one. So a session has a
 * lock of its own, which is never held with the core lock, nor across a system call. */
#ifndef RB_TLS_H
#define RB_TLS_H

#include <openssl/ssl.h>
#include <pthread.h>

#include "net/socket.h"

enum {
    RB_TLS_RECORD = SSL3_RT_MAX_PLAIN_LENGTH,
    /* What sealing adds to a record, with any cipher that is allowed here. */
    RB_TLS_OVERHEAD = 64
};

struct rb_space {
    uint8_t *next;
    size_t left;
};

struct rb_session {
    SSL_CTX *context;
    char *host; /* that a client expects; NULL in a server */

    pthread_mutex_t lock;
    SSL *ssl; /* NULL until the link opens */
    bool heard, secure, failed;
    uint64_t wear, peer_wear; /* bytes under this side's key, and under the peer's */
    struct rb_space arrived;  /* records for OpenSSL to read, while a receive lasts */
    struct rb_space sink;     /* where it writes records, while a send seals */
    struct rb_fifo sealed;    /* what it has written at other times; this follows the sink's */

    struct rb_fifo leaving; /* the sender's own: what the socket has had no room for */
};

/* Entry. Before anything else. */
void rb_tls_init(void);

/* These need no lock. Without `authorities`, which are in PEM, a client trusts the system's, and a
 * server asks for no certificate. */
enum rb_status rb_tls_client_context(const char *authorities, size_t size, SSL_CTX **result);
enum rb_status rb_tls_server_context(const char *authorities, size_t size, SSL_CTX **result);
enum rb_status rb_tls_present(SSL_CTX *context, const char *cert_path, const char *key_path);
/* `fingerprint` is the first line of some credentials. */
bool rb_tls_has_authority(SSL_CTX *context, const char *fingerprint);
/* Turns a TCP endpoint that no link has taken into a TLS one. `host` is NULL if it listens. */
void rb_tls_secure(struct rb_endpoint *endpoint, SSL_CTX *context, const char *host);
/* An endpoint that listens, with TLS, takes its next connections with this context. */
void rb_tls_renew(struct rb_endpoint *listening, SSL_CTX *context);

/* Between these files. The first three are called with the core lock. */
struct rb_session *rb_session_create(SSL_CTX *context, const char *host);
enum rb_status rb_session_start(struct rb_session *session);
void rb_session_destroy(struct rb_session *session);

/* These two are called without the core lock. */

/* Writes to `out` the records that are due, and then those for as much of `parts` as fits. Adds how
 * much that was to `*used`. `*owes` says whether more records are due. RB_TOO_LARGE if a key
 * is worn out and cannot be changed. */
enum rb_status rb_session_seal(struct rb_session *session, const struct iovec *parts, size_t count,
                               struct rb_space *out, size_t *used, bool *owes);

struct rb_unsealed {
    size_t direct, rest; /* bytes in each of the two places */
    bool secured;        /* the handshake has just ended */
    char *credentials;   /* if so, of a client with a certificate. The caller frees it. */
    bool owes;           /* there are records to send */
};

/* Takes all of `records`. What they hold fills `direct`, and then goes to `rest`, which lies before
 * them in the same buffer, at least a record and its overhead away. */
enum rb_status rb_session_unseal(struct rb_session *session, struct rb_space records,
                                 struct rb_space direct, uint8_t *rest, struct rb_unsealed *result);

char *rb_tls_credentials(const SSL *ssl);

/* OpenSSL's words for this thread's oldest error. It forgets them all. */
const char *rb_tls_reason(void);

#endif
