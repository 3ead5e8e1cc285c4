"""The secret that the brokers of a cluster share."""

import hashlib
import hmac
import os

import msgspec

from rbmq._wire.token import read_tokens
from rocketbufs import ConfigError
from rocketnet._core import UsageError

WAY_OUT = "make one with `openssl rand -hex 32 > FILE`, and give every broker a copy"


class TokenHashes(msgspec.Struct, frozen=True):
    """What etcd has of the tokens of the broker that started last. They are slow to compute."""

    salt: bytes
    hashes: tuple[bytes, ...]


class Tokens:
    """A cluster without a token_file has one token, which is empty."""

    def __init__(self, path: str | None) -> None:
        self._tokens = [b""] if path is None else _read(path)

    def hashed(self, like: TokenHashes | None) -> TokenHashes:
        salt = like.salt if like else os.urandom(16)
        hashes = (
            token and hashlib.scrypt(token, salt=salt, n=1 << 14, r=8, p=1, dklen=32)
            for token in self._tokens
        )
        return TokenHashes(salt, tuple(hashes))

    def prove(self, statement: bytes) -> list[bytes]:
        return [hmac.digest(token, statement, "sha256") for token in self._tokens]

    def verify(self, statement: bytes, proofs: list[bytes]) -> bool:
        mine = self.prove(statement)
        return any(hmac.compare_digest(each, proof) for each in mine for proof in proofs)


def _read(path: str) -> list[bytes]:
    try:
        return [token.encode() for token in read_tokens(path, WAY_OUT)]
    except UsageError as error:
        raise ConfigError(f"cluster.token_file: {error}") from None
