"""TLS for TCP endpoints. Built only where OpenSSL's headers are installed."""

cimport cython

from c_base cimport rb_status
from c_net cimport rb_endpoint, rb_tcp
from rocketnet._core.acceptor cimport Acceptor
from rocketnet._core.calls cimport check
from rocketnet._core.endpoint cimport Endpoint

import os


cdef extern from "net/tls/tls.h" nogil:
    ctypedef struct SSL_CTX

    void SSL_CTX_free(SSL_CTX *)
    void rb_tls_init()
    rb_status rb_tls_client_context(const char *authorities, size_t size, SSL_CTX **)
    rb_status rb_tls_server_context(const char *authorities, size_t size, SSL_CTX **)
    rb_status rb_tls_present(SSL_CTX *, const char *cert_path, const char *key_path)
    bint rb_tls_has_authority(SSL_CTX *, const char *fingerprint)
    void rb_tls_renew(rb_endpoint *, SSL_CTX *)
    void rb_tls_secure(rb_endpoint *, SSL_CTX *, const char *host)


rb_tls_init()


@cython.final
cdef class Context:
    """Its calls keep the GIL, which keeps a fork out of OpenSSL."""

    cdef SSL_CTX *context

    def __dealloc__(self):
        SSL_CTX_free(self.context)

    @staticmethod
    def of_client(bytes authorities):
        """Trusts those certificates, in PEM, or with None the system's."""
        cdef Context self = Context.__new__(Context)
        if authorities is None:
            check(rb_tls_client_context(NULL, 0, &self.context))
        else:
            check(rb_tls_client_context(authorities, len(authorities), &self.context))
        return self

    @staticmethod
    def of_server(bytes authorities):
        """Asks clients for a certificate of one of those, unless that is None."""
        cdef Context self = Context.__new__(Context)
        if authorities is None:
            check(rb_tls_server_context(NULL, 0, &self.context))
        else:
            check(rb_tls_server_context(authorities, len(authorities), &self.context))
        return self

    def present(self, cert_path, key_path):
        """Before it is used."""
        cert, key = os.fsencode(cert_path), os.fsencode(key_path)
        check(rb_tls_present(self.context, cert, key))

    def has_authority(self, str fingerprint not None):
        return rb_tls_has_authority(self.context, fingerprint.encode())

    def renew(self, Acceptor acceptor not None):
        """It serves that one's next connections, if that uses TLS."""
        rb_tls_renew(&acceptor.listener.endpoint, self.context)

    def secure(self, Endpoint endpoint not None, bytes host):
        """`host` is the name that a client expects, and None for an endpoint that listens."""
        if endpoint.endpoint.transport != &rb_tcp or not self.context:
            raise TypeError("only a TCP endpoint that nothing has taken can be secured")
        rb_tls_secure(&endpoint.endpoint, self.context, NULL if host is None else <char *>host)
