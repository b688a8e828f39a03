"""Progress bars that are also readable in a log file."""

import sys
from typing import Any

from tqdm.auto import tqdm
from tqdm.std import tqdm as text_tqdm

_LINE_INTERVAL_SECONDS = 5


class _LineProgress(text_tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        # An empty message would erase the bar
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def create_progress_bar(description: str, total: int, is_shown: bool | None) -> Any:
    """:param is_shown: None gives a bar on a terminal or in a notebook, and elsewhere a line every few seconds"""
    if is_shown is not None or sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(total=total, desc=description, disable=is_shown is False)
    interval = _LINE_INTERVAL_SECONDS
    bar_format = "{desc}: {n:,}/{total:,} [{elapsed}<{remaining}]"
    return _LineProgress(
        total=total, desc=description, delay=interval, mininterval=interval, miniters=0, bar_format=bar_format, leave=False
    )
