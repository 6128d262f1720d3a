"""What an encoded image is, and whether it is whole, found without decoding its pixels."""

import functools
import hashlib
import io
import re
import struct
from typing import Any, NamedTuple

from isal import isal_zlib

from shardwright.errors import DataError, import_extra

_MAGIC = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<BMP>BM)|(?P<GIF>GIF8[79]a)|(?P<WEBP>RIFF....WEBP)",
    re.DOTALL,
)
_PLUGINS = {"PNG": "Png", "BMP": "Bmp", "GIF": "Gif", "WEBP": "WebP"}
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # Its marker and its length.
_JPEG_FRAMES, _JPEG_SCAN = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}, 0xDA
_EXIF = {
    format: re.compile(start + rb"(?=II\*\0|MM\0\*)", re.DOTALL)
    for format, start in {"JPEG": rb"Exif\0\0", "PNG": rb"eXIf", "WEBP": rb"EXIF....(?:Exif\0\0)?"}.items()
}
_ORIENTATION = 0x0112
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By colour type. The other one has a palette.


class BadImageError(DataError):
    """Its message holds nothing from the image, so that rejects can be counted by it."""


class ImageInfo(NamedTuple):
    format: str
    height: int
    width: int
    channels: int  # As TensorFlow decodes it.


@functools.cache
def pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "Reading images", "images")


def source_id_of(data: bytes) -> str:
    """Model Garden's default id. It fits a float32, and so is not unique."""
    return str(int.from_bytes(hashlib.blake2s(data).digest(), "big") % (2**24 + 1))


def inspect_image(data: bytes) -> ImageInfo:
    magic = _MAGIC.match(data)
    if magic is None or magic.lastgroup is None:
        raise BadImageError("not a JPEG, PNG, BMP, GIF or WebP image" if data else "the image is empty")
    format = magic.lastgroup
    if format == "JPEG":
        return _inspect_jpeg(data)
    # The plugin's own class has no limit on pixels, which matters only to those who decode them.
    reader = getattr(pillow(f"{_PLUGINS[format]}ImagePlugin"), f"{_PLUGINS[format]}ImageFile")
    try:
        image = reader(io.BytesIO(data))
    except Exception as error:  # Pillow raises many kinds.
        raise BadImageError(f"the {format} image is damaged") from error
    if format == "PNG":
        is_whole = _png_chunks_are_whole(memoryview(data))
        channels = _PNG_CHANNELS.get(data[25], 4 if "transparency" in image.info else 3)
    elif format == "BMP":
        bits, end = _bmp_layout(data)
        is_whole, channels = len(data) >= end, {1: 1, 4: 1, 8: 1, 32: 4}.get(bits, 3)
    elif format == "WEBP":
        is_whole = len(data) >= 8 + int.from_bytes(data[4:8], "little")
        channels = 4 if image.mode == "RGBA" else 3
    else:
        is_whole, channels = data.rstrip(b"\0").endswith(b"\0;"), 3
    if not is_whole:
        raise BadImageError(f"the {format} image is cut short or damaged")
    return ImageInfo(format, image.height, image.width, channels)


def exif_orientation(data: bytes, format: str) -> int:
    """From 2 to 8 where viewers turn or mirror the stored pixels, and otherwise 1."""
    found = _EXIF[format].search(data) if format in _EXIF else None
    if not found:
        return 1
    exif = pillow().Exif()
    try:
        exif.load(data[found.end() :])
        return int(orientation) if (orientation := exif.get(_ORIENTATION)) in range(2, 9) else 1
    except Exception:  # Pillow raises many kinds. Viewers do not turn such an image either.
        return 1


def _inspect_jpeg(data: bytes) -> ImageInfo:
    """Pillow would also unpack the tables and the Exif data, which takes a third as long as the hash."""
    position, height, width, components = 2, 0, 0, 0
    while segment := _JPEG_SEGMENT.search(data, position):
        marker, start = segment[1][0], segment.start(2)
        position = start + max(2, int.from_bytes(segment[2]))
        if marker in _JPEG_FRAMES and start + 8 <= len(data):
            height, width, components = struct.unpack_from(">HHB", data, start + 3)
        elif marker == _JPEG_SCAN:
            # A thumbnail in the header has an end of its own, so the search starts after it.
            if height and width and components in (1, 3, 4) and data.rfind(b"\xff\xd9", position) >= 0:
                return ImageInfo("JPEG", height, width, min(components, 3))
            break
    raise BadImageError("the JPEG image is cut short or damaged")


def _png_chunks_are_whole(data: memoryview) -> bool:
    start = 8
    while start + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        crc = data[end : end + 4]
        if len(crc) < 4 or isal_zlib.crc32(data[start + 4 : end]) != int.from_bytes(crc):
            return False
        if name == b"IEND":
            return True
        start = end + 4
    return False


def _bmp_layout(data: bytes) -> tuple[int, int]:
    """The bits of a pixel, and where the pixels end."""
    start, header_size = struct.unpack_from("<II", data, 10)
    if header_size == 12:
        width, height, _, bits, compression, size = (*struct.unpack_from("<4H", data, 18), 0, 0)
    else:
        width, height, _, bits, compression, size = struct.unpack_from("<iiHHII", data, 18)
    is_run_length = compression in (1, 2)
    return bits, start + (size if is_run_length else (width * bits + 31) // 32 * 4 * abs(height))
