"""With this folder on PYTHONPATH and SIMULATED_GPUS=N, every Python process that imports torch sees N GPUs."""

import atexit
import gc
import importlib.machinery
import os
import sys


class _TorchFinder:
    """Installs the simulation as soon as torch has been imported. A process that needs no torch stays without it."""

    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_and_install(module):
            import_torch(module)
            sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
            importlib.import_module("simulated_gpu").install()

        spec.loader.exec_module = import_and_install
        return spec


if os.environ.get("TRAINER_TEST_JOB"):  # The collector would slow the imports, and the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
if os.environ.get("SIMULATED_GPUS"):
    sys.meta_path.insert(0, _TorchFinder())
