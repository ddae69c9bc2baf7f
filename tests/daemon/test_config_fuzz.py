"""Any size, duration or file is read or refused, within a cap on memory and time."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmd.daemon import config
from shmd.daemon.config import parse_duration, parse_host_port, parse_size
from shmd.daemon.errors import CannotStart
from shmd_protos.units import format_duration, format_size
from tests.harness.caps import capped

PIECES = [*"0159.,-+ e%:[]\0\xb2\u0663\uff11", "k", "GiB", "p", "b", "ms", "h", "inf", "9" * 30]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
KEYS = ["version", "socket_dir", "metrics", "log_level", "pools", "limits", "pools.cpu"]
KEYS += ["pools.cpu.capacity", "pools.gpu.quota", "pools.gpu.max_keep", "limits.clients", '""']
ODD = ["true", "-1", "1e400", "nan", "0x10", "1979-05-27", "07:32:00", "[]", "[[1]]", "{}", "{a=1}"]
VALUES = st.sampled_from([*ODD, '"~nobody-at-all"', '"\\u0000"', '"@"']) | TEXTS.map("'{}'".format)
ROOM = 65_000


@settings(max_examples=300)
@given(TEXTS | st.floats() | st.integers())
def test_a_quantity_is_in_range_or_refused_by_value(value):
    in_range = {
        parse_size: lambda size: 0 <= size.nbytes < 2**62 and 0 <= size.share <= 1,
        parse_duration: lambda seconds: 0 <= seconds <= math.inf,
        parse_host_port: lambda endpoint: endpoint[0] and 0 <= endpoint[1] < 65536,
    }
    for parse, check in in_range.items():
        try:
            result = parse(value)
        except ValueError as refusal:
            assert repr(value) in str(refusal)
        else:
            assert check(result)


@given(st.integers(4096, 2**59), st.floats(0.001, 1e9))
def test_what_shmd_prints_reads_back_nearly_the_same(nbytes, seconds):
    assert parse_size(format_size(nbytes)).nbytes == pytest.approx(nbytes, rel=0.05)
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.25)


@pytest.mark.parametrize("parse", [parse_size, parse_duration, parse_host_port])
@pytest.mark.parametrize("piece", ["9", "1s", "1 ", "\ufdfa"])
def test_a_long_quantity_is_refused_quickly(parse, piece):
    with capped(), pytest.raises(ValueError, match=r"is not a|is neither"):
        parse(piece * ROOM)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
def test_any_value_for_any_key_is_read_or_refused_with_the_files_name(entries):
    text = "".join(f"{key} = {value}\n" for key, value in entries.items())
    try:
        with capped():
            config.resolve(config.Source("f.toml", text))
    except CannotStart as refusal:
        assert str(refusal).startswith("f.toml: ")


LARGE = {
    "dotted key": "a." * (ROOM // 2) + "a = 1",
    "dotted keys": "".join(f"k{n}{'.a' * 99} = 1\n" for n in range(ROOM // 210)),
    "dotted table": "[" + "a." * (ROOM // 2) + "a]",
    "nested arrays": "version = " + "[" * ROOM,
    "nested tables": "version = " + "{a=" * (ROOM // 3),
    "deep value": "version = " + ("[\n{" + "a." * 99 + "a=") * 100 + "1" + "}]" * 100,
    "decimal": "version = " + "9" * ROOM,
    "hexadecimal": "limits.clients = 0x" + "f" * ROOM,
    "key": "metrics" * (ROOM // 7) + " = 1",
    "unclosed text": 'metrics = """' + "\\\n" * (ROOM // 2),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_worst_files_within_the_limit_are_refused_quickly(name):
    with capped(), pytest.raises(CannotStart, match=r"^f\.toml: "):
        config.resolve(config.Source("f.toml", LARGE[name]))


def test_a_file_with_no_end_is_refused_at_the_limit():
    with capped(), pytest.raises(CannotStart, match="larger than 64 KiB"):
        config.Source("/dev/zero").reread()
