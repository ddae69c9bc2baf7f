"""Tells whether the work that this process had given its GPUs at some moment is done."""

import functools
from collections import defaultdict
from typing import Any

from shmd_client.memory.cuda import devices
from shmd_protos.errors import ShmdError
from shmd_protos.system.cuda_driver import Gpu

_DISABLE_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_RECORDS_CONTEXTS = 12050  # CUDA 12.5, the first that has cuCtxRecordEvent

# Events are used again and never destroyed. A finalizer or a signal handler may interrupt a query
# and ask about the same fence, and the first query must not be left with an event that has gone.
_spare: defaultdict[Gpu, list[Any]] = defaultdict(list)


class Fence:
    """It covers every stream. Making or asking one would ruin a graph that is being captured."""

    def __init__(self) -> None:
        # Why a GPU will never finish, as after a kernel's fault. Nothing runs there any more.
        self.failures: list[str] = []
        self._events: dict[Gpu, Any] = {}
        for gpu in devices.with_contexts(devices.driver().gpus):
            try:
                self._record(gpu)
            except ShmdError as error:
                self.failures.append(str(error))  # not the error, whose frames would keep leases

    def is_reached(self) -> bool:
        for gpu, event in list(self._events.items()):
            try:
                with devices.context_on_one_of([gpu]):
                    devices.driver().call("cuEventQuery", event)
            except ShmdError as error:
                if getattr(error, "status", "") == "CUDA_ERROR_NOT_READY":
                    return False
                self.failures.append(str(error))
            if self._events.pop(gpu, None) is not None:
                _spare[gpu].append(event)
        return True

    def _record(self, gpu: Gpu) -> None:
        call = devices.driver().call
        with devices.context_on_one_of([gpu]):
            if not _can_record():
                call("cuCtxSynchronize")
                return
            event = _spare[gpu].pop() if _spare[gpu] else call("cuEventCreate", _DISABLE_TIMING)
            call("cuCtxRecordEvent", call("cuCtxGetCurrent"), event)
            self._events[gpu] = event


@functools.cache
def _can_record() -> bool:
    return bool(devices.driver().call("cuDriverGetVersion") >= _RECORDS_CONTEXTS)
