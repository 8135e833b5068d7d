"""How an answer is compared across processes."""

import json
import zlib


def fingerprint(value: object) -> str:
    # Not hashlib, whose import would add to the start-up time and memory that are measured.
    data = json.dumps(value).encode()
    return f"{len(data)}:{zlib.crc32(data):08x}"
