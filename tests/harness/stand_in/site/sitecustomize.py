"""On PYTHONPATH, gives torch the stand-in's kernels as soon as a program has imported it."""

import importlib.machinery
import runpy
import sys
from pathlib import Path


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                runpy.run_path(str(Path(__file__).parents[1] / "kernels.py"))["install"]()

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _Finder)
