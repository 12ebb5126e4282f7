"""The arguments of `python -m hf_fastgen.batch`, and what each process does with them."""

import argparse
import codecs
import json
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from accelerate import PartialState

import hf_fastgen
from hf_fastgen.batch import checkpoints, runner
from hf_fastgen.batch.delimited import QUOTINGS
from hf_fastgen.batch.fill_mask import FillMask
from hf_fastgen.batch.generation import CHAT_TOKENS, Generation
from hf_fastgen.batch.inputs import FORMATS, Source
from hf_fastgen.batch.processes import TIMEOUT, Peer, peers_of
from hf_fastgen.batch.spool import Spool
from hf_fastgen.cli.loading import DTYPES, Refusal, device_named, load
from hf_fastgen.protocol.messages import without_nulls
from hf_fastgen.protocol.requests import COMPLETION_TOKENS
from hf_fastgen.tasks.text_generation.batch_rules import BATCHING

# Exit codes. A lower one is the number of requests that failed.
MANY_FAILED, INTERRUPTED, UNFINISHED = 101, 130, 255


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(UNFINISHED, f"{self.prog}: error: {message}\n")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"has to be a JSON object, but is {text!r}") from None


def _encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _delimiter(text: str) -> str:
    if len(text := text.replace("\\t", "\t")) != 1:
        raise argparse.ArgumentTypeError(f"has to be one character, but is {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "python -m hf_fastgen.batch",
        description="Answers a file of requests. If it is stopped, the same command goes on from there.",
        epilog=f"The exit code is the number of requests that failed, {MANY_FAILED} for more than {MANY_FAILED - 1}, "
        f"and {UNFINISHED} if the run could not finish.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder")
    parser.add_argument("input", metavar="INPUT", type=Path, help="an OpenAI Batch file, a table, or a text a line")
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a new file, for OpenAI's Batch output or NAME.csv")
    parser.add_argument("--task", choices=["generate", "fill-mask"], default="generate")
    reading = parser.add_argument_group("reading the input").add_argument
    reading("--format", choices=FORMATS, help="default: by the suffix")
    reading("--column", metavar="NAME", help="the texts or chats in a JSONL, CSV or Parquet file")
    reading("--id-column", metavar="NAME", help="each row's custom_id (default: request-1, request-2, ...)")
    reading("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    reading("--delimiter", type=_delimiter, help="of a CSV file (default: the header's, among , ; | and tab)")
    reading("--quoting", choices=QUOTINGS, help="whether quotes enclose a field (csv) or belong to its text (none)")
    reading("--chat", action="store_true", help="send each text as a user's message")
    reading("--system", metavar="TEXT", help="the same, after this system prompt")
    default = parser.add_argument_group("defaults for requests").add_argument
    default("--max-tokens", type=int, metavar="N", help=f"default: {CHAT_TOKENS} for a chat, else {COMPLETION_TOKENS}")
    default("--temperature", type=float, metavar="T", help="0 is greedy (default: the checkpoint's, or 1)")
    default("--params", type=_json_object, default={}, metavar="JSON", help='any others, as in \'{"stop": "."}\'')
    default("--seed", type=int, default=0, help="gives a seed to each request that has none, by its id (default: 0)")
    running = parser.add_argument_group("running the model").add_argument
    running("--device", help="default: each process's accelerator, or the CPU")
    running("--dtype", choices=DTYPES, help="default: the checkpoint's")
    running("--no-exact", action="store_true", help="let half precision round by the batch, which is quicker")
    return parser


def main(command: list[str] | None = None) -> int:
    """Returns the exit code."""
    arguments = _parser().parse_args(command)
    try:
        state = PartialState(cpu=arguments.device == "cpu" or not torch.accelerator.is_available(), timeout=TIMEOUT)
        peers = peers_of(state.process_index, state.num_processes)
        if state.is_main_process:
            code = _lead(arguments, state.device, peers)
        else:
            code = 0
            peers[0].serve(_task(arguments, state.device))
        state.destroy_process_group()
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return INTERRUPTED
    except (Refusal, OSError) as error:
        print(error, file=sys.stderr)
        return UNFINISHED
    except Exception:
        traceback.print_exc()
        return UNFINISHED
    return code


def _defaults(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    return without_nulls(arguments.params) | without_nulls(flags)


def _task(arguments: argparse.Namespace, device: torch.device) -> Generation | FillMask:
    name, exact = arguments.model, not arguments.no_exact
    device = device_named(arguments.device or device)
    model, tokenizer = load(name, device, arguments.dtype, is_masked=arguments.task == "fill-mask")
    transformers.logging.set_verbosity_error()  # or each call repeats its advice
    transformers.logging.disable_progress_bar()
    try:
        if arguments.task == "fill-mask":
            return FillMask(model, tokenizer, name, _defaults(arguments), exact)
        return Generation(model, tokenizer, name, _defaults(arguments), arguments.seed, exact)
    except ValueError as error:
        raise Refusal(f"Cannot use these options: {error}") from None


def _warn_if_unbatched(task: Generation, exact: bool) -> None:
    with hf_fastgen.install(exact=exact):
        explanation = hf_fastgen.explain(task.pipeline, ["One", "Two"], num_beams=1, max_new_tokens=2)
    if reason := explanation.stock.get(BATCHING):
        advice = " --no-exact runs them in batches." if exact and "half precision" in reason else ""
        print(f"Requests run one at a time, since {reason}.{advice}", file=sys.stderr)


def _lead(arguments: argparse.Namespace, device: torch.device, peers: list[Peer]) -> int:
    """Reads the input, shares the requests with the other processes and writes the output. Returns the exit code."""
    output, exact = arguments.output, not arguments.no_exact
    names = "format", "column", "id_column", "encoding", "delimiter", "quoting"
    reading = {name: getattr(arguments, name) for name in names}
    source = Source(arguments.input, **reading, is_chat=arguments.chat, system=arguments.system)
    if not output.parent.is_dir():
        raise Refusal(f"There is no folder {output.parent} for the output.")
    with tempfile.TemporaryFile(dir=output.parent) as file:
        requests = Spool(source.entries(keeps_cells=runner.is_csv(output)), file)
        task = _task(arguments, device)
        if isinstance(task, Generation):
            _warn_if_unbatched(task, exact)
        identity = {
            "the model": checkpoints.identity_of(arguments.model),
            "--task": arguments.task,
            "--dtype": str(task.pipeline.model.dtype),
            "--no-exact": not exact,
            "--seed": arguments.seed,
            "--max-tokens, --temperature or --params": sorted(_defaults(arguments).items()),
        }
        journal = runner.run(requests, output, identity, [task, *peers])
    for peer in peers:
        peer.dismiss()
    print(f"{output} has the results of {journal.saved} requests, of which {journal.failed} failed.", flush=True)
    return min(journal.failed, MANY_FAILED)
