"""shmd install, shmd uninstall"""

import contextlib
import importlib.metadata
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from shmd.daemon import config
from shmd.daemon.errors import CannotStart
from shmd_client.link.link import link_to
from shmd_protos.address import DESCRIPTOR_SOCKET, SYSTEM_FOLDER, Address
from shmd_protos.errors import DaemonUnavailable, InvalidRequest, PermissionDenied

CONFIG_FILE = Path("/etc/shmd/shmd.toml")
_UNIT_FILE = Path("/etc/systemd/system/shmd.service")
_UNIT_FILES = (_UNIT_FILE, _UNIT_FILE.with_name("shmd-preload.service"))
_USERS_FILE = Path("/etc/sysusers.d/shmd.conf")
_COMMAND_LINK = Path("/usr/local/bin/shmd")
_COMMAND = Path(sysconfig.get_path("scripts"), "shmd")
_SHIPPED_PYTHON = "/opt/shmd/bin/python"
# PrivateTmp= gives the service empty ones.
_HIDDEN_FOLDERS = ("/tmp", "/var/tmp")
_NOBODY = 65534
_LOAD_DAEMON = (
    "import sys, shmd.cli.serve, shmd.daemon.server.startup; "
    "print(sys.executable, sys.base_prefix, shmd.__file__, sep='\\n')"
)
_BETTER_PLACE = (
    "Install shmd where every user can read it, with a Python that every user can run: "
    "`/usr/bin/python3 -m venv /opt/shmd`, `/opt/shmd/bin/pip install` it, then "
    "`/opt/shmd/bin/shmd install`. Nothing was changed."
)
_STALE = (
    "systemd keeps the earlier unit until the next boot, because reloading it can take GPUs from "
    "running containers. When none uses a GPU, run `systemctl daemon-reload` and "
    "`systemctl restart shmd`."
)


def install() -> None:
    _require_root("install")
    python = _word(sys.executable)
    units = {file: _shipped(file.name).replace(_SHIPPED_PYTHON, python) for file in _UNIT_FILES}
    _check_interpreter()
    if CONFIG_FILE.exists():
        check_config_file()
    else:
        _write(CONFIG_FILE, _shipped("shmd.toml"))
    _write(_USERS_FILE, _shipped("shmd.sysusers"))
    _run("systemd-sysusers", str(_USERS_FILE))
    # systemd judges by the file's time whether its copy is stale.
    for file, unit in units.items():
        if not file.exists() or file.read_bytes() != unit.encode():
            _write(file, unit)
    if _COMMAND.exists() and not os.path.lexists(_COMMAND_LINK):
        # A convenience, which an image with a read-only /usr can do without.
        with contextlib.suppress(OSError):
            _COMMAND_LINK.symlink_to(_COMMAND)
            print(f"wrote {_COMMAND_LINK}")
    # With --root, systemctl makes the links itself and does not reload systemd.
    _run("systemctl", "--root=/", "enable", *(file.name for file in units))
    if not _systemd_runs():
        print("systemd is not running here, so shmd will start at the next boot.")
        return
    if not _reload_if_safe() and _property("NeedDaemonReload") == "yes":
        if f"path={sys.executable} ;" not in _property("ExecStart"):
            raise CannotStart(f"shmd was not restarted, as it would run another Python. {_STALE}")
        print(_STALE)
    _run("systemctl", "restart", "shmd", hint=" It keeps trying; see `journalctl -u shmd`.")
    print(f"shmd is running. Its settings are in {CONFIG_FILE}; `shmd doctor` checks the node.")


def uninstall(force: bool) -> None:
    _require_root("uninstall")
    if not _UNIT_FILE.exists():
        raise InvalidRequest(f"shmd is not installed here: there is no {_UNIT_FILE}")
    if not force:
        _check_unused()
    _run("systemctl", "--root=/", "disable", *(file.name for file in _UNIT_FILES if file.exists()))
    if _systemd_runs():
        _run("systemctl", "stop", "shmd")
    for file in (*_UNIT_FILES, _USERS_FILE):
        _remove(file)
    if _COMMAND_LINK.is_symlink() and _COMMAND_LINK.readlink() == _COMMAND:
        _remove(_COMMAND_LINK)
    if CONFIG_FILE.exists() and CONFIG_FILE.read_bytes() == _shipped("shmd.toml").encode():
        _remove(CONFIG_FILE)
    with contextlib.suppress(OSError):
        CONFIG_FILE.parent.rmdir()
    # While this exists, clients wait for the node's daemon rather than start their own.
    shutil.rmtree(SYSTEM_FOLDER, ignore_errors=True)
    if _systemd_runs():
        _reload_if_safe()
    print("shmd is removed." + f" {CONFIG_FILE} was edited, so it stays." * CONFIG_FILE.exists())


def check_config_file() -> None:
    """Raises CannotStart."""
    config.resolve(config.Source(str(CONFIG_FILE)).reread())


def _require_root(verb: str) -> None:
    if os.geteuid():
        raise PermissionDenied(f"only root may {verb}: sudo {sys.executable} -m shmd {verb}")
    if not shutil.which("systemctl"):
        raise CannotStart("this machine has no systemd; have its supervisor run `shmd serve`")


def _check_interpreter() -> None:
    """Load the daemon as the service will: unprivileged, in /, with none of our environment."""
    try:
        uid, gid = pwd.getpwnam("shmd")[2:4]
    except KeyError:
        uid = gid = _NOBODY
    try:
        loaded = subprocess.run(
            [sys.executable, "-c", _LOAD_DAEMON],
            user=uid,
            group=gid,
            extra_groups=[],
            cwd="/",
            env={},
            capture_output=True,
            text=True,
            timeout=120,
        )
        problem = loaded.returncode and (loaded.stderr.strip().rpartition("\n")[2] or "it crashed")
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = getattr(error, "strerror", None) or "it did not load in two minutes"
    if problem:
        raise CannotStart(
            f"the service's user cannot run shmd with {os.path.realpath(sys.executable)} "
            f"({problem}). {_BETTER_PLACE}"
        )
    for path in map(Path, loaded.stdout.splitlines()):
        for folder in _HIDDEN_FOLDERS:
            if path.is_relative_to(folder) or path.resolve().is_relative_to(folder):
                raise CannotStart(f"the service cannot see {path} in {folder}. {_BETTER_PLACE}")


def _check_unused() -> None:
    if not Path(SYSTEM_FOLDER, DESCRIPTOR_SOCKET).exists():
        return
    try:
        segments = link_to(Address(SYSTEM_FOLDER)).status().segments
    except DaemonUnavailable:
        # While it restarts, or hangs, its segments still exist.
        if not _systemd_runs() or _property("ActiveState") in ("inactive", "failed"):
            return
        problem = "the daemon does not answer, and may still have segments"
    else:
        if not segments:
            return
        problem = f"the daemon still has segments ({segments:,}; see `shmd ls`)"
    raise InvalidRequest(
        f"{problem}. With --force, holders keep their memory, names are forgotten and kept "
        "segments are freed."
    )


def _property(name: str) -> str:
    return _run("systemctl", "show", f"--property={name}", "--value", "shmd").strip()


def _reload_if_safe() -> bool:
    """A reload resets containers' device rules, and so drops those that NVIDIA's hook added."""
    if Path("/proc/driver/nvidia").exists():
        return False
    _run("systemctl", "daemon-reload")
    return True


def _shipped(name: str) -> str:
    """A file of deploy/systemd, from the checkout or from where the wheel put it."""
    checkout = Path(__file__).parents[2] / "deploy" / "systemd" / name
    if checkout.exists():
        return checkout.read_text()
    for file in importlib.metadata.files("shmd") or ():
        if file.match(f"share/shmd/systemd/{name}"):
            return file.read_text()
    raise CannotStart(f"this installation lacks share/shmd/systemd/{name}; install shmd again")


def _word(path: str) -> str:
    """As the first word of a unit's command, where quotes and backslashes cannot stand."""
    if not path.isprintable() or set(path) & set("\"'\\$"):
        raise CannotStart(f"systemd cannot run {path!r}, for a character in it. {_BETTER_PLACE}")
    word = path.replace("%", "%%")
    return f'"{word}"' if " " in word else word


def _systemd_runs() -> bool:
    return os.path.isdir("/run/systemd/system")


def _write(path: Path, text: str) -> None:
    """Whole or not at all, and readable by the service whatever root's umask is."""
    draft, umask = path.with_name(f".{path.name}.new"), os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text)
        draft.replace(path)
    except OSError as error:
        raise CannotStart(f"cannot write {path}: {error.strerror}") from error
    finally:
        os.umask(umask)
    print(f"wrote {path}")


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
        print(f"removed {path}")


def _run(*command: str, hint: str = "") -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except subprocess.CalledProcessError as error:
        raise CannotStart(
            f"`{shlex.join(command)}` failed: {error.stderr.strip()}{hint}"
        ) from error
    except OSError as error:
        raise CannotStart(f"cannot run {command[0]}: {error.strerror}") from error
