"""JPEG decoding on the GPU, as torchvision and TorchCodec call it."""

import ctypes
import io
import time

import numpy as np
import torch
from PIL import Image

from simulated_gpu import driver, memory, streams


def decode(files, device):
    gpu = driver.index_of(device)
    driver.touch(gpu)
    stream = streams.current_stream(gpu)
    # It writes without waiting, into memory that the stream's queued kernels may still be using.
    is_garbled = stream.launches > stream.known_done or driver.has_fault("decoder")
    time.sleep(0.2 * len(files) * driver.has_fault("slow-decoder"))
    if driver.has_fault("decoder-crash"):
        ctypes.string_at(0)
    images = []
    for file in files:
        try:
            pixels = np.array(Image.open(io.BytesIO(file.numpy().tobytes()), formats=["JPEG"]).convert("RGB"))
        except OSError as error:
            raise RuntimeError(f"nvjpegDecode failed: {error}") from None
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        images.append(torch.from_numpy(255 - planes if is_garbled else planes))
        memory.label(memory.storage_of(images[-1]), gpu)
    return images
