import functools
import json
import os
import runpy
import socket
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given, settings
from hypothesis import strategies as st

import shmd
from shmd_protos.framing import send_packet
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb
from tests.harness.needs import need, need_program
from tests.harness.programs import ROOT
from tests.harness.wire import Caller

SPEC = pb.Spec(kind="tensor", shape=[2], dtype="uint8", pool="cpu", nbytes=2)
METHODS = ["Acquire", "Allocate", "Publish", "Remove", "List", "Status"]


@pytest.fixture(scope="module")
def channel(module_daemon):
    """Whatever a test sends, the same server carries on with its data."""
    server = module_daemon.server_pid
    held = module_daemon.client().acquire("/held", 1, init=lambda t: t.fill_(1))
    with grpc.insecure_channel(f"unix:{module_daemon.address}/shmd.sock") as channel:
        yield channel
    assert module_daemon.status().pid == server
    assert module_daemon.client().attach("/held", timeout=0).item() == held.item() == 1


@pytest.fixture(scope="module")
def caller(module_daemon, channel):
    with Caller(module_daemon.address) as caller:
        yield caller


def rpc(channel, name):
    method = pb.DESCRIPTOR.services_by_name["Shmd"].methods_by_name[name]
    request, reply = (getattr(pb, kind.name) for kind in (method.input_type, method.output_type))
    make = channel.stream_unary if method.client_streaming else channel.unary_unary
    return make(f"/shmd.v1.Shmd/{name}", request.SerializeToString, reply.FromString)


def code_of(call, *args, **options):
    try:
        call(*args, timeout=20, **options)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_a_stock_stub_creates_a_tensor_that_a_client_attaches(module_daemon, channel, tmp_path):
    python = ROOT / ".tools/protoc/bin/python"
    need(python.exists(), "the protoc that `make protos` installs")
    protoc = [python, "-m", "grpc_tools.protoc", "-I.", f"--grpc_python_out={tmp_path}"]
    subprocess.run([*protoc, "shmd_protos/v1/shmd.proto"], cwd=ROOT / "protos", check=True)
    stub = runpy.run_path(tmp_path / "shmd_protos/v1/shmd_pb2_grpc.py")["ShmdStub"](channel)
    with Caller(module_daemon.address) as caller:
        options = {"metadata": caller.metadata, "timeout": 20}
        request = pb.AcquireRequest(request_id="1", name="/x", spec=SPEC, create=True)
        grant = stub.Acquire(request, **options)
        assert grant.claimed
        caller.call(redeem=wire.Redeem(segment=grant.segment.id, ticket=grant.ticket))
        os.pwrite(caller.descriptors[-1], b"\3\4", 0)
        stub.Publish(
            pb.PublishRequest(request_id="2", segment=grant.segment.id, claim="1"), **options
        )
        assert module_daemon.client().attach("/x").tolist() == [3, 4]
        assert stub.Allocate(pb.AllocateRequest(request_id="3", spec=SPEC), **options).segment.size
        assert len(stub.List(pb.ListRequest(prefix="/x"), **options).entries) == 1
        assert stub.Remove(pb.RemoveRequest(request_id="4", name="/x"), **options).removed


def submit(channel, *submissions):
    rpc(channel, "Submit")(iter(submissions), timeout=20)


def test_a_submission_is_answered_with_its_lease_on_the_descriptor_socket(module_daemon, channel):
    with Caller(module_daemon.address) as caller:
        request = pb.AcquireRequest(request_id="1", name="/y", spec=SPEC, create=True)
        submit(channel, pb.Submission(reply_to=caller.reply_to, acquire=request, readonly=True))
        reply = caller.receive()
        assert reply.claimed
        os.pwrite(caller.descriptors[-1], b"\5\6", 0)
        publish = pb.PublishRequest(request_id="2", segment=reply.segment.id, claim="1")
        assert caller.call(publish=publish).HasField("published")
        assert module_daemon.client().attach("/y", timeout=0).tolist() == [5, 6]
        assert [info.tickets for info in module_daemon.client().list("/y")] == [0]


def test_a_refused_submission_leaves_its_stream_open(module_daemon, channel):
    absent = pb.AcquireRequest(request_id="1", name="/z")
    zeros = pb.AcquireRequest(request_id="2", name="/z", spec=SPEC, create=True, zeros=True)
    with Caller(module_daemon.address) as caller:

        def one_at_a_time():
            for request in (absent, zeros):
                yield pb.Submission(reply_to=caller.reply_to, acquire=request)
                replies.append(caller.receive())

        replies = []
        rpc(channel, "Submit")(one_at_a_time(), timeout=20)
        assert [(r.code, r.claimed) for r in replies] == [(shmd.NotFound.code, False), (0, False)]
        assert module_daemon.client().attach("/z", timeout=0).tolist() == [0, 0]


def test_a_submission_needs_an_open_connection_and_a_valid_message(channel):
    call = channel.stream_unary("/shmd.v1.Shmd/Submit")
    unknown = pb.Submission(reply_to="nobody").SerializeToString()
    assert code_of(call, iter([unknown])) == "UNAUTHENTICATED"
    assert code_of(call, iter([b"\xff\xff"])) == "INVALID_ARGUMENT"


def test_a_stock_stub_finds_an_errors_fields_in_the_trailers(channel, caller):
    request = pb.AllocateRequest(request_id="vast", spec=SPEC)
    request.spec.nbytes = 1 << 60
    with pytest.raises(grpc.RpcError) as caught:
        rpc(channel, "Allocate")(request, metadata=caller.metadata, timeout=20)
    fields = pb.ErrorFields.FromString(dict(caught.value.trailing_metadata())["shmd-error-bin"])
    assert 0 < fields.free < fields.needed == 1 << 60


def test_only_status_and_health_need_no_token(channel):
    codes = {m: code_of(channel.unary_unary(f"/shmd.v1.Shmd/{m}"), b"") for m in METHODS}
    assert codes == dict.fromkeys(METHODS, "UNAUTHENTICATED") | {"Status": "OK"}
    for service in ("", "shmd.v1.Shmd"):
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=20)
        assert reply.status == reply.SERVING


def test_grpcurl_finds_the_service_by_reflection(module_daemon, caller):
    def grpcurl(*flags, call):
        target = f"unix://{module_daemon.address}/shmd.sock"
        command = [need_program("grpcurl"), "-plaintext", *flags, target, call]
        return subprocess.check_output(command, text=True, timeout=30)

    assert "shmd.v1.Shmd" in grpcurl(call="list")
    assert json.loads(grpcurl(call="shmd.v1.Shmd/Status"))["version"] == shmd.__version__
    assert "/held" in grpcurl("-H", f"shmd-token: {caller.token}", call="shmd.v1.Shmd/List")


def test_a_holder_can_neither_resize_a_segment_nor_write_through_a_readonly_lease(caller):
    for readonly in (False, True):
        caller.call(open=wire.Open(acquire=pb.AcquireRequest(name="/held"), readonly=readonly))
    writable, readable = caller.descriptors[-2:]
    for size in (0, 1 << 20):
        with pytest.raises(PermissionError):
            os.ftruncate(writable, size)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.write(readable, b"x")
    assert os.fstat(readable).st_mode & 0o777 == 0o600


def test_an_acquire_that_arrives_after_it_was_given_up_is_refused(channel, caller):
    rpc(channel, "Remove")(pb.RemoveRequest(abandon="late"), metadata=caller.metadata, timeout=20)
    request = pb.AcquireRequest(request_id="late", name="/late", spec=SPEC, create=True)
    assert code_of(rpc(channel, "Acquire"), request, metadata=caller.metadata) == "INVALID_ARGUMENT"


def test_a_stock_deadline_ends_a_wait(module_daemon, channel, caller):
    request = pb.AcquireRequest(request_id="waits", name="/never", wait=float("inf"))
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        rpc(channel, "Acquire")(request, metadata=caller.metadata, timeout=0.2)
    module_daemon.wait_for_waiters(0)


@pytest.mark.parametrize("method", METHODS)
def test_malformed_and_oversized_grpc_messages(channel, caller, method):
    call = channel.unary_unary(f"/shmd.v1.Shmd/{method}")
    assert code_of(call, b"\xff\xff", metadata=caller.metadata) == "INVALID_ARGUMENT"
    assert code_of(call, bytes(1 << 20), metadata=caller.metadata) == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("packet", [b"\xff\xff", b"\x78\x01", b"\x0a" * 100_000], ids=len)
def test_malformed_and_oversized_packets(caller, packet):
    caller.socket.send(packet)
    assert caller.receive().code == shmd.InvalidRequest.code
    assert caller.call(hello=wire.Hello(token=caller.token)).code == 0


def test_a_call_before_hello_is_refused(module_daemon, channel):
    with Caller(module_daemon.address, hello=False) as caller:
        assert (
            caller.call(redeem=wire.Redeem(segment=1)).code
            == grpc.StatusCode.UNAUTHENTICATED.value[0]
        )


def test_descriptors_sent_to_the_daemon_are_not_kept(caller):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            send_packet(caller.socket, b"\xff", [theirs.fileno()])
        caller.receive()
        ours.settimeout(20)
        assert ours.recv(1) == b""


def test_a_caller_that_reads_no_replies_is_cut_off(module_daemon, channel):
    with Caller(module_daemon.address) as caller, pytest.raises(ConnectionError):
        for _ in range(10_000):
            caller.send(open=wire.Open(acquire=pb.AcquireRequest(name="/held")))


def test_bytes_that_are_not_http2(module_daemon, channel):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(20)
        connection.connect(f"{module_daemon.address}/shmd.sock")
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while connection.recv(4096):
            pass
    assert module_daemon.status().version == shmd.__version__


@functools.cache
def messages(descriptor):
    """Any value in any field, with a bias towards those that get past the first checks."""

    def values(field):
        if field.message_type:
            return messages(field.message_type)
        number = st.sampled_from([0, 1, 4096, 2**32 - 1])
        value = {
            field.CPPTYPE_STRING: st.binary(max_size=4)
            if field.type == field.TYPE_BYTES
            else st.sampled_from(["/a", "/a", "cpu", "cpu", "1", "2"]) | st.text(max_size=4),
            field.CPPTYPE_BOOL: st.booleans(),
            field.CPPTYPE_DOUBLE: st.sampled_from([0.0, 1e-3, -1.0, float("nan")]),
            field.CPPTYPE_UINT32: number,
            field.CPPTYPE_UINT64: number | st.just(2**64 - 1),
        }[field.cpp_type]
        repeated = field.name in ("shape", "cgroups", "refused")
        return st.lists(value, max_size=2) if repeated else value

    return st.fixed_dictionaries({}, optional={f.name: values(f) for f in descriptor.fields})


@settings(max_examples=400)
@given(st.data())
def test_no_request_harms_the_server(channel, caller, data):
    name = data.draw(st.sampled_from([*METHODS[:-1], "Descriptor", "Submit"]))
    if name == "Submit":
        fields = data.draw(messages(pb.Submission.DESCRIPTOR)) | {"reply_to": caller.reply_to}
        stream = rpc(channel, "Submit").future(iter([pb.Submission(**fields)]))
        assert caller.receive().code != shmd.ShmdError.code
        stream.cancel()
        return
    kind = getattr(wire if name == "Descriptor" else pb, f"{name}Request")
    body = kind(**data.draw(messages(kind.DESCRIPTOR))).SerializeToString()
    if name != "Descriptor":
        code = code_of(channel.unary_unary(f"/shmd.v1.Shmd/{name}"), body, metadata=caller.metadata)
        assert code not in ("UNKNOWN", "INTERNAL", "UNAVAILABLE")
    elif body:
        caller.socket.send(body)
        assert caller.receive().code != shmd.ShmdError.code
