"""Prints a verdict, and writes it to failure.json."""

import dataclasses
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from trainer.storage.files import write_json
from trainer.storage.run_folder import RunFolder
from trainer.watch.evidence import Evidence, Verdict
from trainer.watch.verdict import spans

_WIDTH = 100


def render(verdict: Verdict, title: str, checkpoint: Path | None = None, files: Path | None = None) -> str:
    if verdict.rank is not None:
        culprit = ", ".join(filter(None, [str(verdict.rank), verdict.host, verdict.device, verdict.gpu_uuid]))
    else:
        culprit = "the evidence does not single out one rank"
        culprit += f"; look at {spans(verdict.suspects)}" if verdict.suspects else ""
    rows = {
        "what": textwrap.shorten(verdict.message, 400, placeholder=" ..."),
        "rank": culprit,
        "step": verdict.step,
        "phase": verdict.phase,
        "your code": verdict.where,
        "innermost": verdict.innermost if not verdict.where else None,
        "given": verdict.given,
        "waiting": f"rank{'s' * (len(verdict.waiting) > 1)} {spans(verdict.waiting)}" if verdict.waiting else None,
        "try": verdict.advice,
        "replay": verdict.replay,
        "checkpoint": checkpoint or "none yet",
        "evidence": files,
    }
    lines = [f" ddp-trainer {title}: {verdict.kind.replace('_', ' ')} ".center(_WIDTH, "=")]
    for label, value in rows.items():
        if value is not None:
            lines += [f"{'' if number else label:<12}{part}" for number, part in enumerate(_lines(label, str(value)))]
    return "\n".join([*lines, "=" * _WIDTH])


def _lines(label: str, text: str) -> list[str]:
    room = _WIDTH - 12
    if label == "given":  # failure.json has more of each line
        return [line if len(line) <= room else f"{line[:30]} ... {line[35 - room :]}" for line in text.splitlines()]
    # Paths stay in one piece, to be clicked or copied.
    return textwrap.wrap(text, room) if label in ("what", "try") else [text]


def say(text: str) -> None:
    with suppress(OSError):  # the terminal may be gone, and the job must still be ended
        sys.stderr.write(f"\n{text}\n")
        sys.stderr.flush()


def write_failure(folder: RunFolder, verdict: Verdict, ranks: list[Evidence]) -> None:
    newest = next(iter(folder.step_files()), None)
    evidence = [dataclasses.asdict(rank) for rank in ranks]
    record = {**dataclasses.asdict(verdict), "checkpoint": newest and str(newest), "ranks": evidence}
    write_json(folder.failure, record)
