import dataclasses
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shmd.daemon import config
from shmd.daemon.config import parse_duration, parse_host_port, parse_size
from shmd.daemon.errors import CannotStart
from shmd.daemon.registry.state import Limits
from tests.harness.programs import ROOT

SAMPLE = (ROOT / "deploy/systemd/shmd.toml").read_text()
GPU = "GPU-00000000-0000-0000-0000-000000000000"
GIB = 1 << 30


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        path = tmp_path / "shmd.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return config.resolve(config.Source(str(path), **flags).reread())

    return read


@pytest.mark.parametrize(
    ("texts", "nbytes"),
    [
        (["64GiB", "64 gib", "64Gi", "64g", " 64 G ", "64\xa0GiB", "\uff16\uff14g"], 64 * GIB),
        (["64GB", "64 GB", "64gb", ".064TB", 64_000_000_000, 64e9, "64000000000 B"], 64 * 10**9),
        (["1.5k", "1.5 KiB"], 1536),
        (["50%", "50 %", "50.0%"], 500),
        (["0", 0, "0%", "0g"], 0),
    ],
)
def test_sizes_read_as_people_type_them(texts, nbytes):
    assert [parse_size(text).of(1000) for text in texts] == [nbytes] * len(texts)


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        (["10m", "10 min", "10 Minutes", "600", 600, "600s"], 600),
        (["1h30m", "1h 30m", "1.5h"], 5400),
        (["forever", "Forever", math.inf], math.inf),
    ],
)
def test_durations_read_as_people_type_them(texts, seconds):
    assert [parse_duration(text) for text in texts] == [seconds] * len(texts)


def test_endpoints_read_as_people_type_them():
    assert parse_host_port("node7:80") == ("node7", 80)
    assert parse_host_port("[::1]:80") == ("::1", 80)
    assert parse_host_port(":80") == parse_host_port("*:80") == ("0.0.0.0", 80)
    assert parse_host_port("OFF") is parse_host_port(False) is None


@pytest.mark.parametrize(
    ("parse", "values"),
    [
        (parse_size, ["", "1,5g", "1,024", "-1g", "101%", 64, 0.5, "9999999p", "1 gig", True, []]),
        (parse_duration, ["", "-1s", "10x", "1h 30", "1,5h", "1 month", math.nan, True]),
        (parse_host_port, ["", 9847, "host", "host:65536", "http://host:80", True]),
        (parse_host_port, ["127.0.0..1:80", ".host:80", "a" * 64 + ":80", "a\0:80", "my host:80"]),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_by_value(parse, values):
    for value in values:
        with pytest.raises(ValueError, match=re.escape(repr(value))):
            parse(value)


def test_the_sample_states_the_defaults_and_its_examples_are_valid(read):
    sample = read(SAMPLE)
    assert dataclasses.replace(sample, pools={}) == read("")
    assert sample.pool("cpu") == config.PoolSettings(parse_size("50%"))
    assert sample.pool(GPU) == config.PoolSettings(parse_size("90%"))
    examples = read(re.sub(r"^# (\w+ = |\[)", r"\1", SAMPLE, flags=re.MULTILINE))
    assert len(examples.limits) == 5
    assert examples.users == {
        "alice": {"quota": parse_size("200g"), "gpu_quota": parse_size("25%")}
    }
    assert Limits(**examples.limits) == Limits()
    # One GPU's table overrides the one for all, key by key.
    assert examples.pool(GPU) == config.PoolSettings(parse_size("16GiB"), parse_size("50%"))


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + SAMPLE, *(SAMPLE.replace("\n", end) for end in ("\r\n", "\r")), SAMPLE.rstrip()],
    ids=["byte-order mark", "CRLF", "CR", "no last newline"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(SAMPLE)


def test_flags_override_the_file_and_the_file_the_environment(read, monkeypatch):
    monkeypatch.setenv("SHMD_ADDRESS", "/from/environment")
    assert str(read("").address) == "/from/environment"
    assert str(read(SAMPLE).address) == "/run/shmd"
    settings = read(SAMPLE, socket_dir="/from/flag", metrics="off", capacity="2g")
    assert (str(settings.address), settings.metrics) == ("/from/flag", None)
    assert settings.pool("cpu").capacity.nbytes == 2 * GIB


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("metric = 'off'", "unknown key 'metric'. Did you mean 'metrics'?"),
        ("log-level = 'info'", "Did you mean 'log_level'?"),
        ("[pools.cpu]\ncapasity = 1", "'pools.cpu.capasity'. Did you mean 'pools.cpu.capacity'?"),
        ("[pools.CPU]", "Did you mean 'pools.cpu'? A GPU can also be named by its UUID"),
        ("[cpu]", "Did you mean [pools.cpu]?"),
        ("capacity = '1g'", "'capacity' under [pools.cpu]"),
        ("[limits]\nmetrics = 'off'", "'metrics' at the top of the file"),
        ("pools = 3", "pools must be a table"),
        ("[pools.gpu]\nquota = 'half'", "pools.gpu.quota: 'half' is not a size such as"),
        ("[pools.cpu]\nmax_keep = '1y'", "pools.cpu.max_keep: '1y' is not a duration"),
        ("[user.alice]", "Did you mean 'users'?"),
        ("[users]\nalice = '1g'", "users.alice must be a table, written [users.alice]"),
        ("[users.7]\nquota = 200", "users.7.quota: 200 is not a size such as"),
        ("[users.alice]\ngpu-quota = '1g'", "Did you mean 'users.alice.gpu_quota'?"),
        ("[users.alice.b]\nquota = '1g'", 'Did you mean [users."alice.b"]?'),
        ('[users."a\\u0000"]', "users: 'a\\x00' is neither a user's name nor a uid"),
        ("[pools.gpu]\ngpu_quota = '1g'", "'gpu_quota' under [users.NAME]"),
        ("publishers = 'alice'", "publishers: 'alice' is not a list of users"),
        ("[limits]\nwaiters = 0", "limits.waiters: 0 is not a whole number"),
        ("log_level = 'warn'", "log_level: 'warn' is not one of"),
        ("log_level = 'warn'", "Did you mean 'warning'?"),
        ("socket_dir = 'host:80'", "socket_dir: 'host:80' is not a shmd address"),
        ("version = 2", "version: this release reads version 1"),
        ("[pools.cpu]\ncapacity = 64GiB # big\n", 'Text needs quotes: capacity = "64GiB"'),
        ("version =\xa01\n", "it has a no-break space"),
        ("metrics = \u201coff\u201d\n", "it has a left double quotation mark"),
        ("version = 1\nversion = 1\n", "line 2"),
        ("version = 1".encode("utf-16"), "save it as UTF-8"),
        pytest.param("#" * 70_000, "larger than 64 KiB", id="large"),
    ],
)
def test_a_mistake_gives_the_file_the_key_and_the_way_out(read, tmp_path, content, message):
    with pytest.raises(CannotStart) as refusal:
        read(content)
    assert str(refusal.value).startswith(f"{tmp_path}/shmd.toml: ")
    assert message in str(refusal.value)


@given(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 8),
    st.text("a1 .=#[]{}'\"\\\n\r\0\xa0\u91cd", max_size=4),
)
def test_any_slip_in_the_sample_is_read_or_refused_with_the_files_name(at, deleted, typed):
    try:
        config.resolve(config.Source("f.toml", SAMPLE[:at] + typed + SAMPLE[at + deleted :]))
    except CannotStart as refusal:
        assert str(refusal).startswith("f.toml: ")


def test_a_comment_in_any_script_is_read_under_an_ascii_locale(start_daemon):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    daemon = start_daemon(config='# Café 重み\n[pools.cpu]\ncapacity = "64MiB"\n', env=locale)
    daemon.replace_server("reload")
    assert daemon.status().pools[0].capacity == 64 << 20
