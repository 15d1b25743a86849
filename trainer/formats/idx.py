"""The IDX format of MNIST's files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from trainer.errors import UserError

_UNSIGNED_BYTE = 0x08
_MOST_BYTES = 1 << 32


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Detect gzip from the content, as browsers unpack some downloads and keep the .gz in the name."""
    try:
        with open(path, "rb") as raw:
            zipped = raw.peek(2)[:2] == b"\x1f\x8b"
            file = gzip.GzipFile(fileobj=raw) if zipped else raw
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
                raise ValueError(f"it is not an IDX file of {'images' if dimensions == 3 else 'labels'}")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            promised = math.prod(shape)
            if promised > _MOST_BYTES:
                raise ValueError(f"its header promises {promised:,} bytes, and the limit is {_MOST_BYTES:,}")
            content = bytearray()
            while len(content) <= promised and (block := file.read(1 << 20)):
                content += block
            if len(content) != promised:
                found = "more" if len(content) > promised else f"only {len(content):,}"
                raise ValueError(f"its header promises {promised:,} bytes, and it has {found}")
    except (ValueError, OSError, EOFError, zlib.error) as error:
        reason = "it is cut short" if isinstance(error, EOFError) else getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {reason}. Replace it, or delete it to have it downloaded.") from None
    return np.frombuffer(content, np.uint8).reshape(shape)
