"""Joins a Ray cluster, or starts one that only this machine can reach. Ray is imported only here and later."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import ArgumentError
from ..tuning.passwords import masked

_CONNECT_SECONDS = 5.0
# Workers see all of their node's cards and are told which is theirs, so that one process can serve many tasks.
_WORKER_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
_TOKEN = secrets.token_hex(32)
_imported = {"for local": False}


@contextmanager
def connected(address: str) -> Iterator[None]:
    if missing := [name for name in ("ray", "setproctitle") if importlib.util.find_spec(name) is None]:
        raise ArgumentError(f"--ray needs {' and '.join(missing)}: install autotune with its extra [ray]")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise ArgumentError("this process is connected to Ray already; call ray.shutdown() first, or run the command")
    if "ray" in sys.modules and _imported["for local"] != (address == "local"):
        # Ray reads its network and authentication settings once, when it is imported.
        raise ArgumentError("a local cluster needs a process that uses Ray for nothing else; run the command instead")
    _imported["for local"] = address == "local"
    if address not in ("local", "auto"):
        _require_listener(address)
    _hide_passwords()
    with ExitStack() as stack:
        restored = {"HOME": os.path.expanduser("~")} if address == "local" else {}
        if address == "local":
            stack.enter_context(_environment(private_environment(stack.enter_context(tempfile.TemporaryDirectory()))))
        import ray

        stack.callback(ray.shutdown)
        options: dict[str, Any] = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if restored else {}
        try:
            ray.init(
                address,
                runtime_env={"env_vars": _WORKER_ENVIRONMENT | restored},
                logging_level=logging.ERROR,
                log_to_driver=False,
                **options,
            )
        except Exception as error:
            raise ArgumentError(f"cannot use the Ray cluster at {address}: {error}") from None
        yield


def private_environment(home: str) -> dict[str, str]:
    """For Ray's own processes: they listen on loopback, want a token, and contact nobody. `home` is an empty folder."""
    # Without this file, Ray asks cloud providers' metadata services where it runs, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _require_listener(address: str) -> None:
    """Ray itself tries a dead address for many minutes."""
    match = re.fullmatch(r"(?:ray://)?\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if match is None or int(match[2]) > 65535:
        raise ArgumentError(f"--ray takes HOST:PORT, auto or local, not {masked(address)!r}")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ArgumentError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


def _hide_passwords() -> None:
    """Ray records its driver's command line."""
    import setproctitle

    if (title := masked(setproctitle.getproctitle())) != setproctitle.getproctitle():
        setproctitle.setproctitle(title)
