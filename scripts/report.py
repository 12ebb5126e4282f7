"""Runs the tests and a benchmark on this computer's GPU, and prints a report to paste into a bug report.

It downloads nothing, and needs `pip install -e ".[test]"` and about 12 GB of the device's memory.
"""

import argparse
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

WORKLOADS = ["ban-step", "sample-step", "top-p-draw", "bart-beams", "1b-one-row", "1b-best-of-16", "1b-beam-short"]


def is_available(device: str) -> bool:
    return torch.get_device_module(device).is_available()


def section(title: str, *command: str) -> bool:
    print(f"\n### {title}\n\n```text", flush=True)
    has_passed = subprocess.run([sys.executable, *command], cwd=Path(__file__).parent.parent).returncode == 0
    print("```")
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--device", default=next(filter(is_available, ("cuda", "mps", "cpu"))))
    arguments = parser.parse_args()
    packages = ", ".join(f"{name} {version(name)}" for name in ("hf_fastgen", "torch", "transformers", "accelerate"))
    print(
        f"## hf_fastgen on {arguments.device}\n\n{platform.platform()}, Python {platform.python_version()}, {packages}"
    )
    device = f"--device={arguments.device}"
    results = [
        section("Tests", "-m", "pytest", "-q", "--tb=line", "--disable-warnings", "-m", "not checkpoint", device),
        section("Speed", "scripts/benchmark.py", "--random-weights", "--runs=3", device, *arguments.workloads),
    ]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
