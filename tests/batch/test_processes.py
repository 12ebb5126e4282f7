"""Real processes, which are killed."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import hf_fastgen
from tests.batch.helpers import SYSTEM, TEXTS, chat, records_in, run, save_model, saved_lines, write_requests
from tests.fill_mask.test_pipeline import TEXTS as MASKED_TEXTS
from tests.integration.test_distributed import LOOPBACK

pytestmark = pytest.mark.slow
# Half precision and log-probabilities, so that any bit that depends on the company shows.
BODIES = [chat(TEXTS[i % 6], SYSTEM if i % 2 else None, max_tokens=2 + i, logprobs=True) for i in range(48)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def launcher(count, *options, port=None):
    """`--multi_gpu` starts processes on the CPU where there is no GPU."""
    address = "--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port()
    return "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", str(count), *address, *options


@contextlib.contextmanager
def started(launch, *arguments, cwd="."):
    paths = [str(Path(hf_fastgen.__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, *launch, "-m", "hf_fastgen.batch", *map(str, arguments), "--device", "cpu"]
    with Path(cwd, "log").open("w") as log:
        process = psutil.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in [*process.children(recursive=True), process]:
                one.kill()
        process.wait()


def wait_for_more(process, count):
    wanted, deadline = len(saved_lines()) + count, time.monotonic() + 600
    while len(saved_lines()) < wanted:
        assert process.poll() is None and time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.01)


def test_killed_runs_go_on_with_any_number_of_processes():
    arguments = save_model("model", torch.bfloat16), "in.jsonl", "out.jsonl"
    write_requests(BODIES)
    with started((), *arguments) as process:
        wait_for_more(process, 3)
        process.kill()
    first = saved_lines()
    with started(launcher(2), *arguments) as process:
        wait_for_more(process, 4)
        (worker,) = [child for child in process.children() if child.environ().get("RANK") == "1"]
        worker.kill()
        assert process.wait(600)
    second = saved_lines()
    assert second[: len(first)] == first and len(second) < len(BODIES) and not Path("out.jsonl").exists()
    assert run("model") == 0 and run("model", output="whole.jsonl") == 0
    assert set(second) < set(Path("out.jsonl").read_bytes().splitlines(True))
    assert records_in() == records_in("whole.jsonl")


def test_two_machines_need_no_common_disk(masked):
    Path("in.txt").write_text("\r\n".join(MASKED_TEXTS), "utf-8-sig")
    Path("other").mkdir()
    options = "--task", "fill-mask", "--dtype", "bfloat16", "--params", '{"joint": true, "top_k": 1}'
    port = free_port()
    first, second = (launcher(2, "--num_machines", "2", "--machine_rank", rank, port=port) for rank in "01")
    arguments = masked, "in.txt", "out.jsonl", *options
    with started(first, *arguments) as one, started(second, *arguments, cwd="other") as other:
        assert (one.wait(600), other.wait(600)) == (0, 0), Path("log").read_text() + Path("other/log").read_text()
    assert os.listdir("other") == ["log"]
    assert run(masked, *options, source="in.txt", output="alone.jsonl") == 0
    assert records_in() == records_in("alone.jsonl")
