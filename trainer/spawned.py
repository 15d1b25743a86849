"""What each rank runs when `fit` was called with `ranks=N`: the command, on the caller's objects."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from trainer.__main__ import main
from trainer.errors import UserError
from trainer.given import Given
from trainer.runtime.spawn import MISTAKE


def _note_mistake(error: UserError, path: Path) -> None:
    """Leave the first rank's message for the caller. The output will not do, as users' code may print anything."""
    with suppress(FileExistsError), open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
        file.write(str(error))


if __name__ == "__main__":
    parcel = Path(sys.argv.pop(1))
    keys = json.loads(sys.argv.pop(1))
    sys.exit(main(Given(dict.fromkeys(keys), parcel), lambda error: _note_mistake(error, parcel.with_name(MISTAKE))))
