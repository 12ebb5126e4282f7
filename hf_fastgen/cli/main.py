"""The arguments of `python -m hf_fastgen`."""

import argparse
import importlib
import os

import hf_fastgen
from hf_fastgen.cli import compare, runner
from hf_fastgen.cli.loading import DTYPES
from hf_fastgen.cli.processes import Plugin

_USAGE = """%(prog)s [options] script.py [argument ...]
       %(prog)s [options] -m module [argument ...]
       %(prog)s [options] --compare MODEL"""


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"has to be an integer above 0, but is {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    description = "Runs unchanged code under hf_fastgen.install(), or times transformers with and without it."
    parser = argparse.ArgumentParser("python -m hf_fastgen", _USAGE, description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hf_fastgen {hf_fastgen.__version__}")
    parser.add_argument(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="whether half precision keeps stock's bits (default: unless a call samples without a seed)",
    )
    running = parser.add_argument_group("running code")
    running.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    running.add_argument("--prefix-cache", metavar="SIZE", help="keep keys and values between calls, such as 2GiB")
    running.add_argument("--quiet", action="store_true", help="print no summary at exit")
    running.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    comparing = parser.add_argument_group("comparing")
    comparing.add_argument("--compare", metavar="MODEL", help="a name on the Hub, or a folder")
    comparing.add_argument("--device", help="default: cuda or mps where there is one")
    comparing.add_argument("--dtype", choices=DTYPES, help="default: as it loads")
    comparing.add_argument("--runs", type=count, help="timed runs of each side (default: 3)")
    comparing.add_argument("--max-new-tokens", type=count, metavar="N", help="default: 16")
    return parser


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    names = "device", "dtype", "runs", "max_new_tokens"
    settings = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.compare is not None:
        if arguments.command or arguments.is_module or arguments.quiet or arguments.prefix_cache:
            parser.error("--compare runs no code, so it takes no script, -m, --prefix-cache or --quiet")
        raise SystemExit(compare.compare(arguments.compare, exact=arguments.exact, **settings))
    if settings:
        parser.error(f"--{next(iter(settings)).replace('_', '-')} needs --compare. A script's options go after it")
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("name a script, or -m and a module, or --compare and a model")
    if not (arguments.is_module or os.path.exists(command[0])):
        parser.error(f"there is no file {command[0]!r}. For a module, use -m")
    try:
        Plugin(arguments.prefix_cache, exact=arguments.exact, has_summary=not arguments.quiet)
    except ValueError as error:
        parser.error(f"--prefix-cache: {error}")
    if arguments.is_module and command[0] == "lm_eval":
        importlib.import_module("hf_fastgen.lm_eval")  # for its `--model hf-fastgen`
    runner.run(command, arguments.is_module)
