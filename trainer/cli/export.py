"""command=export: the model in a file or a folder that loads without this package."""

from pathlib import Path

from trainer.assembly.for_inference import find_weights, load_trained
from trainer.cli.output import check_output, check_output_folder, writing
from trainer.config.job import Job
from trainer.config.options import is_hub_model
from trainer.export.folder import DESCRIPTION, export_folder
from trainer.export.formats import WRITERS, require_onnx
from trainer.export.rounding import dtype_of
from trainer.export.single_file import export
from trainer.runtime.session import Session


def run(job: Job, session: Session) -> int:
    dtype_of(job)
    named = job.config.output or ""
    is_folder = named.endswith("/") or (is_hub_model(job.config.model) and Path(named).suffix.lower() not in WRITERS)
    output = session.world.on_first(
        lambda: check_output_folder(job, DESCRIPTION) if is_folder else check_output(job, None, tuple(WRITERS))
    )
    if not is_folder and output.suffix.lower() == ".onnx":
        session.world.on_first(require_onnx)
    weights = find_weights(job, session)

    def write() -> None:
        with writing(output):
            if is_folder:
                export_folder(job, load_trained(job, weights), output)
            else:
                export(job, weights, output)

    session.world.on_first(write)
    return 0
