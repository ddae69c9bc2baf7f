"""What runs in a rank. `import torch` imports this while it is half done, so it must stay small."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _FormerModules:
    """Last on sys.meta_path. It makes the modules that are gone, for pickles that name them."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != __name__:
            return None
        from shmd_client.former_names import MODULES

        if rest not in MODULES:
            return None
        return ModuleSpec(name, self, loader_state=MODULES[rest], is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        vars(module).update(module.__spec__.loader_state)


sys.meta_path.append(_FormerModules())
