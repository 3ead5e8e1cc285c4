"""A reader of a log's files. It follows docs/disk-format.md, and uses nothing of the product."""

import itertools
import struct
from collections import namedtuple

FILE_HEADER = struct.Struct("<8sIIQQQII")
MARK = struct.Struct("<QQQQ")
BATCH_HEADER = struct.Struct("<IIIIQQQII32s")
INDEX_ENTRY = struct.Struct("<QQQ")
BATCH_END = b"BATCHEND"
SECTOR = 512

File = namedtuple("File", "log_id first_offset previous_time marks batches")
Mark = namedtuple("Mark", "key value run attempt")
Batch = namedtuple("Batch", "start end offset time synced mark records")
Record = namedtuple("Record", "topic headers data")


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _TABLE[crc & 0xFF ^ byte]
    return crc ^ 0xFFFFFFFF


def files_of(folder):
    return sorted(folder.glob("*.log"))


def parse(path):
    """Asserts that the file is whole. A batch that is uncommitted has None for its mark."""
    data = path.read_bytes()
    magic, version, checksum, log_id, offset, time, count, of_marks = FILE_HEADER.unpack_from(data)
    assert (magic, version, checksum) == (b"RBMQLOG\n", 1, crc32c(data[16 : FILE_HEADER.size]))
    assert path.name == f"{offset:020}.log"
    position = FILE_HEADER.size + count * MARK.size
    marks = data[FILE_HEADER.size : position]
    assert crc32c(marks) == of_marks
    file = File(log_id, offset, time, [Mark(*each) for each in MARK.iter_unpack(marks)], [])
    while position < len(data):
        batch = _batch(data, position, log_id)
        assert batch.offset == offset
        assert batch.time >= time
        file.batches.append(batch)
        position, offset, time = batch.end, offset + len(batch.records), batch.time
    return file


def parse_index(path):
    return list(INDEX_ENTRY.iter_unpack(path.with_suffix(".index").read_bytes()))


def _batch(data, start, log_id):
    checksum, of_records, size, count, offset, time, synced, flags, blanks, mark = (
        BATCH_HEADER.unpack_from(data, start)
    )
    body = start + BATCH_HEADER.size
    end = body + size + len(BATCH_END)
    assert checksum == crc32c(struct.pack("<QQ", log_id, start) + data[start + 4 : body])
    assert of_records == crc32c(data[body : body + size])
    assert data[body + size : end] == BATCH_END
    edges = [body, *range(body - body % SECTOR + SECTOR, end, SECTOR), end]
    assert blanks == sum(not any(data[a:b]) for a, b in itertools.pairwise(edges))
    records = list(_records(data[body : body + size]))
    assert (len(records), flags in (0, 1), synced <= start) == (count, True, True)
    mark = None if flags else Mark(*MARK.unpack(mark))
    return Batch(start, end, offset, time, synced, mark, records)


def _records(data):
    while data:
        size, headers_size, topic_size, kind = struct.unpack_from("<IHBB", data)
        assert kind == 0
        headers = 8 + topic_size
        payload = _padded(headers + headers_size)
        yield Record(
            data[8:headers].decode(),
            dict(_headers(data[headers : headers + headers_size])),
            data[payload : payload + size],
        )
        data = data[payload + _padded(size) :]


def _padded(size):
    return size + -size % 8


def _headers(data):
    while data:
        kind, name, data = data[0], data[2 : 2 + data[1]].decode(), data[2 + data[1] :]
        if kind in (1, 2):
            size = 2 + int.from_bytes(data[:2], "little")
            value = data[2:size].decode() if kind == 1 else data[2:size]
        else:
            layout = {3: "<q", 4: "<d", 5: "<?"}[kind]
            size, (value,) = struct.calcsize(layout), struct.unpack_from(layout, data)
        yield name, value
        data = data[size:]
