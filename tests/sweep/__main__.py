"""Compares every text architecture of the installed transformers with stock."""

import argparse
import contextlib
import functools
import io
import json
import multiprocessing
import pickle
import warnings
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from hf_fastgen.planning.model import tested
from tests.sweep.compare import compare
from tests.sweep.page import page
from tests.sweep.tiny import KINDS


def _compare_quietly(architecture, **options):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(io.StringIO()):
        return compare(*architecture, **options)


def _write_traits(outcomes):
    """Replaces the installed version's entries for these classes."""
    tables = json.loads(tested.TABLE.read_text(encoding="utf-8"))
    old = tables.get(transformers.__version__, {})
    found = {}
    for (kind, _), outcome in outcomes.items():
        if kind != "masked" and outcome.compared:  # several types may build one class
            found[outcome.name] = found.get(outcome.name, outcome.traits) & outcome.traits
    table = {}
    for name, traits in sorted(({name: key.split() for key, names in old.items() for name in names} | found).items()):
        if traits:
            table.setdefault(" ".join(trait for trait in tested.TRAITS if trait in traits), []).append(name)
    tables[transformers.__version__] = table
    tested.TABLE.write_text(json.dumps(tables, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="measure each type's traits, and write the tested list")
    parser.add_argument("--table", type=Path, help="write the page of architectures there")
    parser.add_argument("--outcomes", type=Path, help="a file that keeps them, so that some types can be run again")
    arguments = parser.parse_args()
    architectures = [(kind, name) for kind, (_, names) in KINDS.items() for name in names]
    if unknown := set(arguments.model_types) - {name for _, name in architectures}:
        parser.error(f"transformers has no text model of the type {', '.join(sorted(unknown))}")
    architectures = [pair for pair in architectures if pair[1] in (arguments.model_types or pair[1:])]
    run = functools.partial(_compare_quietly, device=arguments.device, measures=arguments.write)
    with multiprocessing.Pool(arguments.jobs, maxtasksperchild=24) as pool:
        found = tqdm(pool.imap(run, architectures), total=len(architectures), disable=None)
        outcomes = dict(zip(architectures, found, strict=True))
    for (kind, model_type), outcome in outcomes.items():
        for line in outcome.faults or ([] if outcome.compared else outcome.stock_errors[:1]):
            print("DIFFERS" if outcome.faults else "not built", kind, model_type, line)
    compared, faulty = (sum(bool(getattr(one, key)) for one in outcomes.values()) for key in ("compared", "faults"))
    print(f"{compared} of {len(outcomes)} architectures compared, {faulty} differ")
    if arguments.write:
        _write_traits(outcomes)
    if arguments.outcomes:
        outcomes = (pickle.loads(arguments.outcomes.read_bytes()) if arguments.outcomes.exists() else {}) | outcomes
        arguments.outcomes.write_bytes(pickle.dumps(outcomes))
    if faulty:
        raise SystemExit(1)
    if arguments.table:
        arguments.table.write_text(page(outcomes), encoding="utf-8")


if __name__ == "__main__":
    main()
