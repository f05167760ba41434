"""Python imports this on starting, since the launcher puts its folder on PYTHONPATH.

It waits for the process to import torch. Helpers that never do start as quickly as ever, and a
script can still set torch's environment variables first.
"""

import ctypes
import importlib.util
import os
import sys


class AfterImport:
    """A finder that calls `action(module)` once the module of this name has been imported."""

    def __init__(self, name, action):
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name, path=None, target=None):
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module):
            execute(module)
            self.action(module)

        spec.loader.exec_module = execute_and_act
        return spec


def wrap_operators(torch):
    from emulated_torch import operators

    operators.wrap_all()


class NoTritonDriver:
    """Triton's own driver would fail before any launch, on a missing symbol."""

    def __getattr__(self, name):
        raise NotImplementedError(
            "The emulated GPU cannot compute a Triton kernel, such as Inductor generates. Compile "
            'with backend="aot_eager", mark the test `real_card`, or see docs/contributing.md.'
        )


def refuse_triton(module):
    module.driver.set_active(NoTritonDriver())


if hasattr(ctypes.CDLL(None), "emulator_count"):
    sys.meta_path.insert(0, AfterImport("torch", wrap_operators))
    sys.meta_path.insert(0, AfterImport("triton.runtime.driver", refuse_triton))
    # Lets a script in any folder import `tests.emulator`.
    sys.path.append(os.path.abspath(os.path.join(__file__, "../../../..")))
