"""Runs the tests and a benchmark on this computer's GPU, and prints a report to paste into a bug report.

It downloads nothing, and needs `pip install -e ".[test]"` and about 12 GB of the device's memory. On cuda it ends
within ten minutes, and adds an 8B model if 20 GB are free.
"""

import argparse
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from hf_fastgen.runtime.kernels.vendor import keeps_row_bits

WORKLOADS = ["ban-step", "sample-step", "top-p-draw", "bart-beams", "1b-one-row", "1b-best-of-16", "1b-beam-short"]
_QUICK_TESTS = ["tests/test_devices.py", "tests/cache", "tests/sampling", "tests/beam"]
# Layers of models with 135M, 1B and 8B parameters.
_SHAPES = (576, 576), (576, 1536), (1536, 576), (2048, 512), (2048, 8192), (8192, 2048), (4096, 4096), (14336, 4096)
_NOT_SLOW = ["-m", "not slow and not checkpoint"]
_PYTEST = ["-m", "pytest", "-q", "--tb=line", "--disable-warnings"]


def is_available(device: str) -> bool:
    return torch.get_device_module(device).is_available()


def section(title: str, seconds: float | None, *command: str) -> bool:
    print(f"\n### {title}\n\n```text", flush=True)
    root = Path(__file__).parent.parent
    try:
        has_passed = subprocess.run([sys.executable, "-u", *command], cwd=root, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        has_passed = False
        print(f"\nStopped after {seconds} s. `--full` sets no limit.")
    print("```")
    return has_passed


def print_row_bits(device: str) -> None:
    """Where all of a model's shapes keep the bits, greedy calls could take drafts and batches on this device."""
    print("\n### Does torch's product give several rows the bits that it gives one?\n")
    for dtype in (torch.bfloat16, torch.float16):
        for features, outputs in _SHAPES:
            matrix = torch.empty(outputs, features, dtype=dtype, device=device).T
            print(f"- {dtype}, {features} to {outputs}: {'yes' if keeps_row_bits(matrix, has_bias=False) else 'no'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}, and on cuda 8b-one-row")
    parser.add_argument("--full", action="store_true", help="run every test that needs no download, with no time limit")
    parser.add_argument("--device", default=next(filter(is_available, ("cuda", "mps", "cpu"))))
    arguments = parser.parse_args()
    packages = ", ".join(f"{name} {version(name)}" for name in ("hf_fastgen", "torch", "transformers", "accelerate"))
    print(
        f"## hf_fastgen on {arguments.device}\n\n{platform.platform()}, Python {platform.python_version()}, {packages}"
    )
    print_row_bits(arguments.device)
    device = f"--device={arguments.device}"
    is_cuda = torch.device(arguments.device).type == "cuda"
    workloads = arguments.workloads or WORKLOADS + ["8b-one-row"] * is_cuda
    others = ["--ignore=tests/replay", "-m", "not checkpoint"] if arguments.full else [*_NOT_SLOW, *_QUICK_TESTS]
    sections = [
        ("Tests of replay", 200, [*_PYTEST, "-m", "not checkpoint", "tests/replay"]),
        ("Other tests", 150, [*_PYTEST, *others]),
        ("Speed", 240, ["scripts/benchmark.py", "--random-weights", "--runs=3", "--seconds=5", *workloads]),
    ]
    is_limited = is_cuda and not arguments.full
    results = [section(title, limit if is_limited else None, *command, device) for title, limit, command in sections]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
