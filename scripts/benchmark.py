"""Times hf_fastgen against stock transformers, after checking that their answers agree."""

import argparse
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch
import transformers
from bench import (
    chart,
    controls,
    families,
    fill_mask,
    generation,
    launches,
    lists,
    prompts,
    random_weights,
    replies,
    steps,
    words,
)
from bench.context import DEFAULT_TEXT, Context
from bench.measure import measure
from tqdm import tqdm

from hf_fastgen.kernels.onednn import cpu_make

_GROUPS = steps, generation, prompts, lists, replies, families, controls, words, fill_mask
WORKLOADS = {name: build for group in _GROUPS for name, build in group.WORKLOADS.items()}


def is_whole_call(name: str) -> bool:
    return not name.endswith(("-step", "-setup", "-draw"))


def report(name: str, result: dict[str, Any]) -> str:
    if "variants" not in result:
        return f"{name}\n  {result.get('error') or result['skipped']}"
    lines = [name]
    for variant, figures in result["variants"].items():
        median, low, high = (1000 * figures[key] for key in ("median_s", "min_s", "max_s"))
        ratio = result["variants"]["stock"]["median_s"] / figures["median_s"]
        peak = "" if figures.get("peak_bytes") is None else f", peak {figures['peak_bytes'] / 2**20:.1f} MiB"
        lines.append(
            f"  {variant:22}{ratio:6.2f}x{median:11.2f} ms  ({low:.2f} to {high:.2f}, n={figures['runs']}){peak}"
        )
    for target in result["targets"]:
        bound = f"at least {target['at_least']:.3g}" if target["at_most"] is None else f"at most {target['at_most']}"
        lines.append(
            f"  {target['over']} / {target['under']}{', memory' if target['memory'] else ''}: {target['ratio']:.2f}x "
            f"({bound}: {'met' if target['met'] else 'MISSED'})"
        )
    for figure in result["figures"]:
        label, value, most = figure.values()
        verdict = "" if most is None else f" (at most {most}: {'met' if value <= most else 'MISSED'})"
        lines.append(f"  {label}: {value:.2f}{verdict}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--random-weights", action="store_true", help=f"download nothing, and run {', '.join(random_weights.WORKLOADS)}"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the whole calls' speed-ups (needs matplotlib)")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each variant (default: 5)")
    parser.add_argument("--seconds", type=float, default=60, help="a variant's runs end after so long (default: 60)")
    parser.add_argument("--profile", action="store_true", help="add peak memory, and our code's share of the time")
    parser.add_argument(
        "--text", type=Path, default=DEFAULT_TEXT, help="a sentence a line, articles a blank line apart"
    )
    parser.add_argument("--phrases", type=Path, metavar="FILE", help="bad words, one a line (default: from the text)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--ctranslate2", type=Path, metavar="DIR", help="time CTranslate2 too, converting into DIR")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="time llama.cpp too, on SmolLM2-135M-Instruct there")
    parser.add_argument("--launches", action="store_true", help="time nothing, and count the ops in a step")
    arguments = parser.parse_args()
    workloads = random_weights.WORKLOADS if arguments.random_weights else WORKLOADS
    if unknown := [name for name in arguments.workloads if name not in workloads]:
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(workloads)}")
    if not torch.get_device_module(arguments.device).is_available():
        parser.error(f"this torch has no {arguments.device.type} device")
    if arguments.runs < 1 or arguments.seconds <= 0:
        parser.error("--runs and --seconds have to be above 0")
    for path in filter(None, (arguments.text, arguments.phrases, arguments.gguf)):
        if not path.is_file():
            parser.error(f"{path} is not a file")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts memory is talkative
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.launches:
        print(launches.table(transformers.AutoTokenizer.from_pretrained(generation.GPT2)))
        return
    device = arguments.device
    text = arguments.text.read_text(encoding="utf-8-sig")
    context = Context(device, text, arguments.ctranslate2, arguments.phrases, arguments.random_weights, arguments.gguf)
    setup = {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device} ({cpu_make() or platform.machine()})",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    names, results = arguments.workloads or list(workloads), {}
    with tqdm(total=len(names) * arguments.runs, unit="run", disable=None) as bar:
        for name in names:
            bar.set_description(name)
            try:
                results[name] = measure(
                    workloads[name](context), arguments.runs, device, bar.update, arguments.seconds, arguments.profile
                )
            except torch.OutOfMemoryError:
                results[name] = {"skipped": "It does not fit the device's memory."}
            bar.write(report(name, results[name]))
            if arguments.json:
                arguments.json.write_text(json.dumps({**setup, "workloads": results}, indent=2))
    if arguments.chart:
        chart.draw(
            {**setup, "workloads": {name: results[name] for name in names if is_whole_call(name)}}, arguments.chart
        )
    raise SystemExit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
