/* What each side of a TLS connection trusts, presents and allows. */
#include <openssl/err.h>

#include "net/tls/tls.h"

/* For TLS 1.2: forward secrecy and authenticated encryption, as every suite of TLS 1.3 has.
 * ChaCha20 comes first, because TLS 1.2 cannot change a key, and those of AES-GCM wear out. */
#define CIPHERS "ECDHE+CHACHA20:ECDHE+AES128+AESGCM:ECDHE+AESGCM"
#define SUITES "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"

const char *rb_tls_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return reason ? reason : "OpenSSL gives no reason";
}

/* Otherwise OpenSSL would ask at the terminal. */
static int refuse_passphrase(char *buffer, int size, int writing, void *asked)
{
    (void)buffer, (void)size, (void)writing;
    if (asked)
        *(bool *)asked = true;
    return -1;
}

static SSL_CTX *create(const SSL_METHOD *method)
{
    ERR_clear_error();
    SSL_CTX *context = SSL_CTX_new(method);
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) ||
        !SSL_CTX_set_cipher_list(context, CIPHERS) || !SSL_CTX_set_ciphersuites(context, SUITES)) {
        rb_fail(RB_UNAVAILABLE, "OpenSSL cannot set up TLS: %s", rb_tls_reason());
        SSL_CTX_free(context);
        return NULL;
    }
    SSL_CTX_set_options(context, SSL_OP_NO_COMPRESSION | SSL_OP_NO_RENEGOTIATION |
                                     SSL_OP_NO_TICKET | SSL_OP_CIPHER_SERVER_PREFERENCE |
                                     SSL_OP_PRIORITIZE_CHACHA);
    /* Connections are long, so resuming would save little. An idle one keeps no buffers. */
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_default_passwd_cb(context, refuse_passphrase);
    return context;
}

static enum rb_status conclude(enum rb_status status, SSL_CTX **context)
{
    ERR_clear_error();
    if (status) {
        SSL_CTX_free(*context);
        *context = NULL;
    }
    return status;
}

static enum rb_status trust(SSL_CTX *context, const char *authorities, size_t size)
{
    BIO *text = BIO_new_mem_buf(authorities, (int)size);
    size_t count = 0;
    for (X509 *each; text && (each = PEM_read_bio_X509_AUX(text, NULL, refuse_passphrase, NULL));) {
        count += X509_STORE_add_cert(SSL_CTX_get_cert_store(context), each) == 1;
        X509_free(each);
    }
    BIO_free(text);
    /* What the user names is trusted, even if it is an intermediate or the peer's own. */
    X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
    if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE)
        return rb_fail(RB_MISUSE, "a certificate in it is damaged (%s)", rb_tls_reason());
    return count ? RB_OK : rb_fail(RB_MISUSE, "it holds no certificate in PEM format");
}

enum rb_status rb_tls_client_context(const char *authorities, size_t size, SSL_CTX **result)
{
    SSL_CTX *context = *result = create(TLS_client_method());
    if (!context)
        return RB_UNAVAILABLE;
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    if (!authorities) {
        SSL_CTX_set_default_verify_paths(context);
        return conclude(RB_OK, result);
    }
    return conclude(trust(context, authorities, size), result);
}

static enum rb_status present(SSL_CTX *context, const char *cert_path, const char *key_path)
{
    if (!SSL_CTX_use_certificate_chain_file(context, cert_path))
        return rb_fail(RB_MISUSE, "tls.cert: %s is no usable certificate in PEM format (%s)",
                       cert_path, rb_tls_reason());
    bool asked = false;
    BIO *file = BIO_new_file(key_path, "r");
    EVP_PKEY *key = file ? PEM_read_bio_PrivateKey(file, NULL, refuse_passphrase, &asked) : NULL;
    BIO_free(file);
    if (!key)
        return rb_fail(RB_MISUSE, "tls.key: %s %s", key_path,
                       asked ? "has a passphrase; remove that with `openssl pkey`"
                             : "holds no private key in PEM format");
    bool fits = SSL_CTX_use_PrivateKey(context, key) && SSL_CTX_check_private_key(context);
    EVP_PKEY_free(key);
    return fits ? RB_OK
                : rb_fail(RB_MISUSE, "tls.key: %s is not the key of the first certificate in %s",
                          key_path, cert_path);
}

enum rb_status rb_tls_present(SSL_CTX *context, const char *cert_path, const char *key_path)
{
    enum rb_status status = present(context, cert_path, key_path);
    ERR_clear_error();
    return status;
}

/* A client may have a token instead. So a certificate that fails only gives no names, and the
 * verdict stays in the session. */
static int go_on_anyway(int has_passed, X509_STORE_CTX *check)
{
    (void)has_passed, (void)check;
    return 1;
}

enum rb_status rb_tls_server_context(const char *authorities, size_t size, SSL_CTX **result)
{
    SSL_CTX *context = *result = create(TLS_server_method());
    if (!context || !authorities)
        return context ? RB_OK : RB_UNAVAILABLE;
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, go_on_anyway);
    SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN); /* These authorities are not its own. */
    return conclude(trust(context, authorities, size), result);
}
