"""command=export: the model in a file that loads without this package."""

from trainer.api.exporting import export
from trainer.api.session import Session
from trainer.api.trained import find_weights
from trainer.commands.output import check_output, writing
from trainer.job import Job
from trainer.storage.exports import WRITERS, require_onnx


def run(job: Job, session: Session) -> int:
    output = session.world.on_first(lambda: check_output(job, None, tuple(WRITERS)))
    if output.suffix.lower() == ".onnx":
        session.world.on_first(require_onnx)
    weights = find_weights(job, session)

    def write() -> None:
        with writing(output):
            export(job, weights, output)

    session.world.on_first(write)
    return 0
