"""Runs the `autotune` command in this process, on the kept workers."""

import io
import json
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest
from kept_workers import kept_pool

from autotune.cli import main


class Output(NamedTuple):
    out: str
    err: str

    @property
    def workloads(self):
        return json.loads(self.out)["workloads"]


def run(*arguments, status=0):
    with (
        mock.patch.object(sys, "argv", ["", *map(str, arguments)]),
        mock.patch("signal.signal"),
        mock.patch("autotune.cli.common.WorkerPool", kept_pool),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    output = Output(out.getvalue(), err.getvalue())
    assert ended.value.code == status, output
    return output
