"""Spares torchrun's ranks the import of torch, which is most of a short job's time.

They are forked from the agent before it has a thread, and wait for the command that it would have started.
"""

import atexit
import json
import os
import runpy
import subprocess
import sys
import threading
import traceback


def _become_rank(orders):
    with open(orders) as pipe:
        order = pipe.read()
    status = 0
    try:
        if order:
            arguments, env = json.loads(order)
            os.setsid()
            os.environ.update(env)
            sys.path.insert(0, os.getcwd())
            _, module, *overrides = arguments[arguments.index("-m") :]
            sys.argv = [module, *overrides]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def install(count):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    waiting = []
    for _ in range(count):
        orders, writer = os.pipe()
        if not (pid := os.fork()):
            for descriptor in (writer, *(other for _, other in waiting)):
                os.close(descriptor)
            _become_rank(orders)
        os.close(orders)
        waiting.append((pid, writer))

    class Preforked(subprocess.Popen):
        def __init__(self, arguments, env):
            self._order = json.dumps([arguments, env])
            super().__init__(arguments)

        def _execute_child(self, *_):
            (self.pid, writer), self._child_created = waiting.pop(0), True
            with open(writer, "w") as pipe:
                pipe.write(self._order)

    def start(handler, arguments, env, start_anew=SubprocessHandler._popen):
        return Preforked(arguments, env) if waiting else start_anew(handler, arguments, env)

    SubprocessHandler._popen = start  # those that are never needed leave when the agent does
