"""Certificates for tests."""

import itertools


class Authority:
    def __init__(self, folder):
        import trustme  # Slow to load under emulation, where nothing needs it.

        self.signer = trustme.CA()
        self._folder = folder
        self._numbers = itertools.count()
        self.ca = self._save(self.signer.cert_pem.bytes())

    def issue(self, *names, signer=None, **options):
        """A whole [tls] table. `signer` may be an intermediate, which then follows in `cert`."""
        issued = (signer or self.signer).issue_cert(*names, **options)
        chain = b"".join(each.bytes() for each in issued.cert_chain_pems)
        key = issued.private_key_pem.bytes()
        return {"ca": self.ca, "cert": self._save(chain), "key": self._save(key)}

    def _save(self, content):
        path = self._folder / f"{next(self._numbers)}.pem"
        path.write_bytes(content)
        return str(path)
