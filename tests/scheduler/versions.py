"""Versions of the probe that a test has changed, before or after they are installed."""

import functools
import sys
from importlib.abc import InspectLoader

from dask_autoscaler.probe.contract import NAME_PREFIX
from dask_autoscaler.scheduler.probing import SOURCES, ProbeVersion

# For `shuffles.py`, so that time alone neither releases a judged shuffle nor lets a new one through.
# An import can stall the loop for longer than a shuffle's gate waits for the next poll.
HOLD_FOR_EVER = """
_VERDICT_LIFETIME, _instruct = 3600, ShuffleGate.instruct
ShuffleGate.instruct = lambda gate, verdict, listening_for: _instruct(gate, verdict, 3600)
"""


def compile_each_module_once():
    """Compiling is most of what an install costs. Each still gets modules of its own, with fresh globals."""
    InspectLoader.source_to_code = staticmethod(functools.cache(InspectLoader.source_to_code))


def version_with(**additions):
    """Each keyword names a module of the probe, and gives the text to add at its end."""
    return ProbeVersion({**SOURCES, **{module: SOURCES[module] + text for module, text in additions.items()}})


def probe_in(scheduler):
    (probe,) = (each for name, each in scheduler.plugins.items() if name.startswith(NAME_PREFIX))
    return probe


def probe_globals(scheduler, module):
    """The globals of one module of the installed probe, for a test to change."""
    return vars(sys.modules[type(probe_in(scheduler)).__module__.replace(".plugin", f".{module}")])
