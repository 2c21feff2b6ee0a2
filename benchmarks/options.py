"""Command-line options that the benchmarks share."""

import os
from argparse import ArgumentParser
from pathlib import Path


def add_data_option(parser: ArgumentParser) -> None:
    default = os.environ.get("GAT_SPARSE_DATA", "data")
    parser.add_argument(
        "--data", default=default, help="a writable folder of PyG datasets; missing ones are downloaded"
    )


def add_timing_options(parser: ArgumentParser, out: str, seconds: float) -> None:
    add_data_option(parser)
    parser.add_argument("--out", type=Path, default=out, help="the JSON file for the results")
    parser.add_argument("--only", default="", help="keep the cases whose name contains this")
    parser.add_argument("--seconds", type=float, default=seconds, help="of timing for each contender in a case")
