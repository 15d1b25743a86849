"""Reading stacks as faulthandler, Python's tracebacks and py-spy print them."""

import os
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

_TRAINER = str(Path(__file__).resolve().parents[1]) + "/"
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + "/"
_FRAMEWORKS = re.compile(
    r"-packages/(torch\w*|timm|hydra|omegaconf|numpy|PIL|tensorboard|filelock|tqdm|huggingface_hub)/"
)
_GENERATED = re.compile(r"^<|/torchinductor_")
_COLLECTIVE = "torch/distributed/distributed_c10d.py"
_PYTHON_FRAME = re.compile(r'^\s*File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)
_SPY_FRAME = re.compile(r"^    (\S+) \((.+\.py):(\d+)\)$", re.MULTILINE)


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


def from_dump(text: str, any_thread: bool = False, saving: bool = False) -> list[Frame]:
    """The frames that matter in a faulthandler dump, innermost first: a crashed thread's, or the main one's."""
    threads = re.split(r"^(?=Current thread|Thread 0x|Stack \()", text, flags=re.MULTILINE)[1:]
    crashed = [t for t in threads if t.startswith("Current") and _frames(t)] if "Fatal" in text else []
    chosen = crashed or threads[-1:]
    if any_thread:  # on a GPU, autograd runs users' backward code in a thread of its own
        # Python did not start it, so its frames do not begin in threading.py.
        chosen = [t for t in threads[:-1] if "/threading.py" not in t and t not in chosen] + chosen
    if saving and not crashed:  # the main thread only waits for the one that writes
        chosen = [t for t in threads[:-1] if f"{os.sep}checkpoint{os.sep}" in t][:1] or chosen
    return [frame for thread in chosen for frame in _frames(thread)]


def crashed_outside_python(text: str) -> bool:
    """In a thread that runs no Python, such as NCCL's watchdog."""
    return "Fatal" in text and "Current thread" not in text


def from_traceback(text: str) -> list[Frame]:
    return _frames(text.rpartition("Traceback (most recent call last)")[2])[::-1]


def from_spy(text: str) -> list[Frame]:
    threads = text.split("\nThread ")[1:]
    main = next((thread for thread in threads if '"MainThread"' in thread), "")
    return [Frame(file, int(line), name) for name, file, line in _SPY_FRAME.findall(main)]


def _frames(text: str) -> list[Frame]:
    return [Frame(file, int(line), name) for file, line, name in _PYTHON_FRAME.findall(text)]


def users_line(frames: list[Frame]) -> str | None:
    """The innermost line of the user's own code, or failing that, of a library that it uses."""
    ours = [depth for depth, frame in enumerate(frames) if frame.file.startswith(_TRAINER)]
    called = frames[: ours[-1]] if ours else frames  # what started the trainer is not what is stuck
    candidates = [frame for frame in called if not is_infrastructure(frame.file)]
    own = [frame for frame in candidates if "-packages/" not in frame.file]
    return (own or candidates)[0].place if candidates else None


def is_infrastructure(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return standard or file.startswith(_TRAINER) or bool(_FRAMEWORKS.search(file) or _GENERATED.search(file))


def in_collective(frames: list[Frame]) -> bool:
    return bool(frames) and frames[0].file.endswith(_COLLECTIVE)


def in_file_lock(frames: list[Frame]) -> bool:
    return bool(frames) and "/filelock/" in frames[0].file


def awaits_loader(frames: list[Frame]) -> bool:
    return any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in frames)
