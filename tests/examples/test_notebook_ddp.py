"""The example's cells, and spawn's failures, in a real Jupyter kernel."""

import json
import os
import re
import sys

import pytest

from tests.harness.programs import EXAMPLES, without_gloo_greetings
from tests.harness.waiting import is_running, wait_for

jupyter = pytest.importorskip("jupyter_client")

pytestmark = pytest.mark.integration


class Notebook:
    def __init__(self, folder, env):
        (folder / "python").mkdir()
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": command, "display_name": "python", "language": "python"}
        (folder / "python" / "kernel.json").write_text(json.dumps(spec))
        self.kernel = jupyter.KernelManager(
            kernel_name="python",
            kernel_spec_manager=jupyter.kernelspec.KernelSpecManager(kernel_dirs=[str(folder)]),
            transport="ipc",
            ip=str(folder / "ipc"),
            connection_file=str(folder / "connection.json"),
        )
        # With pytest's variable, the kernel would not pass on what its children print.
        env = {name: value for name, value in env.items() if name != "PYTEST_CURRENT_TEST"}
        self.kernel.start_kernel(env={**env, "IPYTHONDIR": str(folder / "ipython")}, cwd=folder)
        self.client = self.kernel.client()
        self.client.start_channels()
        self.output = {"stdout": "", "stderr": ""}

    @property
    def printed(self):
        return without_gloo_greetings(self.output["stdout"])

    def run(self, cell, on_output=lambda: None):
        """Returns the cell's error as the user sees it, if it has one."""

        def note(message):
            if message["msg_type"] == "stream":
                before = self.printed
                self.output[message["content"]["name"]] += message["content"]["text"]
                if self.printed != before:
                    on_output()

        reply = self.client.execute_interactive(
            cell, timeout=100, output_hook=note, stop_on_error=False
        )["content"]
        return f"{reply['ename']}: {reply['evalue']}" if reply["status"] == "error" else None

    def close(self):
        self.client.stop_channels()
        if self.kernel.has_kernel:
            self.kernel.shutdown_kernel()


@pytest.fixture
def daemon(node):
    return node.daemon


@pytest.fixture
def notebook(node, tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("k"), node.env)
    try:
        notebook.client.wait_for_ready(60)
        # The example starts a rank for each core.
        cores = sorted(os.sched_getaffinity(0))[:2]
        assert notebook.run(f"import os; os.sched_setaffinity(0, {cores})") is None
        yield notebook
    finally:
        notebook.close()


def test_it_trains_to_the_weights_of_one_process(node, daemon, notebook):
    for cell in (EXAMPLES / "notebook_ddp.py").read_text().split("\n# %%\n")[1:]:
        assert notebook.run(cell) is None
    report = r"loss (\S+) -> (\S+); \d+ ranks reached the same weights as one process\n"
    before, after = map(float, re.fullmatch(report, notebook.printed).groups())
    assert after < before / 4
    assert notebook.output["stderr"] == ""
    notebook.close()
    daemon.wait_until_empty()
    assert daemon.metric("shmd_client_crashes_total") == 0
    node.check_contexts([0], [0], [1])


FAILING = """
import os, signal, time, shmd, torch, torch.distributed as dist

def work(rank, how):
    if rank == 1 and how == "raise":
        return {}["missing key"]
    if rank == 1 and how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "sleep":
        print(os.getpid())
        time.sleep(1000)
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize("node", ["cpu"], indirect=True)
def test_a_traceback_a_signal_and_an_interrupt_all_reach_the_notebook(daemon, notebook):
    assert notebook.run(FAILING) is None

    error = notebook.run('shmd.spawn(work, ("raise",), 2)')
    assert re.match(r"RankFailed: rank 1 \(pid \d+\) raised KeyError: 'missing key'", error)
    assert 'return {}["missing key"]' in error

    error = notebook.run('shmd.spawn(work, ("kill",), 2)')
    assert re.match(r"RankFailed: rank 1 \(pid \d+\) was killed by SIGKILL", error)

    error = notebook.run('shmd.spawn(work, ("sleep",))', on_output=notebook.kernel.interrupt_kernel)
    assert error.startswith("KeyboardInterrupt")
    wait_for(lambda: not is_running(int(notebook.printed)))
    assert notebook.output["stderr"] == ""
    daemon.wait_until_empty()
