"""Command-line options that the benchmarks share."""

import os
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def add_data_option(parser: ArgumentParser) -> None:
    default = os.environ.get("GAT_SPARSE_DATA", "data")
    parser.add_argument("--data", default=default, help="a writable folder of PyG datasets")


def add_case_options(parser: ArgumentParser, out: str) -> None:
    add_data_option(parser)
    parser.add_argument("--out", type=Path, default=out, help="the JSON file for the results")
    parser.add_argument("--only", default="", help="keep the cases whose name contains this")


def add_timing_options(parser: ArgumentParser, out: str, seconds: float) -> None:
    add_case_options(parser, out)
    parser.add_argument("--seconds", type=float, default=seconds, help="of timing for each contender in a case")


def add_baseline_option(parser: ArgumentParser) -> None:
    def folder(text: str) -> Path:
        if not Path(text, "gat_sparse", "__init__.py").is_file():  # else the installed version would be timed twice
            raise ArgumentTypeError(f"{text} holds no gat_sparse package")
        return Path(text).resolve()

    parser.add_argument("--baseline", type=folder, metavar="DIR", help="also time the gat_sparse in this folder")
