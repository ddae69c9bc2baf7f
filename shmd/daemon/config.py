"""The daemon's settings: defaults, then the TOML file, then the flags.

The `parse_` functions read values as people type them, and raise ValueError for a bad one.
"""

import contextlib
import dataclasses
import difflib
import math
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from shmd.daemon.errors import CannotStart
from shmd_protos.address import SYSTEM_FOLDER, Address
from shmd_protos.units import NUMBER, normalized, parse_bytes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
DEFAULT_METRICS = ("127.0.0.1", 9847)
_MAX_FILE_BYTES = 64 << 10
# tomllib takes quadratic time and memory for a dotted key: gigabytes for one that fills a file.
_MAX_DOTS = 100
_LOG_LEVELS = ("debug", "info", "warning", "error")
_GPU_UUID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_SHARE = re.compile(NUMBER + r"\s*%")
_DURATION_PART = re.compile(NUMBER + r"\s*([a-z]*)\s*")
# A name or an address. The resolver raises no OSError for an empty or an overlong label.
_HOST = re.compile(r"(?:[\w:%-]{1,63}(?:\.|\Z))+", re.ASCII)
_SECONDS = {
    word: seconds
    for words, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for word in words.split()
}


@dataclass(frozen=True)
class Source:
    """What settings are made from. The keeper passes this on, for each server to read afresh."""

    path: str | None = None
    text: str = ""
    socket_dir: str | None = None
    metrics: str | None = None
    capacity: str | None = None
    # Exit after this many seconds with no client and no segment.
    idle_exit: float | None = None

    @property
    def how_to_change(self) -> str:
        """For a refusal that has named a setting."""
        if self.idle_exit is not None:
            return (
                "A client started this daemon, so it reads no settings. Put them in a file, run "
                "`shmd serve --config FILE --socket-dir DIR --metrics off`, and give your "
                "programs SHMD_ADDRESS=DIR."
            )
        flag = " Its --capacity overrides the file's for the cpu pool." if self.capacity else ""
        if self.path is None:
            return f"Put that in a file, and restart the daemon with --config FILE.{flag}"
        return f"The daemon rereads {self.path} on SIGHUP, which its unit's reload sends.{flag}"

    def reread(self) -> "Source":
        if self.path is None:
            return self
        try:
            with open(self.path, encoding="utf-8-sig") as file:
                text = file.read(_MAX_FILE_BYTES + 1)
            if len(text.encode()) > _MAX_FILE_BYTES:
                raise CannotStart(f"{self.path}: larger than {_MAX_FILE_BYTES >> 10} KiB")
            return dataclasses.replace(self, text=text)
        except OSError as error:
            raise CannotStart(f"{self.path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise CannotStart(f"{self.path}: not UTF-8 text; save it as UTF-8") from error


@dataclass(frozen=True)
class Size:
    """Bytes, or a share of a device's memory."""

    nbytes: int = 0
    share: float = 0.0

    def of(self, total: int) -> int:
        return self.nbytes or int(self.share * total)


@dataclass(frozen=True)
class PoolSettings:
    capacity: Size
    quota: Size | None = None
    max_keep: float = math.inf


@dataclass(frozen=True)
class Settings:
    address: Address
    metrics: tuple[str, int] | None
    log_level: str
    pools: Mapping[str, Mapping[str, Any]]
    limits: Mapping[str, int]
    # By name or uid, as `parse_user` gives it.
    users: Mapping[str, Mapping[str, Size]]
    publishers: Sequence[str]

    @property
    def named_users(self) -> list[str]:
        """Every user whom a setting names. The server looks up their uids."""
        return [*self.users, *self.publishers]

    def pool(self, name: str) -> PoolSettings:
        """A GPU's own table overrides `gpu`, which is for all of them."""
        share, inherited = (0.5, {}) if name == "cpu" else (0.9, self.pools.get("gpu", {}))
        given = {"capacity": Size(share=share), **inherited, **self.pools.get(name, {})}
        return PoolSettings(**given)


def resolve(source: Source) -> Settings:
    """Raises CannotStart, with the file or flag, the key and the cause."""
    given = _read_table(f"{source.path}: ", "", _parse_toml(source), _TOP_KEYS)
    pools = given.get("pools", {})
    if source.capacity is not None:
        pools.setdefault("cpu", {})["capacity"] = _read("--capacity", source.capacity, parse_size)
    if source.metrics is not None:
        given["metrics"] = _read("--metrics", source.metrics, parse_host_port)
    if source.socket_dir is not None:
        given["socket_dir"] = _read("--socket-dir", source.socket_dir, Address.parse)
    usual = os.environ.get("SHMD_ADDRESS") or SYSTEM_FOLDER
    address = given.get("socket_dir") or _read("SHMD_ADDRESS", usual, Address.parse)
    metrics, log_level = given.get("metrics", DEFAULT_METRICS), given.get("log_level", "info")
    limits, users = given.get("limits", {}), given.get("users", {})
    return Settings(address, metrics, log_level, pools, limits, users, given.get("publishers", ()))


def _read_table(file: str, table: str, values: object, keys: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise CannotStart(f"{file}{table} must be a table, written [{table}]")
    found, prefix = {}, table and f"{table}."
    for key, value in values.items():
        rule = _POOL_KEYS if keys is _POOLS and _GPU_UUID.fullmatch(key) else keys.get(key)
        if keys is _USERS:
            key, rule = _read(file + table, key, parse_user), _USER_KEYS
        if rule is None:
            hint = _nearest_key(key, prefix, keys)
            if keys is _USER_KEYS and isinstance(value, dict):
                hint = f'[users."{prefix.removeprefix("users.")}{key}"]'
            uuid = " A GPU can also be named by its UUID." if keys is _POOLS else ""
            raise CannotStart(f"{file}unknown key {prefix + key!r}. Did you mean {hint}?{uuid}")
        if isinstance(rule, dict):
            found[key] = _read_table(file, prefix + key, value, rule)
        else:
            found[key] = _read(file + prefix + key, value, rule)
    return found


def _parse_toml(source: Source) -> dict[str, Any]:
    lines = source.text.split("\n")
    for number, line in enumerate(lines, 1):
        if line.count(".") > _MAX_DOTS and not line.lstrip().startswith("#"):
            raise CannotStart(f"{source.path}: line {number} has more than {_MAX_DOTS} dots")
    try:
        # With a last newline, a mistake on the last line is reported with its number too.
        return tomllib.loads(source.text + "\n")
    except RecursionError:
        raise CannotStart(f"{source.path}: nested too deeply") from None
    except ValueError as error:
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        hint = _typing_hint(lines[int(place[1]) - 1].strip(" \t")[:200]) if place else ""
        raise CannotStart(f"{source.path}: {error}{hint}") from error


def _typing_hint(line: str) -> str:
    if odd := re.search(r"[^\S \t]|[\u200b\u2018-\u201e]", line.partition("#")[0]):
        name = unicodedata.name(odd[0], "control character").lower()
        return f": {line!r}. Retype the line: it has a {name}"
    if bare := re.fullmatch(r"""(\w+)\s*=\s*([^"'#\s][^"'#]*?)\s*(#.*)?""", line):
        return f': {line!r}. Text needs quotes: {bare[1]} = "{bare[2]}"'
    return f": {line!r}"


def _nearest_key(key: str, prefix: str, keys: Mapping[str, Any]) -> str:
    if key in _POOL_KEYS:
        return f"{key!r} under [pools.cpu]"
    if key in _USER_KEYS:
        return f"{key!r} under [users.NAME]"
    if key in _LIMIT_KEYS:
        return f"{key!r} under [limits]"
    if key in _TOP_KEYS:
        return f"{key!r} at the top of the file, above every [table]"
    if key in _POOLS:
        return f"[pools.{key}]"
    return repr(prefix + difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0)[0])


def _read(where: str, value: object, parse: Callable[[Any], Any]) -> Any:
    try:
        return parse(value)
    except RecursionError:
        raise CannotStart(f"{where}: nested too deeply") from None
    except ValueError as error:
        raise CannotStart(f"{where}: {error}") from error


def _version(value: object) -> None:
    if str(value) != str(FORMAT):
        raise ValueError(f"this release reads version {FORMAT}, not {value!r}")


def _log_level(value: object) -> str:
    level = normalized(value)
    if level not in _LOG_LEVELS:
        near = difflib.get_close_matches(level, _LOG_LEVELS, n=1)
        hint = f". Did you mean {near[0]!r}?" if near else ""
        raise ValueError(f"{value!r} is not one of {', '.join(_LOG_LEVELS)}{hint}")
    return level


def _count(value: object) -> int:
    if not re.fullmatch("[1-9][0-9]{0,8}", str(value)):
        raise ValueError(f"{value!r} is not a whole number from 1 to 999999999")
    return int(str(value))


def parse_user(value: object) -> str:
    """A name, or a uid in digits. It is not looked up, since the keeper must never wait."""
    if type(value) in (str, int) and (user := str(value)).isprintable() and user.strip():
        return user
    raise ValueError(f"{value!r} is neither a user's name nor a uid")


def _users(value: object) -> list[str]:
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list of users, such as ["alice", 1001]')
    return list(map(parse_user, value))


def parse_size(value: object) -> Size:
    found = _SHARE.fullmatch(normalized(value))
    if found and (percent := Fraction(found[1])) <= 100:
        return Size(share=float(percent / 100))
    with contextlib.suppress(ValueError):
        return Size(parse_bytes(value))
    raise ValueError(f'{value!r} is not a size such as "64GiB", "64 GB", "64g" or "50%"')


def parse_duration(value: object) -> float:
    text = normalized(value)
    if text in ("forever", "inf", "infinity"):
        return math.inf
    if re.fullmatch(NUMBER, text):
        return float(text)
    parts = _DURATION_PART.findall(text)
    if parts and not _DURATION_PART.sub("", text) and all(unit in _SECONDS for _, unit in parts):
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError(f'{value!r} is not a duration such as "90s", "10m", "1h 30m" or "forever"')


def parse_host_port(value: object) -> tuple[str, int] | None:
    """A host and a port, or None for "off". An empty host means every interface."""
    if value is False or normalized(value) == "off":
        return None
    host, colon, port = str(value).strip().rpartition(":")
    host = host.strip("[]*") or "0.0.0.0"
    if colon and re.fullmatch("[0-9]{1,5}", port) and int(port) < 65536 and _HOST.fullmatch(host):
        return host, int(port)
    raise ValueError(f'{value!r} is neither HOST:PORT, such as "127.0.0.1:9847", nor "off"')


# Each key of the file, with the function that reads its value or with the keys of its table.
_POOL_KEYS = {"capacity": parse_size, "quota": parse_size, "max_keep": parse_duration}
_POOLS = {"cpu": _POOL_KEYS, "gpu": _POOL_KEYS}
_USER_KEYS = {"quota": parse_size, "gpu_quota": parse_size}
_USERS: dict[str, Any] = {}  # any name or uid
_LIMIT_KEYS = dict.fromkeys(("segments", "clients", "connections", "waiters", "tickets"), _count)
_TOP_KEYS = {
    "version": _version,
    "socket_dir": Address.parse,
    "metrics": parse_host_port,
    "log_level": _log_level,
    "publishers": _users,
    "pools": _POOLS,
    "limits": _LIMIT_KEYS,
    "users": _USERS,
}
