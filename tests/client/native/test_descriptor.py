import copy
import os
import sys

import pytest

from shmd_client import native


@pytest.mark.parametrize("closes", [0, 1, 2])
def test_it_is_closed_once_and_by_no_python_that_a_ctrl_c_could_cut_short(closes):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    descriptor, events = native.Descriptor(writer), []
    os.close(writer)
    assert not os.get_inheritable(descriptor.number)
    with pytest.raises(TypeError):
        copy.copy(descriptor)
    with pytest.raises(BlockingIOError):
        os.read(reader, 1)

    for _ in range(closes):
        descriptor.close()
        assert descriptor.number == -1
    others = os.dup(reader), os.dup(reader)  # one of which has its number, if it is closed
    tracer = sys.gettrace()
    sys.settrace(lambda frame, *_: events.append(frame.f_code))
    del descriptor
    sys.settrace(tracer)
    assert (os.read(reader, 1), events) == (b"", [])
    for number in (reader, *others):
        os.close(number)
