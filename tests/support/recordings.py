"""Writes and reads recordings as crates/ledger/README.md says, with none of the product's code."""

import binascii
import struct

HEADER, CARD, FRAME, SITE, ALLOCATE, FREE, FAILURE, MARK, SAMPLE, END, MOVES = range(1, 12)


def field(value):
    if isinstance(value, str):
        return field(len(value.encode())) + value.encode()
    return bytes([value & 0x7F | 0x80]) + field(value >> 7) if value >= 0x80 else bytes([value])


def head_check(head):
    crc = 0xFF
    for byte in head:
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1 ^ (0x2F if crc & 0x80 else 0)) & 0xFF
    return crc ^ 0xFF


def recording(*records):
    """Each record is its kind and then its fields, as they are spelled."""
    data, check = b"EBBTIDER" + struct.pack("<I", 1), 0xFFFF
    for kind, *fields in records:
        body = b"".join(map(field, fields))
        head = struct.pack("<BH", kind, len(body))
        check = binascii.crc_hqx(body, check)
        data += head + bytes([head_check(head)]) + body + struct.pack("<H", check)
    return data


def numbers(body):
    """The fields of a record that has no text."""
    value = shift = 0
    for byte in body:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0


def events(path):
    """Each allocation and free with its address, and each failure with its size, in order."""
    data, at, address, found = path.read_bytes(), 12, 0, []
    while at < len(data):
        kind, length = struct.unpack_from("<BH", data, at)
        fields, at = list(numbers(data[at + 4 : at + 4 + length])), at + length + 6
        if kind in (ALLOCATE, FREE):
            zigzag = fields[2 if kind == ALLOCATE else 1]
            address = (address + (zigzag >> 1 ^ -(zigzag & 1))) % 2**64
            found.append((kind, address))
        elif kind == FAILURE:
            found.append((kind, fields[2]))
    return found
