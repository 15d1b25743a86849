"""Decides what a mirror and a run's folder may do to each other. Neither ever overwrites work that only it lacks."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import yaml

from trainer.errors import UserError, some
from trainer.mirror.contents import CONFIG, newest_step
from trainer.mirror.download import download_run
from trainer.mirror.lease import NAME, Lease
from trainer.mirror.upload import Uploader, stamps_in
from trainer.storage.files import read_json, write_json
from trainer.storage.remote import Remote
from trainer.storage.run_folder import RunFolder


class Keeper:
    """The folder's note names its run, its last step in common with the mirror, and what its last job has sent."""

    def __init__(self, url: str, folder: RunFolder, tick: Callable[[], None]) -> None:
        self._url = url
        self._folder = folder
        self._tick = tick
        self._remote = Remote("run.mirror", url, tick)
        self._note = read_json(folder.mirror_note)
        self._uploader: Uploader | None = None
        self.lease = Lease(self._remote, url)

    def config(self) -> str | None:
        """Return the config of the run that the mirror holds."""
        content = self._remote.read(CONFIG)
        return content.decode() if content and self.lease.read() else None

    def _look(self) -> dict[str, Any]:
        """Return the mirror's own file, after refusing a place that holds anything but this run."""
        found = self.lease.read()
        if not found:
            with suppress(FileNotFoundError):
                names = [path.rpartition("/")[2] for path in self._remote.files.ls(self._remote.root, detail=False)]
                if others := [name for name in names if name and not name.startswith(NAME)]:
                    raise UserError(
                        f"run.mirror={self._url} holds something other than a mirror ({some(others, 3)}). Name an "
                        "empty place."
                    )
        is_other_run = self._folder.holds_run() and self._note.get("run") != found.get("run")
        if found and is_other_run and self._holds_run():
            raise UserError(
                f"run.mirror={self._url} holds another run than run.dir={self._folder.path}. Name another mirror, or "
                "an empty run.dir to continue the mirror's run."
            )
        if found and self._have_parted(found):
            raise UserError(
                f"since step {self._note['step']}, run.dir={self._folder.path} and run.mirror={self._url} have each "
                f"been trained on with other settings, to steps {newest_step(self._folder)} and {found['step']}. Name "
                "another mirror for the folder's run, or an empty run.dir for the mirror's."
            )
        return found

    def _have_parted(self, found: dict[str, Any]) -> bool:
        """With the same settings, the one that is behind has only steps that the other has taken too."""
        common = self._note.get("step")
        if common is None or not self._folder.holds_run() or min(found["step"], newest_step(self._folder)) <= common:
            return False
        return _settings(self._remote.read(CONFIG) or b"{}") != _settings((self._folder.path / CONFIG).read_bytes())

    def _holds_run(self) -> bool:
        return bool(self._remote.files.exists(self._remote.path(CONFIG)))

    def _is_ahead(self, found: dict[str, Any]) -> bool:
        is_whole = self._folder.holds_run() and not self._note.get("is_incomplete")
        return bool(found) and (not is_whole or found["step"] > newest_step(self._folder)) and self._holds_run()

    def claim(self) -> bool:
        """Take the mirror for this job. Return whether it has more of the run than the folder does."""
        found = self.lease.wait_until_free(self._look(), self._tick)
        is_ahead = self._is_ahead(found)
        listing = self._remote.listing()
        is_same_run = CONFIG in listing
        run = found["run"] if is_same_run else self._note.get("run") or secrets.token_hex(8)
        self.lease.take(run, found["step"] if is_same_run else 0)
        known = self._note.get("sent", {}) if found.get("job") == self._note.get("job") else {}
        sent = {name: stamp for name, stamp in known.items() if listing.get(name, {}).get("size") == stamp[0]}
        self._uploader = Uploader(self._folder, self._remote, self.lease, sent)
        return is_ahead

    def fetch(self) -> int | None:
        """Fill the folder if the mirror is ahead of it, and return the step that it then has."""
        found = self._look()
        if not self._is_ahead(found):
            return None
        self._write_note(run=found["run"], is_incomplete=True)
        names = download_run(self._remote, self._folder)
        if self._uploader:
            self._uploader.sent = stamps_in(self._folder, names)
        self._write_note(run=found["run"], step=newest_step(self._folder))
        return newest_step(self._folder)

    def upload(self) -> int:
        """Bring the mirror up to date, and return its step."""
        if not self.lease.facts:
            self.claim()
        assert self._uploader
        step = self.lease.facts["step"]
        if step > newest_step(self._folder):  # it was out of reach at the start, and so was not fetched
            raise OSError(f"it has step {step} from another folder, which is further than this job has come")
        facts = {"run": self.lease.facts["run"], "job": self.lease.job}
        if self._note.get("job") != self.lease.job:  # or the next job would take a half-filled mirror for another's
            self._write_note(**facts, step=step)
        self._uploader.send()
        self._write_note(**facts, step=self.lease.facts["step"], sent=self._uploader.sent)
        return self.lease.facts["step"]

    def _write_note(self, **note: Any) -> None:
        self._note = note
        write_json(self._folder.mirror_note, note)


def _settings(config: bytes) -> dict[str, Any]:
    return {key: value for key, value in yaml.safe_load(config).items() if key not in ("run", "devices")}
