"""On PYTHONPATH, installs the stand-in in any new interpreter that imports the client."""

import importlib.machinery
import runpy
import sys
from pathlib import Path


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "shmd_client.memory.cuda.torch_side":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            runpy.run_path(str(Path(__file__).parents[1] / "__init__.py"))["install"](module)

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _Finder)
