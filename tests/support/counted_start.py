"""The trainer's command, in a rank that writes down how much of the base it has hashed, quantised and held."""

import hashlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

from trainer import deferred
from trainer.__main__ import main
from trainer.assembly import placement
from trainer.models.hub import quantization

held = []


def move(parts, world, really=placement.move):
    held.extend(
        p for p in parts.model.parameters() if p.ndim > 1 and not (p.requires_grad or deferred.is_placeholder(p))
    )
    really(parts, world)


with (
    mock.patch.object(deferred, "hashlib", wraps=hashlib) as hashing,
    mock.patch.object(quantization, "_pack", wraps=quantization._pack) as packing,
    mock.patch.object(placement, "move", move),
):
    status = main()
# The last hash is that of the digests.
done = {"hashed": hashing.sha256.call_count - 1, "quantized": packing.call_count, "matrices_on_the_host": len(held)}
Path(f"start-{os.environ['RANK']}.json").write_text(json.dumps(done))
sys.exit(status)
