/* Who a client's certificate says that it is, as lines of text. The first is the fingerprint of the
 * authority, and each other is a name. For one that is not trusted there is only "!" and why. */
#include <openssl/x509v3.h>
#include <stdio.h>

#include "base/status.h"
#include "net/tls/tls.h"

enum {
    MOST_NAMES = 16,
    LONGEST_NAME = 128,
    FINGERPRINT_SIZE = 2 * SHA256_DIGEST_LENGTH + 1,
};

static bool write_fingerprint(const X509 *certificate, char *text)
{
    uint8_t digest[SHA256_DIGEST_LENGTH];
    if (!certificate || !X509_digest(certificate, EVP_sha256(), digest, NULL))
        return false;
    for (size_t i = 0; i < sizeof digest; i++)
        sprintf(text + 2 * i, "%02x", digest[i]);
    return true;
}

bool rb_tls_has_authority(SSL_CTX *context, const char *fingerprint)
{
    X509_STORE *store = SSL_CTX_get_cert_store(context);
    char text[FINGERPRINT_SIZE];
    bool is_there = false;
    X509_STORE_lock(store);
    STACK_OF(X509_OBJECT) *all = X509_STORE_get0_objects(store);
    for (int i = 0; i < sk_X509_OBJECT_num(all) && !is_there; i++)
        is_there = write_fingerprint(X509_OBJECT_get0_X509(sk_X509_OBJECT_value(all, i)), text) &&
                   !strcmp(text, fingerprint);
    X509_STORE_unlock(store);
    return is_there;
}

/* A name with a control character could pass for two, or for a shorter one. */
static char *add_name(char *end, const ASN1_STRING *name)
{
    unsigned char *text = NULL;
    int size = ASN1_STRING_to_UTF8(&text, name), plain = 0;
    while (plain < size && text[plain] >= ' ')
        plain++;
    if (size > 0 && size <= LONGEST_NAME && plain == size)
        end += sprintf(end, "\n%.*s", size, (const char *)text);
    OPENSSL_free(text);
    return end;
}

/* As for a server, the common name counts only where there are no alternative ones. */
static void add_names(char *end, const X509 *certificate)
{
    GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL);
    int count = 0;
    for (int i = 0; i < sk_GENERAL_NAME_num(names) && count < MOST_NAMES; i++) {
        const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);
        if (name->type == GEN_DNS || name->type == GEN_URI || name->type == GEN_EMAIL) {
            end = add_name(end, name->d.ia5);
            count++;
        }
    }
    GENERAL_NAMES_free(names);
    const X509_NAME *subject = X509_get_subject_name(certificate);
    int common = count ? -1 : X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
    if (common >= 0)
        add_name(end, X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, common)));
}

char *rb_tls_credentials(const SSL *ssl)
{
    char text[FINGERPRINT_SIZE + MOST_NAMES * (LONGEST_NAME + 1)];
    X509 *certificate = SSL_get_peer_certificate(ssl);
    if (!certificate)
        return NULL;
    STACK_OF(X509) *chain = SSL_get0_verified_chain(ssl);
    long verdict = SSL_get_verify_result(ssl);
    if (verdict == X509_V_OK &&
        write_fingerprint(sk_X509_value(chain, sk_X509_num(chain) - 1), text))
        add_names(text + FINGERPRINT_SIZE - 1, certificate);
    else
        snprintf(text, sizeof text, "!%s", X509_verify_cert_error_string(verdict));
    X509_free(certificate);
    return rb_strdup(text);
}
