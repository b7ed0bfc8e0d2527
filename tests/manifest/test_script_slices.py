import ast
import textwrap

import pytest

from autotune.manifest.script import Script

pytestmark = pytest.mark.quick

# The lines that end in `#` are those that `op` needs.
SCRIPTS = {
    "training before and after": """
        import torch  #
        import wandb
        torch.distributed.init_process_group()
        for x in loader: step(x)
        def op(x): return torch.sin(x)  #
        for x in loader: op(x)
    """,
    "a space that is built in steps": """
        SPACE = {}  #
        SPACE["block"] = [1]  #
        for size in (2, 4): SPACE["block"].append(size)  #
        OTHER = {}
        op = make(SPACE)  #
        SPACE.clear()
    """,
    "flags": """
        import argparse  #
        parser = argparse.ArgumentParser()  #
        parser.add_argument("--block")  #
        args = parser.parse_args()  #
        data = load(args)
        op = make(args.block)  #
    """,
    "helpers further down": """
        def op(x): return helper(x) * SCALE + model  #
        def helper(x): return x  #
        SCALE = max(1, 2)  #
        def train(): pass
        model = train()
    """,
    "the import path": """
        from __future__ import annotations  #
        import sys  #
        sys.path.insert(0, "lib")  #
        from mine import *  #
        sys.stdout.write("training")
        op = make()  #
    """,
    "under the guard": """
        SIZE = 1  #
        if __name__ == "__main__":
            SIZE *= 2  #
            train()
            with record("model.yaml"):
                op = make(SIZE)  #
                train()
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_only_what_defines_the_op_is_kept(name):
    source = textwrap.dedent(SCRIPTS[name])
    script = Script(source.encode(), "train.py")
    wanted = "\n".join(line.strip() for line in source.splitlines() if line.endswith("#"))
    assert ast.unparse(script.needed_for(script.line_of("op"))) == ast.unparse(ast.parse(wanted))
