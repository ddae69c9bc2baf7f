"""shmd changes nothing for objects that are not its own, and survives changes in cloudpickle."""

import collections
import gc
import pickle
import sys
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from tests.harness.programs import run

calls = collections.Counter()


class ByProtocol:
    def __reduce_ex__(self, protocol):
        calls["__reduce_ex__", protocol] += 1
        return int, ()


class ByReduce:
    def __reduce__(self):
        calls["__reduce__"] += 1
        return int, ()


class ByState:
    def __getstate__(self):
        calls["__getstate__"] += 1
        return {}


class Array(np.ndarray):
    def __reduce_ex__(self, protocol):
        calls["array", protocol] += 1
        return int, ()


class Tensor(torch.Tensor):
    def __reduce_ex__(self, protocol):
        calls["tensor", protocol] += 1
        return int, ()


def bystanders():
    arrays = np.ones(2).view(Array), torch.ones(2).as_subclass(Tensor)
    return [ByProtocol(), ByReduce(), ByState(), *arrays]


def calls_made_by(dumps):
    calls.clear()
    dumps(bystanders())
    return dict(calls)


def pools():
    import billiard.reduction
    import multiprocess.reduction
    from joblib.externals.loky.backend import reduction

    picklers = (
        ForkingPickler,
        multiprocess.reduction.ForkingPickler,
        billiard.reduction.ForkingPickler,
    )
    return [reduction.dumps, *(pickler.dumps for pickler in picklers)]


@pytest.mark.parametrize("number", range(4))
def test_a_pool_reduces_other_objects_as_plain_pickle_does(client, number):
    dumps, model = pools()[number], client.share(torch.nn.Linear(1, 1))
    expected = calls_made_by(lambda obj: pickle.dumps(obj, 4))
    assert calls_made_by(lambda obj: dumps(obj, protocol=4)) == expected
    assert calls_made_by(lambda obj: pickle.loads(dumps([model, obj], protocol=4))) == expected


@pytest.mark.parametrize("way", ["queue", "share"])
def test_shmds_own_pickler_reduces_each_object_once(client, way):
    send = client.queue("q").put if way == "queue" else client.share
    made = calls_made_by(lambda obj: send([torch.ones(1), obj]))
    assert made == calls_made_by(lambda obj: pickle.dumps(obj, 5))


@pytest.mark.parametrize("way", ["queue", "share", "pool"])
def test_a_local_class_and_what_it_captures_end_with_their_caller(client, way):
    def send():
        captured = ByState()

        class Local:
            def __reduce_ex__(self, protocol):
                return bool, (captured is None,)

        ways = {"queue": client.queue("q").put, "share": client.share, "pool": ForkingPickler.dumps}
        ways[way]([np.ones(1), Local()])
        return weakref.ref(captured)

    reference = send()
    gc.collect()  # a class is always in a cycle
    assert reference() is None


CHANGES = {
    "a plain table": "Pickler.dispatch_table = dict(Pickler.dispatch_table)",
    "no private table": "del Pickler._dispatch_table",
    "another state of a function": """
module, get, put = cloudpickle.cloudpickle, *map(vars(cloudpickle.cloudpickle).get, NAMES)
module._function_getstate = lambda function: {"state": get(function)}
def _function_setstate(function, state):
    put(function, state["state"])
_function_setstate.__module__ = module.__name__
module._function_setstate = _function_setstate
""",
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_inside_cloudpickle_breaks_nothing(daemon, change):
    program = f"""
import cloudpickle
from cloudpickle import Pickler
NAMES = "_function_getstate", "_function_setstate"
{change}
import shmd
print(shmd.Client().load("x", lambda: [lambda: len(NAMES), property(len)])[0]())
"""
    assert run([sys.executable, "-c", program], daemon.env) == "2\n"
