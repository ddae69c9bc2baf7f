"""Work that is still running when memory is published, sent or let go of."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import shmd
from shmd_client.memory.cuda import devices, pending
from tests.harness import stand_in
from tests.harness.gpu import capturing, fill_slowly, in_forked_child
from tests.harness.programs import ROOT, run

pytestmark = pytest.mark.cuda

BYTES = ("x", 4, torch.uint8, "cuda:0")


def observer(gpus):
    """It has its context already, so that it looks before slow work could end by itself."""
    return gpus.rank().hold("warm", 1, device="cuda:0")


def read(me):
    return me.client.attach("x", timeout=0).tolist()


def test_init_finishes_before_anyone_sees_it(gpus):
    watcher = observer(gpus)
    gpus.rank().hold(*BYTES, init=lambda t: fill_slowly(t, 7))
    assert watcher.run(read) == [7] * 4


def test_sending_finishes_what_was_launched_before(gpus):
    def send(me):
        fill_slowly(me.tensor, 7)
        return bytes(ForkingPickler.dumps(me.tensor))

    watcher = observer(gpus)
    data = gpus.rank().hold(*BYTES).run(send)
    assert watcher.run(lambda me: ForkingPickler.loads(data).tolist()) == [7] * 4


@pytest.mark.parametrize("where", ["here", "on another thread", "with an old driver"])
def test_letting_go_waits_for_pending_work(gpus, where):
    def let_go(me):
        pending._RELEASE_SECONDS = 60  # other tests may be slowing the GPU
        fill_slowly(me.tensor, 7)
        if where == "on another thread":
            ThreadPoolExecutor(1).submit(delattr, me, "tensor").result()
        else:
            del me.tensor
        return me.client.list("x")[0].holders

    watcher = observer(gpus)
    rank = gpus.rank(STAND_IN_OLD_DRIVER=str(int(where == "with an old driver")))
    assert rank.hold(*BYTES, keep=60).run(let_go) == []
    assert watcher.run(read) == [7] * 4


def test_a_multiprocessing_child_finishes_its_work_at_exit(gpus):
    def launch(me):
        os.held_to_the_end = me.tensor
        fill_slowly(me.tensor, 7)

    writer = gpus.rank().hold(*BYTES, keep=60)
    writer.run(launch)
    writer.exit()
    assert gpus.rank().run(read) == [7] * 4


def test_a_program_exits_cleanly_with_tensors_held_and_work_pending(gpus):
    script = f"""
import sys; sys.path.append({str(ROOT)!r})
import shmd, torch
from tests.harness.gpu import fill_slowly
tensor = shmd.Client().acquire(*{BYTES!r}, keep=60)
cycle = [shmd.Client().acquire("pinned", 4, pin=True)]
cycle.append(cycle)
fill_slowly(tensor, 7)
"""
    run([sys.executable, "-c", script], gpus.program_env)
    assert gpus.rank().run(read) == [7] * 4
    assert gpus.daemon.metric("shmd_client_crashes_total") == 0


def test_letting_go_during_a_graph_capture_waits_for_its_end(gpus):
    def capture(me):
        held = [me.client.acquire(name, 1, device="cuda:0") for name in "ab"]
        held.append(me.client.acquire("c", 1, pin=True))
        with capturing():
            del held[0]
            ThreadPoolExecutor(1).submit(held.clear).result()
            during = len(me.client.list())
        return during, len(me.client.list())

    assert gpus.rank().run(capture) == (3, 0)


def test_sending_from_another_thread_waits_for_a_graph_capture(gpus):
    def capture(me):
        sender = threading.Thread(target=ForkingPickler.dumps, args=(me.tensor,))
        with capturing():
            sender.start()
            sender.join(0.1)
            waited = sender.is_alive()
        sender.join()
        return waited, me.client.list("x")[0].tickets

    assert gpus.rank().hold(*BYTES).run(capture) == (True, 1)


@pytest.mark.parametrize("call", ["create", "pin", "send"])
def test_what_would_ruin_a_capture_is_refused_within_it_and_waits_beside_it(gpus, call):
    def capture(me):
        attempt = {
            "create": lambda: me.client.acquire("y", 1, device="cuda:0"),
            "pin": lambda: me.client.acquire("y", 1, pin=True),
            "send": lambda: ForkingPickler.dumps(me.tensor),
        }[call]
        other = ThreadPoolExecutor(1)
        with capturing():
            with pytest.raises(shmd.InvalidRequest, match="this thread is capturing"):
                attempt()
            patience, pending._CAPTURE_SECONDS = pending._CAPTURE_SECONDS, 0.01
            with pytest.raises(shmd.Timeout, match="another thread to finish capturing"):
                other.submit(attempt).result()
            pending._CAPTURE_SECONDS = patience
            later = other.submit(attempt)
        return len(later.result())

    assert gpus.rank().hold(*BYTES).run(capture)


def test_an_accelerator_graph_is_watched_too(gpus):
    def capture(me):
        # Not every torch has one for CUDA. Like theirs, this captures past torch.cuda.CUDAGraph.
        torch.accelerator.Graph = type("Graph", (torch._C._CUDAGraph,), {})
        me.tensor = me.client.acquire(*BYTES)
        graph = torch.accelerator.Graph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(pool=None, capture_error_mode="global")
            del me.tensor
            during = len(me.client.list())
            graph.capture_end()
        return during, len(me.client.list())

    assert gpus.rank().run(capture) == (1, 0)


def test_a_forked_child_cannot_use_it_but_can_drop_it_and_send_it_on(gpus):
    def fork(me):
        def child():
            for attempt in (lambda: me.client.attach("x"), lambda: me.client.acquire(*BYTES)):
                with pytest.raises(shmd.DeviceUnavailable, match=r"forked from pid.*spawn"):
                    attempt()
            ForkingPickler.dumps(me.tensor)
            del me.tensor

        fill_slowly(me.tensor, 7)
        status = in_forked_child(child)
        del me.tensor
        return status, me.client.list("x")[0].tickets, read(me)

    assert gpus.rank().hold(*BYTES).run(fork) == (0, 1, [7] * 4)


def test_a_release_that_ctrl_c_interrupts_is_only_put_off(gpus):
    def interrupt(me):
        def interrupted(*arguments):
            pending._wait = wait
            raise KeyboardInterrupt

        other = me.client.acquire("y", 1, device="cuda:0")
        wait, pending._wait = pending._wait, interrupted
        sys.unraisablehook = lambda report: None
        del me.tensor
        during = len(me.client.list())
        del other
        return during, len(me.client.list())

    assert gpus.rank().hold(*BYTES).run(interrupt) == (2, 0)


@pytest.mark.stand_in
def test_a_gpu_that_has_faulted_is_logged_and_does_not_end_the_wait_for_another(gpus):
    def let_go(me):
        pending._RELEASE_SECONDS = 60
        fill_slowly(me.client.attach("x", device="cuda:1"), 7)
        driver = devices.driver()
        call = driver.call

        def fail_once(function, *arguments):
            if function != "cuEventQuery":
                return call(function, *arguments)
            del driver.call
            raise shmd.DeviceUnavailable("CUDA_ERROR_ILLEGAL_ADDRESS")

        driver.call, logged = fail_once, []
        pending.log.warning = lambda text, *args: logged.append(text % args)
        del me.tensor
        return logged

    (line,) = gpus.rank().hold(*BYTES, keep=60).run(let_go)
    assert line == "while letting go of GPU memory: CUDA_ERROR_ILLEGAL_ADDRESS"
    assert gpus.rank().run(read) == [7] * 4


@pytest.mark.stand_in
def test_nothing_stays_with_the_driver(gpus):
    def churn(me):
        outstanding = stand_in.library().stand_in_outstanding
        held = [me.client.acquire(*BYTES, readonly=True), me.client.acquire("y", 4, pin=True)]
        during = outstanding()
        held.clear()
        return during, outstanding()

    assert gpus.rank().run(churn) == (3, 0)  # a reservation, its mapping and a pinned range


def test_ctrl_c_at_any_instant_of_a_release_leaves_other_threads_able_to_wait(gpus):
    def interrupt_often(me):
        chance, other = random.Random(0), ThreadPoolExecutor(1)
        devices.with_contexts = lambda gpus: []  # so that more of the instants are around the lock
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(1000):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-4))
                while True:
                    pending.release(int)
        other.submit(pending.finish).result(20)

    gpus.rank().hold(*BYTES).run(interrupt_often)


def test_ctrl_c_at_any_instant_of_a_wait_leaves_other_threads_able_to_wait(gpus):
    def interrupt_often(me):
        chance, other = random.Random(0), ThreadPoolExecutor(1)
        devices.with_contexts = lambda gpus: []
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        kept = []  # as a notebook keeps the last traceback
        gc.disable()  # a finalizer would swallow the interrupt
        for _ in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-4))
                while True:
                    pending.finish()
            except KeyboardInterrupt as error:
                kept.append(error)
        other.submit(pending.finish).result(20)

    gpus.rank().hold(*BYTES).run(interrupt_often)
