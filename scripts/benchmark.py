"""Times hf_fastgen against stock transformers, after checking that their answers agree."""

import argparse
import json
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from bench import (
    assisted,
    awkward,
    batch_file,
    chart,
    controls,
    families,
    fill_mask,
    first_calls,
    generation,
    inexact,
    launches,
    lists,
    long_chat,
    prompts,
    quantized,
    random_weights,
    replies,
    scoring,
    server,
    steps,
    threads,
    transcribe,
    words,
)
from bench.context import DEFAULT_TEXT, Context
from bench.measure import measure
from bench.rounding import in_float32
from tqdm import tqdm

from hf_fastgen.runtime.kernels.onednn import cpu_make

_GROUPS = (
    steps,
    generation,
    prompts,
    lists,
    batch_file,
    replies,
    long_chat,
    scoring,
    threads,
    server,
    transcribe,
    assisted,
    first_calls,
    inexact,
    quantized,
    families,
    controls,
    words,
    fill_mask,
    awkward,
)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
WORKLOADS = {name: build for group in _GROUPS for name, build in group.WORKLOADS.items()}


def is_whole_call(name: str) -> bool:
    return not name.endswith(("-step", "-setup", "-draw"))


def report(name: str, result: dict[str, Any]) -> str:
    if "figures" not in result:
        return f"{name}\n  {result.get('error') or result['skipped']}"
    lines = [f"{name} ({result['dtype']})" if result["dtype"] else name]
    for variant, figures in result.get("variants", {}).items():
        median, low, high = (1000 * figures[key] for key in ("median_s", "min_s", "max_s"))
        ratio = result["variants"]["stock"]["median_s"] / figures["median_s"]
        notes = "" if figures.get("peak_bytes") is None else f", peak {figures['peak_bytes'] / 2**20:.1f} MiB"
        notes += f", first call {1000 * figures['first_s']:.0f} ms" if "first_s" in figures else ""
        notes += f", {figures['replayed']:.0%} replayed" if "replayed" in figures else ""
        lines.append(
            f"  {variant:22}{ratio:6.2f}x{median:11.2f} ms  ({low:.2f} to {high:.2f}, n={figures['runs']}){notes}"
        )
    for target in result["targets"]:
        bound = f"at least {target['at_least']:.3g}" if target["at_most"] is None else f"at most {target['at_most']}"
        lines.append(
            f"  {target['over']} / {target['under']}{', memory' if target['memory'] else ''}: {target['ratio']:.2f}x "
            f"({bound}: {'met' if target['met'] else 'MISSED'})"
        )
    for figure in result["figures"]:
        label, value, most = figure.values()
        verdict = "" if most is None else f" (at most {most:.4g}: {'met' if value <= most else 'MISSED'})"
        lines.append(f"  {label}: {value:.{4 if 0 < value < 1 else 2}f}{verdict}")
    return "\n".join(lines)


def variant_names(text: str) -> set[str]:
    """A comma with a space after it is part of a name."""
    return set(re.split(",(?! )", text))


def run(build: Callable, context: Context, arguments: argparse.Namespace, tick: Callable[[], Any]) -> dict[str, Any]:
    context.dtypes.clear()
    try:
        workload = build(context)
        is_half = bool(context.dtypes - {torch.float32})
        limits = arguments.seconds, arguments.profile, arguments.only
        result = measure(workload, arguments.runs, context.device, tick, *limits, is_half=is_half)
    except torch.OutOfMemoryError:
        return {"skipped": "It does not fit the device's memory."}
    except ModuleNotFoundError as error:
        return {"skipped": f"It needs the module {error.name}."}
    finally:
        in_float32.cache_clear()
    return {"dtype": ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in context.dtypes)), **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=_DTYPES, help="of the models (default: each checkpoint as it loads)")
    parser.add_argument(
        "--only",
        type=variant_names,
        metavar="VARIANT[,VARIANT]",
        help="time just these besides stock and fast, and leave out the memory targets",
    )
    parser.add_argument(
        "--random-weights", action="store_true", help=f"download nothing, and run {', '.join(random_weights.WORKLOADS)}"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the whole calls' speed-ups (needs matplotlib)")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each variant (default: 5)")
    parser.add_argument(
        "--seconds", type=float, default=60, help="for a variant's runs, and again for its warm-up (default: 60)"
    )
    parser.add_argument(
        "--fraction", type=float, default=1, help="of the inputs of uneven-replies, multiple-choice and batch-file"
    )
    parser.add_argument("--profile", action="store_true", help="add peak memory, and our code's share of the time")
    parser.add_argument(
        "--text", type=Path, default=DEFAULT_TEXT, help="a sentence a line, articles a blank line apart"
    )
    parser.add_argument("--phrases", type=Path, metavar="FILE", help="bad words, one a line (default: from the text)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--ctranslate2", type=Path, metavar="DIR", help="time CTranslate2 too, converting into DIR")
    parser.add_argument(
        "--gguf", type=Path, metavar="FILE", help="time llama.cpp too, on this SmolLM2-135M-Instruct, of any type"
    )
    parser.add_argument("--larger-gguf", type=Path, metavar="FILE", help="the same for Qwen3-0.6B, in chat-0.6b")
    parser.add_argument("--launches", action="store_true", help="time nothing, and count the ops in a step")
    arguments = parser.parse_args()
    workloads = random_weights.WORKLOADS if arguments.random_weights else WORKLOADS
    if unknown := [name for name in arguments.workloads if name not in workloads]:
        parser.error(f"no workload is named {', '.join(unknown)}; choose from {', '.join(workloads)}")
    if not torch.get_device_module(arguments.device).is_available():
        parser.error(f"this torch has no {arguments.device.type} device")
    if arguments.runs < 1 or min(arguments.seconds, arguments.fraction) <= 0:
        parser.error("--runs, --seconds and --fraction have to be above 0")
    for path in filter(None, (arguments.text, arguments.phrases, arguments.gguf, arguments.larger_gguf)):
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
    context.larger_gguf = arguments.larger_gguf
    context.dtype, context.fraction = _DTYPES.get(arguments.dtype), arguments.fraction
    setup = {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device} ({cpu_make() or platform.machine()})",
        "dtype": arguments.dtype or "as loaded",
        "fraction": arguments.fraction,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    names, results = arguments.workloads or list(workloads), {}
    with tqdm(total=len(names) * arguments.runs, unit="run", disable=None) as bar:
        for name in names:
            bar.set_description(name)
            results[name] = run(workloads[name], context, arguments, bar.update)
            bar.write(report(name, results[name]))
            if arguments.json:
                arguments.json.write_text(json.dumps({**setup, "workloads": results}, indent=2))
    timed = {variant for result in results.values() for variant in result.get("variants", ())}
    if missing := sorted((arguments.only or set()) - timed):
        print(f"No workload timed a variant named {' or '.join(map(repr, missing))}.")
    if arguments.chart:
        chart.draw(
            {**setup, "workloads": {name: results[name] for name in names if is_whole_call(name)}}, arguments.chart
        )
    raise SystemExit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
