"""Reads WAV, FLAC, MP3 and Ogg files at any rate, as one channel."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.formats.media import File, FileBytes
from trainer.protocols import UnreadableSample

EXTENSIONS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif", ".au", ".m4a", ".aac", ".wma", ".webm")
MOST_SECONDS = 6 * 3600
_BLOCK_FRAMES = 1 << 18
_UNKNOWN_SIZE = 0x7F000000  # a WAV file that was written to a pipe promises about this many bytes, or more
_LEAST_SHARE = 0.9  # of the frames that a header promises; an MP3's may be a guess


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    try:
        import soundfile
        import soxr  # noqa: F401
    except ImportError:
        raise UserError("sound needs the speech extra. Install it: pip install soundfile soxr jiwer.") from None
    try:
        source = io.BytesIO(file.content) if isinstance(file, FileBytes) else open(file, "rb")  # noqa: SIM115
        with source, soundfile.SoundFile(source) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise UnreadableSample(f"{file}: it is damaged, or no WAV, FLAC, MP3 or Ogg ({error.error_string})") from None
    except OSError as error:
        raise UnreadableSample(f"{file}: {error.strerror}") from None


def _blocks(file: File, sound: Any) -> Iterator[np.ndarray]:
    """libsndfile reads what is left of a file that was cut short, and its transcript would say more than that."""
    if sound.frames > MOST_SECONDS * sound.samplerate and sound.format != "FLAC":  # a FLAC may not know its length
        raise UnreadableSample(f"{file}: it lasts more than the limit of {MOST_SECONDS // 3600} hours")
    frames = 0
    while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
        frames += len(block)
        if not np.isfinite(block).all():
            raise UnreadableSample(f"{file}: it has values that are not finite")
        if frames > MOST_SECONDS * sound.samplerate:
            raise UnreadableSample(f"{file}: it lasts more than the limit of {MOST_SECONDS // 3600} hours")
        yield block.mean(1)
    sizes = re.search(r"(?m)^(?:data|SSND) *: (\d+) \(should be (\d+)\)", sound.extra_info)
    lacks_bytes = sizes is not None and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE
    if lacks_bytes or frames < _LEAST_SHARE * sound.frames < _UNKNOWN_SIZE:
        raise UnreadableSample(f"{file}: it is cut short")
    if not frames:
        raise UnreadableSample(f"{file}: it has no sound")


def checked_length(file: File) -> tuple[int, int]:
    """Read the clip through, and return the number of its frames and their rate."""
    with _opened(file) as sound:
        return sum(map(len, _blocks(file, sound))), sound.samplerate


def decode(file: File, rate: int) -> np.ndarray:
    with _opened(file) as sound:
        return resampled(np.concatenate(list(_blocks(file, sound))), sound.samplerate, rate)


def resampled(wave: np.ndarray, own_rate: int, rate: int) -> np.ndarray:
    import soxr

    return wave if own_rate == rate else soxr.resample(wave, own_rate, rate)
