"""The checksums of a zip file's members, which a read that goes around `zipfile` would miss."""

import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from wholestore.errors import InvalidValueError

_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of what follows it
_READ_STEP = 2**20
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # of CRC-32, with the highest power in the lowest bit


@dataclass
class StoredMember:
    """One that is not compressed."""

    path: Path
    name: str
    offset: int
    size: int
    crc32: int
    verified: bool = False

    @classmethod
    def of(cls, path: Path, info: zipfile.ZipInfo) -> Self:
        with path.open("rb") as file:
            file.seek(info.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return cls(path, info.filename, file.tell() + sum(lengths), info.file_size, info.CRC)

    def verify(self) -> None:
        """Reads all of it, the first time."""
        if not self.verified:
            self.accept(self.partial_checksum(0, 1))

    def partial_checksum(self, part: int, parts: int) -> int:
        """Reads one of equal parts. The XOR of all parts' results is the member's checksum."""
        start, end = (self.size * each // parts for each in (part, part + 1))
        checksum, buffer = 0, memoryview(bytearray(min(_READ_STEP, end - start)))
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + start)
            while count := file.readinto(buffer[: end - start]):
                checksum, start = zlib.crc32(buffer[:count], checksum), start + count
        return _moved_up(checksum, self.size - end)

    def accept(self, checksum: int) -> None:
        if checksum != self.crc32:
            raise InvalidValueError(f"it is damaged: the checksum of {self.name} does not match")
        self.verified = True


def _moved_up(checksum: int, bytes_after: int) -> int:
    """Times x to the power of the bits that follow."""
    power = _ONE >> 8
    while bytes_after:
        if bytes_after & 1:
            checksum = _product(checksum, power)
        power, bytes_after = _product(power, power), bytes_after >> 1
    return checksum


def _product(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        if left & _ONE >> degree:
            product ^= right
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product
