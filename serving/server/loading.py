"""Keeping the garbage collector out of a backend's start.

A start makes a great many objects that stay alive, and the collector would scan them over and over.
Importing this module pauses it, so the backend imports this module first.
"""

import ctypes
import gc

gc.disable()


def end_loading() -> None:
    """Collect garbage again, but only among newer objects, and give freed memory back.

    The little garbage that the start left stays, since finding it would take a whole scan.
    """
    gc.freeze()
    gc.enable()
    ctypes.CDLL(None).malloc_trim(0)  # Compiling and checking a graph takes copies of its weights.
