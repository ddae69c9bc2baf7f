import math
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests.cli.inside import run_here
from tests.harness.weights import bits_of, plainly


@pytest.fixture
def model(tmp_path):
    save_file({"w": torch.randn(3000)}, path := tmp_path / "my model.safetensors")
    return path


def test_a_preloaded_copy_stays_for_weights_until_it_is_removed(command, daemon, model):
    done = command("preload", str(model), "--dtype", "bfloat16")
    client = daemon.client()
    (info,) = client.list()
    assert (done.status, done.out) == (0, f"loaded {info.name} (8.0 KiB on cpu, kept forever)\n")
    assert info.keep == math.inf
    weights = client.weights(model.parent, dtype=torch.bfloat16)
    assert bits_of(weights) == bits_of(plainly(model, dtype=torch.bfloat16))
    assert [found.id for found in client.list()] == [info.id]
    assert command("preload", str(model), "--dtype", "bfloat16", "--keep", "1h").out == done.out
    assert command("rm", info.name).status == 0
    del weights
    daemon.wait_until_empty()


def test_bad_arguments_get_one_line(command, daemon, model):
    for arguments, status, text in (
        (["/absent"], 1, "cannot read /absent"),
        ([model, "--keep", "soon"], 1, "--keep: 'soon' is not a duration"),
        ([model, "--dtype", "int8"], 1, "dtype is None or one of"),
        ([model, "--device", "disk"], 1, "disk"),
        ([model, "--public", "--address", "@shmd-test-own"], 1, "needs the node's daemon"),
        (["--list", "/absent"], 1, "cannot read /absent"),
        ([], 2, "either a SOURCE or --list"),
    ):
        done = command("preload", *map(str, arguments))
        assert (done.status, text in done.err.splitlines()[-1]) == (status, True), done.err
    assert daemon.client().list() == []


def test_a_list_goes_on_past_its_bad_lines(command, daemon, model, tmp_path):
    lines = ["\ufeff# Bob's", "/absent", "", "'open", "x --colour", f'"{model}" --keep 1h  # one ']
    listed = tmp_path / "list"
    (tmp_path / "run#2").symlink_to(model)
    lines += [f"{tmp_path}/run#2 --dtype float16 #Bob's", "--public"]
    listed.write_text("\r\n".join(lines), newline="")
    done = command("preload", "--list", str(listed), "--keep", "2h")
    assert done.status == 1
    assert [n for n in range(9) if f"{listed}, line {n}:" in done.err] == [2, 4, 5, 8]
    assert sorted(info.keep for info in daemon.client().list()) == [3600, 7200]


def test_a_terminal_shows_progress(rank, model):
    def preload(me):
        screen, terminal = os.openpty()
        os.dup2(terminal, 2)
        preadv, shown = os.preadv, bytearray()

        def once_shown(*arguments):
            while b"copied" not in shown:
                shown.extend(os.read(screen, 4096))
            return preadv(*arguments)

        with mock.patch("os.preadv", once_shown):
            return run_here(me, ["preload", str(model)], None)[0], shown.decode()

    status, shown = rank(env={"TERM": "xterm"}).run(preload)
    assert (status, "of 12.0 KiB" in shown) == (0, True)
