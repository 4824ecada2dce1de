"""Labels a model of each timm family and each transformers type. It downloads nothing."""

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
import os
import pathlib

from benchmarks.common import print_table
from benchmarks.survey import torch_models

RESULTS = ("correct", "labelled, ran in part or not at all", "ambiguous", "wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm/resnet50 or hf/bert (default: all)")
    parser.add_argument(
        "--records",
        type=pathlib.Path,
        default=pathlib.Path("runs/survey"),
        help="where each model's record is kept for the next survey (default: %(default)s)",
    )
    args = parser.parse_args()
    args.records.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    names = args.names or torch_models.names()
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        results = pool.map(functools.partial(torch_models.survey, records=args.records), names)
        for name, (result, reason) in zip(names, results, strict=True):
            counts[name.partition("/")[0]][result] += 1
            if reason:
                print(f"{name}: {result}. {reason}", flush=True)
    counts["all"] = sum(counts.values(), collections.Counter())
    columns = (*RESULTS, "not built")
    rows = [{"library": name} | {c: own[c] for c in columns} for name, own in counts.items()]
    print_table("label_by_depth, with no arguments", rows)


if __name__ == "__main__":
    main()
