import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest
import yaml
from helpers import cli, command, entries, python, tune

# It counts a call as dispatch would, without the seconds that importing PyTorch takes.
LIGHT = """
import os, signal, sys, time
from autotune.commands.record.journal import Journal, RecordedWorkload
Journal(os.environ["AUTOTUNE_RECORDING"]).count(RecordedWorkload("op", "key", "cpu", 1, {"x_shape": [2]}, []))
"""
RECORDED = {"op": {"workloads": [{"x_shape": [2], "calls": 1}]}}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.yaml"


def recording(output, code):
    return command("record", "-o", output, "--", sys.executable, "-uc", LIGHT + textwrap.dedent(code))


@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("1 / 0", 1), ("os._exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)]
)
def test_the_scripts_status_and_streams_pass_through(output, ending, status):
    done = subprocess.run(recording(output, f"print(input())\n{ending}"), input=b"typed\n", capture_output=True)
    assert (done.returncode, done.stdout) == (status, b"typed\n")
    assert yaml.safe_load(output.read_text()) == RECORDED


@pytest.mark.parametrize(
    ("number", "group", "status"),
    [(signal.SIGINT, False, 130), (signal.SIGTERM, False, 143), (signal.SIGKILL, True, -9)],
    ids=str,
)
def test_a_signal_reaches_the_script_and_loses_nothing(output, number, group, status):
    arguments = recording(output, "print()\ntime.sleep(60)")
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    process.stdout.readline()
    (os.killpg if group else os.kill)(process.pid, number)
    process.communicate(timeout=30)
    assert (process.returncode, yaml.safe_load(output.read_text())) == (status, RECORDED)


def test_ctrl_c_at_a_terminal_reaches_the_script_once(output):
    code = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("ready")
        signal.sigwait([signal.SIGINT])
        sys.exit(4 if signal.sigtimedwait([signal.SIGINT], 0.5) else 3)
    """
    terminal, theirs = pty.openpty()
    take = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, terminal), stack.callback(os.close, theirs)
        arguments = [sys.executable, "-c", take, *recording(output, code)]
        process = subprocess.Popen(arguments, stdin=theirs, stdout=subprocess.PIPE, start_new_session=True)
        process.stdout.readline()
        os.write(terminal, b"\x03")
        process.communicate(timeout=30)
    assert process.returncode == 3


def test_a_run_with_no_op_and_a_command_that_cannot_run_say_so(output):
    done = cli("record", "-o", output, sys.executable, "-c", "pass", "--help")
    assert (done.returncode, "autotune.patch" in done.stderr) == (0, True)
    done = cli("record", "-o", output, "--", "absent.py")
    assert done.returncode == 2
    assert done.stderr == "error: cannot run 'absent.py': No such file or directory; try `-- python absent.py`\n"
    assert not output.exists()


def test_ranks_that_record_to_one_file_add_up_however_each_ends(output):
    python(
        """
        import os, signal, sys, torch, autotune
        from autotune import ops
        ops.batch_norm
        (entered, enter), (go, start) = os.pipe(), os.pipe()
        endings = [lambda: None, lambda: os._exit(0), lambda: signal.raise_signal(15), lambda: signal.raise_signal(9)]
        for ending in endings:
            if os.fork() == 0:
                with autotune.record(sys.argv[1]):
                    os.write(enter, b"."), os.read(go, 1)
                    ops.batch_norm(torch.ones(4, 2), None, None, training=True)
                    ending()
                os._exit(0)
        for _ in endings:
            os.read(entered, 1)
        os.write(start, b"." * len(endings))
        print([os.wait()[1] for _ in endings])
        """,
        output,
    )
    assert [entry.calls for entry in entries(output)] == [4]
    assert list(output.parent.iterdir()) == [output]


KERNEL = """
def kernel(x, block):
    import tilelang.language as T
    size = x.numel

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(size):
                out[i] = 2 * x[i]

    return main
"""
PROJECT = {
    "recorded_package/__init__.py": "",
    "recorded_package/kernels.py": KERNEL,
    "recorded_package/ops.py": """
        import autotune
        from .kernels import kernel

        @autotune.op(autotune.Template(kernel, space={"block": [1]}))
        def in_package(x):
            return 2 * x
    """,
    "train.py": """
        import os, subprocess, sys
        import torch
        import autotune
        from recorded_package.kernels import kernel
        from recorded_package.ops import in_package

        with open(__file__ + ".runs", "a") as runs:
            runs.write("run ")

        @autotune.op(autotune.Template(kernel, space={"block": [1]}))
        def in_script(x):
            return 2 * x

        def train():
            @autotune.op(autotune.Template(kernel, space={"block": [1]}))
            def in_function(x):
                return 2 * x

            in_function(in_package(torch.ones(8)))

        train()
        x = torch.ones(16)
        in_script(x)
        if not sys.argv[1:]:
            for _ in range(2):
                if os.fork() == 0:
                    in_script(x)
                    os._exit(0)
                os.wait()
            subprocess.run([sys.executable, __file__, "child"], check=True)
            in_script(x)
            os.kill(os.getpid(), 9)
    """,
}


def test_a_projects_own_ops_are_counted_over_its_processes_and_tuned_without_its_training(tmp_path, cache):
    for name, text in PROJECT.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(textwrap.dedent(text))
    output = tmp_path / "manifests" / "model.yaml"
    done = cli("record", "-o", output, "--", sys.executable, tmp_path / "src" / "train.py")
    assert done.returncode == 137, done.stderr
    assert "in_function is left out of the recording: to be tuned from a manifest, it must be defined" in done.stderr
    assert yaml.safe_load(output.read_text())["imports"] == [
        "../src/",
        "../src/train.py:in_script",
        "recorded_package.ops",
    ]
    assert {entry.op.name: entry.calls for entry in entries(output)} == {"in_package": 2, "in_script": 5}
    assert [result.status for result in tune(output)] == ["tuned", "tuned"]
    assert (tmp_path / "src" / "train.py.runs").read_text() == "run run "
