import re
import sys
import types
from pathlib import Path

import pytest

import shmd
from shmd_client.torch_glue import patches
from tests.harness.programs import ROOT, run

PAGE = (ROOT / "docs/patches.md").read_text()
ROWS = [line.split("|")[2] for line in PAGE.splitlines() if line.startswith("| ")][1:]


def test_the_page_has_a_row_for_each_patch_with_its_names_and_no_others():
    for names, row in zip(patches.TABLE, ROWS, strict=True):
        words = set(re.findall(r"\w+", row)) | {"torch"}
        for name in names:
            library, *_, attribute = name.removesuffix(".*").split(".")
            assert {library, attribute} <= words, name
        parts = {part for name in names for part in name.split(".")}
        assert set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", row)))) <= parts


def test_the_page_is_short():
    assert len(re.findall(r"\S*\w\S*", PAGE)) <= 450


def unlisted_changes(env, device):
    program = Path(__file__).with_name("use_features.py")
    changed = set(run([sys.executable, program, device], env).split())
    # A class is found under the module that defines it, which may not be where the table finds it.
    listed = {(name.split(".")[0], *name.split(".")[-2:]) for name in patches.NAMES}
    unlisted = set()
    for name in changed:
        library, owner, attribute = name.split(".")[0], *name.split(".")[-2:]
        if not {(library, owner, attribute), (library, owner, "*")} & listed:
            unlisted.add(name)
    return changed, unlisted


def test_using_each_feature_changes_nothing_that_the_table_lacks(daemon):
    changed, unlisted = unlisted_changes(daemon.env, "cpu")
    assert unlisted == set()
    assert changed >= {
        "torch.storage.UntypedStorage.is_shared",
        "torch.utils.data._utils.collate.default_collate_fn_map",
        "multiprocessing.reduction.ForkingPickler.reducer_override",
        "joblib.pool.CustomizablePickler.dump",
    }


@pytest.mark.cuda
def test_nor_does_using_a_gpu(gpus):
    changed, unlisted = unlisted_changes(gpus.program_env, "cuda:0")
    assert unlisted <= {"torch.cuda._get_device_properties"}  # torch adds it as CUDA starts
    assert "torch.cuda.graphs.CUDAGraph.capture_begin" in changed


def test_a_name_that_the_table_lacks_is_refused():
    with pytest.raises(LookupError, match=r"os\.getpid is not in the table"):
        patches.wrap("os.getpid", lambda theirs: theirs)
    with pytest.raises(LookupError, match=r"sys\.path is not in the table"):
        patches.in_place("sys.path")


def test_a_name_that_torch_has_lost_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.accelerator", types.ModuleType("accelerator"))
    with pytest.raises(shmd.ShmdError, match=r"must patch torch\.accelerator\.Graph"):
        patches.around("torch.accelerator.Graph.capture_end", print)
