"""Keeps the imported libraries away from the garbage collector, which would go through them again and again.

`gc.freeze` does not last, since a job unfreezes everything when its loader workers end.
"""

import ctypes
import gc


def keep_all_that_exists():
    everything = gc.get_objects()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(everything))  # Python would crash if it freed an untracked object.
    untrack = ctypes.pythonapi.PyObject_GC_UnTrack
    untrack.argtypes, untrack.restype = [ctypes.c_void_p], None
    for item in everything:
        untrack(id(item))
    untrack(id(everything))
