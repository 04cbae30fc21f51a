"""Reads the log of an offline wandb run."""

import struct

from wandb.proto.wandb_internal_pb2 import Record


def wandb_records(log):
    """A 7-byte header, then 32 KiB blocks of chunks that join into protobufs."""
    content, position, pending = log.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""
