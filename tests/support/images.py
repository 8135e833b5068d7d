"""Images of any size. The PNG is whole; of the others, only the headers are."""

import base64
import struct
import zlib


def png(width, height):
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    pixels = zlib.compress(bytes((width + 1) * height))
    chunks = [b"IHDR" + header, b"IDAT" + pixels, b"IEND"]
    framed = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def jpeg(width, height):
    """Progressive, and with a thumbnail whose own size comes first."""

    def segment(marker, data):
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data

    def frame(width, height):
        return segment(0xC2, struct.pack(">BHH4B", 8, height, width, 1, 1, 0x11, 0))

    before = segment(0xE1, b"Exif\0\0\xff\xd8" + frame(1, 1)) + segment(0xC4, bytes(20))
    return b"\xff\xd8" + before + b"\xff" + frame(width, height) + b"\xff\xd9"


def gif(width, height):
    return b"GIF89a" + struct.pack("<HH", width, height) + b"\0\0\0;"


def webp(kind, data):
    chunk = kind + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(chunk) + 4) + b"WEBP" + chunk


def lossy_webp(width, height):
    return webp(b"VP8 ", b"\0\0\0\x9d\x01\x2a" + struct.pack("<HH", width, height))


def lossless_webp(width, height):
    return webp(b"VP8L", b"\x2f" + struct.pack("<I", (width - 1) | (height - 1) << 14 | 1 << 28))


def extended_webp(width, height):
    sides = [(side - 1).to_bytes(3, "little") for side in (width, height)]
    return webp(b"VP8X", bytes(4) + b"".join(sides))


FORMATS = {
    make.__name__: (f"image/{make.__name__.rpartition('_')[2]}", make)
    for make in (png, jpeg, gif, lossy_webp, lossless_webp, extended_webp)
}


def image_block(data, label):
    source = {"type": "base64", "media_type": label, "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}
