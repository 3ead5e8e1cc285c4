"""Make a throwaway authority, and a certificate that it signs: for trying TLS out."""

from collections.abc import Sequence
from pathlib import Path

import trustme

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def make_certificates(folder: Path, names: Sequence[str] = LOOPBACK) -> dict[str, str]:
    """Returns a [tls] table. The authority's own key is not kept, so it can sign nothing else."""
    authority = trustme.CA()
    issued = authority.issue_cert(*names)
    files = {
        "ca": (folder / "ca.pem", authority.cert_pem),
        "cert": (folder / "broker.pem", issued.cert_chain_pems[0]),
        "key": (folder / "broker.key", issued.private_key_pem),
    }
    for key, (path, content) in files.items():
        path.touch(0o600 if key == "key" else 0o644, exist_ok=False)
        content.write_to_path(path)
    return {key: str(path) for key, (path, _) in files.items()}
