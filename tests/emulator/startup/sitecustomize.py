"""Python imports this on starting, since the launcher puts its folder on PYTHONPATH.

It waits for the process to import torch. Helpers that never do start as quickly as ever, and a
script can still set torch's environment variables first.
"""

import ctypes
import importlib.util
import os
import sys


class AfterImportingTorch:
    searching = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None:
            return None
        import_torch = spec.loader.exec_module

        def import_torch_and_wrap(module):
            import_torch(module)
            importlib.import_module("emulated_torch.operators").wrap_all()

        spec.loader.exec_module = import_torch_and_wrap
        return spec


if hasattr(ctypes.CDLL(None), "emulator_count"):
    sys.meta_path.insert(0, AfterImportingTorch())
    # Lets a script in any folder import `tests.emulator`.
    sys.path.append(os.path.abspath(os.path.join(__file__, "../../../..")))
