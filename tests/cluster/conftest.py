import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import SUPPORT

from autotune.cluster.connection import private_environment


class Cluster:
    """Each node has one CPU, its own temporary and cache folders, and a gate."""

    def __init__(self, folder):
        self.folder, self.environment = folder, private_environment(str(folder)) | {"RAY_TMPDIR": str(folder)}
        self.process = subprocess.Popen(
            [sys.executable, SUPPORT / "ray_nodes.py"],
            env=os.environ | self.environment,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, function, **arguments):
        print(json.dumps([function, arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def add(self, name, num_gpus=0, **environment):
        (own := self.folder / name).mkdir()
        environment |= {"GATE": str(own / "gate"), "TMPDIR": str(own), "AUTOTUNE_CACHE_DIR": str(own / "unused-cache")}
        self.address = self.ask("add", name=name, environment=environment, num_gpus=num_gpus)
        return own / "gate"


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short, since Ray's sockets are below it
        cluster = Cluster(Path(folder))
        with cluster.process:
            cluster.add("head")
            yield cluster
