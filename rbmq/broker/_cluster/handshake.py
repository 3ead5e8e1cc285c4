"""Two brokers prove to each other that they have the cluster's token, without sending it.

The dialer proves first, so whoever merely connects learns nothing to guess the token from.
"""

import os
from typing import Annotated, TypeAlias

import msgspec

from rbmq._wire import protocol
from rbmq._wire.token import MOST_TOKENS
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.wire import MOST_BYTES, Wire, encode
from rocketbufs import Closed, ConnectionLost, NotAuthorized
from rocketnet._core import OUT

_MOST_UNPROVEN_BYTES = 4096
_Bytes32: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class Challenge(msgspec.Struct):
    nonce: _Bytes32


class Proof(msgspec.Struct):
    nonce: _Bytes32
    proofs: Annotated[list[_Bytes32], msgspec.Meta(max_length=MOST_TOKENS)]


async def introduce(wire: Wire, membership: Membership) -> None:
    """The dialer's side."""
    wire.most_bytes = _MOST_UNPROVEN_BYTES
    hello = protocol.Hello(protocol.VERSION, "broker", name=membership.id)
    try:
        wire.link.send_control(OUT, protocol.encode(hello))
    except Closed:
        raise ConnectionLost(f"the broker {wire.peer} has closed the connection") from None
    challenge, nonce = await wire.receive(Challenge), os.urandom(32)
    terms = membership.cluster_id, membership.id, wire.peer, challenge.nonce, nonce
    await wire.send(Proof(nonce, membership.tokens.prove(encode(("dialer", *terms)))))
    answer = await wire.receive(Proof)
    if not membership.tokens.verify(encode(("acceptor", *terms)), answer.proofs):
        raise NotAuthorized(f"{wire.link.peer} cannot prove that it is the broker {wire.peer}")
    wire.link.trust()
    wire.most_bytes = MOST_BYTES


async def examine(wire: Wire, membership: Membership) -> None:
    """The side that has received the hello."""
    wire.most_bytes = _MOST_UNPROVEN_BYTES
    await wire.send(challenge := Challenge(os.urandom(32)))
    proof = await wire.receive(Proof)
    terms = membership.cluster_id, wire.peer, membership.id, challenge.nonce, proof.nonce
    if not membership.tokens.verify(encode(("dialer", *terms)), proof.proofs):
        raise NotAuthorized(
            "the brokers have different tokens, or the one that answers is not the one that was "
            "meant; check token_file and advertise under [cluster]"
        )
    if wire.peer in membership.barred:
        raise NotAuthorized(f"the broker {wire.peer} has been removed from the cluster")
    wire.link.trust()
    await wire.send(Proof(challenge.nonce, membership.tokens.prove(encode(("acceptor", *terms)))))
    wire.most_bytes = MOST_BYTES
