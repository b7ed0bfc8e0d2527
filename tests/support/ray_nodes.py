"""Runs real Ray nodes on loopback. It reads a command of JSON from each line of stdin, and answers on stdout."""

import json
import os
import sys

import ray
from ray.cluster_utils import Cluster

cluster, nodes = Cluster(), {}


def add(name, environment, **options):
    before = dict(os.environ)
    os.environ.update(environment)
    nodes[name] = cluster.add_node(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False, **options)
    os.environ.clear(), os.environ.update(before)
    return cluster.address


def kill(name):
    cluster.remove_node(nodes.pop(name), allow_graceful=False)


def command_lines():
    """Those of the drivers, as the cluster has recorded them."""
    return [job.entrypoint for job in ray._raylet.GcsClient(address=cluster.address).get_all_job_info().values()]


answers, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    function, arguments = json.loads(line)
    print(json.dumps(globals()[function](**arguments)), file=answers, flush=True)
cluster.shutdown()
