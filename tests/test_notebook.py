"""Tuning in a real Jupyter kernel, whose op and template exist in no file."""

import os
import re

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

DEFINITION = """
import tilelang.language as T
import torch, autotune

def kernel(table, pages, way):
    size, count = table.numel, pages.numel

    @T.prim_func
    def main(table: T.Tensor((size,)), pages: T.Tensor((count,), "int64"), out: T.Tensor((count,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(count):
                out[i] = table[pages[i] - FIRST_PAGE if way == "right" else i]

    return main

FIRST_PAGE = 1000

@autotune.op(autotune.Template(kernel, space={"way": ["<b>wrong</b>", "right"]}))
def lookup(table, pages):
    return table[pages - FIRST_PAGE]

table, pages = torch.randn(16), torch.tensor([1007, 1002, 1015])
"""


@pytest.fixture
def cell(tmp_path):
    """Runs code, and gives its messages by type."""
    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), connection_file=str(tmp_path / "kernel.json")
    )
    settings = {"IPYTHONDIR": str(tmp_path), "AUTOTUNE_CACHE_DIR": str(tmp_path / "cache"), "AUTOTUNE_ALLOW_TORCH": "0"}
    manager.start_kernel(cwd=tmp_path, env=os.environ | settings)
    client = manager.client()

    def run(code):
        messages = {}

        def keep(message):
            messages.setdefault(message["msg_type"], []).append(message["content"])

        client.execute_interactive(code, output_hook=keep, timeout=300)
        assert "error" not in messages, "\n".join(messages["error"][0]["traceback"])
        return messages

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cell_shows_one_bar_and_then_a_table(cell):
    cell(DEFINITION)
    shown = cell("result = lookup.tune(table, pages, trials=8)\nresult")
    (bar,), updates = shown["display_data"], shown["update_display_data"]
    assert {each["transient"]["display_id"] for each in updates} == {bar["transient"]["display_id"]}
    assert re.match(r'<progress value="1" max="1">.*1/1 workloads, 2 trials', updates[-1]["data"]["text/html"])
    assert "\x1b" not in "".join(each["text"] for each in shown.get("stream", ()))

    result = shown["execute_result"][0]["data"]
    rows = [re.findall(r"<t[hd]>(.*?)</t[hd]>", row) for row in re.findall("<tr>(.*?)</tr>", result["text/html"])]
    assert [(way, outcome.partition(":")[0]) for way, _, outcome in rows] == [
        ("way", "outcome"),
        ("right", "winner"),
        ("&lt;b&gt;wrong&lt;/b&gt;", "wrong"),
    ]
    assert re.search(r"(?m)^right +[\d.,]+ +winner$", result["text/plain"])

    cell("assert lookup.tune(table, pages, trials=8).status == 'cached'")
    cell("assert torch.equal(lookup(table, pages), table[[7, 2, 15]]) and autotune.stats()['exact'] == 1")
