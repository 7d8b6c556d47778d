"""Argument parsing and error reporting for the commands."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def create_parser(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    if data:
        parser.add_argument("--data", type=Path, default=Path("data"), help="the data directory")
    parser.add_argument("--device", help="default: cuda if available, else cpu")
    return parser


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Exits with the message, and no traceback, on errors that invalid input causes."""
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
