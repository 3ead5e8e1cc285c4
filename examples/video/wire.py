"""What the three programs say to one another. See docs/video.md."""

import re
import socket
import struct

# A producer's first bytes: the size of its largest chunk, and the stream's name padded with zeros.
HELLO = struct.Struct("<I64s")
# The host's answer: all zeros, or why it refuses.
ANSWER = struct.Struct("<128s")
# Before each of a producer's chunks: its size, and its length in milliseconds.
UPLOAD = struct.Struct("<II")
# Before the video in each segment: the chunk's number, and its length in milliseconds.
CHUNK = struct.Struct("<QI4x")

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
CHUNK_SECONDS = 2
MAX_CHUNK = 16 << 20
KEPT_CHUNKS = 5


def read_into(source: socket.socket, place: memoryview) -> bool:
    """Fills the place. False if the other side closed before the first byte."""
    filled = 0
    while filled < len(place):
        if not (count := source.recv_into(place[filled:])):
            if filled:
                raise ConnectionError("the connection ended in the middle of a message")
            return False
        filled += count
    return True
