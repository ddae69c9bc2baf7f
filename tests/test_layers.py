"""The layer check sees only import statements, so shmd imports itself in no other way."""

import ast

from tests.harness.programs import ROOT

BY_STRING = {"import_module", "resolve_name", "__import__"}
# Each gets the name of a module of the user's or of a library, from a pickle or from a table.
OTHERS_MODULES = {"pickling/by_value.py", "pickling/pools.py", "pickling/rebuild.py"}
OTHERS_MODULES |= {"pickling/constructors.py", "pickling/huggingface.py", "torch_glue/private.py"}


def test_nothing_else_is_imported_by_string():
    found = set()
    for folder in ("client", "protos", "shmd"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if getattr(node, "attr", getattr(node, "id", None)) in BY_STRING:
                    found.add("/".join(path.parts[-2:]))
    assert found == OTHERS_MODULES
