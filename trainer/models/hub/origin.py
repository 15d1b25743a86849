"""Where a pretrained model's files come from: a folder, the run's own copy, or the hub."""

import os
import tempfile
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.compat.transformers import quietly
from trainer.errors import UserError, first_line
from trainer.storage.downloads import exclusively
from trainer.storage.files import read_json, replacing_folder, write_json
from trainer.storage.model_files import KEPT, WEIGHT_FILES, cached_folder, copy_side_files, has_weights, module_folders
from trainer.storage.run_folder import RunFolder

_ORIGIN = "origin.json"
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.codes", "*.spm", "*.md", "LICEN*", "NOTICE*"]


@dataclass
class Origin:
    """What model.name stands for."""

    name: str
    revision: str | None
    allows_code: bool
    run_dir: str | None = None
    named_in: str = "model.name"  # where the user can correct the name

    @property
    def is_run(self) -> bool:
        return Path(self.name, KEPT, _ORIGIN).exists()

    @property
    def adapted(self) -> "Origin | None":
        """If the name is a folder of adapters, their base."""
        settings = {} if Path(self.name, "config.json").exists() else read_json(Path(self.name, "adapter_config.json"))
        name = settings.get("base_model_name_or_path")
        if name and name.startswith("./") and not os.path.isdir(name):  # it may lie beside the adapters
            name = os.path.abspath(Path(self.name).parent / name)
        named_in = f"base_model_name_or_path of {Path(self.name, 'adapter_config.json')}"
        return Origin(name, settings.get("revision"), self.allows_code, named_in=named_in) if name else None

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name) or os.path.isdir(self.name)

    @property
    def target_kind(self) -> str | None:
        """If the name is a run, what its model was built to predict."""
        return read_json(Path(self.name, KEPT, _ORIGIN)).get("target_kind")

    @property
    def merged(self) -> Path | None:
        """A run that starts from another run or from adapters keeps that model, merged, in its own folder."""
        folder = self.run_dir and RunFolder(self.run_dir).base
        return folder if folder and (folder / "config.json").exists() else None

    def with_tokenizer(self, folder: Path) -> Path:
        """Return where the tokenizer is for the config in `folder`. Adapters may come with one of their own."""
        is_own = (
            self.adapted
            and not self.merged
            and folder.name != KEPT
            and Path(self.name, "tokenizer_config.json").exists()
        )
        return Path(self.name) if is_own else folder

    def kept_in(self, run_dir: str | None) -> Path | None:
        """Return the run's copy of the config and the tokenizer, if it has one, and adopt that copy's revision."""
        kept = read_json(Path(run_dir, KEPT, _ORIGIN)) if run_dir else {}
        if not kept:
            return None
        if kept["name"] == self.name:
            self.revision = self.revision or kept["revision"]
        return Path(str(run_dir), KEPT)

    def fetch(self, with_weights: bool, is_known: bool) -> Path:
        """Return the model's folder. If the run has used it before (`is_known`), a cached copy needs no network."""
        if self.merged:
            return self.merged
        if (self.is_run or self.adapted) and with_weights:
            raise UserError(
                f"model.name={self.name} is a run or a folder of adapters, which only training can start from. "
                "To use a run, name it in run.dir."
            )
        if self.is_run or self.adapted:
            return self.adapted.fetch(False, is_known) if self.adapted else Path(self.name, KEPT)
        if os.path.isfile(self.name):  # a config alone
            return Path(self.name)
        if os.path.isdir(self.name):
            if not Path(self.name, "config.json").exists():
                raise UserError(f"model.name={self.name} has no config.json. Name a folder that save_pretrained wrote.")
            return Path(self.name)
        if self.name.startswith(("/", ".", "~")) or self.name.endswith(".json"):  # no name on the hub is so
            raise UserError(
                f"{self.name} is not a folder. If the model has been moved, give its new place in {self.named_in}."
            )
        try:
            cached = cached_folder(self.name, self.revision) if is_known else None
            if cached:
                return cached
            folder = self._download(with_weights)
        except Exception as error:  # the errors of its HTTP library share no class with its own
            raise UserError(
                f"model.name={self.name} is not a folder, and fetching it failed ({first_line(error)[:200]}). "
                "Check its name on the hub and HF_TOKEN, or download it on another machine and name its folder."
            ) from None
        self.revision = folder.name
        return folder

    def _download(self, with_weights: bool) -> Path:
        from huggingface_hub import snapshot_download

        # On each node, the first rank to get the lock downloads, and the others then find the files.
        lock = Path(tempfile.gettempdir(), f"ddp-trainer-{os.getuid()}-{zlib.crc32(os.fsencode(self.name))}")
        with exclusively(lock), quietly() if cached_folder(self.name, self.revision) else nullcontext():
            for weights in WEIGHT_FILES:
                patterns = list(_SETTINGS)
                if with_weights:
                    patterns.append(weights)
                if self.allows_code:
                    patterns.append("*.py")
                options: Any = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
                folder = Path(snapshot_download(self.name, revision=self.revision, **options))
                if not with_weights or has_weights(folder):
                    break
            if subfolders := [f"{name}/*" for name in module_folders(folder)]:
                snapshot_download(self.name, revision=self.revision, allow_patterns=subfolders)
        return folder

    def keep(self, run_dir: Path, source: Path, parts: list[Any], target_kind: str, with_tokenizer: bool) -> None:
        """Save `parts`, such as the tokenizer, in the run's folder, with the side files of `source`."""
        record = {"name": self.name, "revision": self.revision, "target_kind": target_kind}
        if source == run_dir / KEPT:
            write_json(source / _ORIGIN, record)
            return
        with replacing_folder(run_dir / KEPT) as aside, quietly():
            for part in parts:
                part.save_pretrained(aside)
            copy_side_files(source, aside, self.allows_code, with_tokenizer)
            write_json(aside / _ORIGIN, record)
