"""Shows the compilation cache, clears it, or sets its size."""

import argparse
import re

from torchtpu._cache import disk
from torchtpu._utils.formatting import size


def _parse_size(words: str) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([kmgt]?)(?:i?b)?", words.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500M or 8G, got {words!r}")
    return min(int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")), 1 << 62)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--clear", action="store_true", help="the same as `clear`")
    parser.add_argument("--limit", type=_parse_size, metavar="SIZE", help="the most that it may hold, such as 8G")


def run(options: argparse.Namespace) -> int:
    folder = disk.folder()
    if folder is None:
        print("TORCH_TPU_CACHE_DIR has switched the cache off.")
        return 0
    if options.limit is not None:
        disk.set_limit(folder, options.limit)
    if options.clear or options.action == "clear":
        for path in disk.entries(folder):
            path.unlink(missing_ok=True)
    entries = disk.entries(folder)
    print(f"Folder    {folder}\nPrograms  {sum(path.suffix == '.bin' for path in entries)}")
    print(f"Size      {size(sum(entries.values()))} of {size(disk.limit(folder))}")
    return 0
