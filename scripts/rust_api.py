#!/usr/bin/env python3
"""Compares the public Rust API, as rustdoc shows it, with tests/rust-api.txt. With --update, rewrites that.

It reads rustdoc's HTML, since its JSON needs a nightly compiler.
"""

import difflib
import html
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SNAPSHOT = ROOT / "tests/rust-api.txt"
PAGES = ROOT / os.getenv("CARGO_TARGET_DIR", "target") / "doc/convoke"

SIGNATURE = re.compile(r'<(pre|h3|h4) class="(?:rust item-decl|code-header)">(.*?)</\1>', re.DOTALL)
# The automatic traits that callers rely on. New compilers bring others.
AUTOMATIC = re.compile(r"!?(Send|Sync) for")


def plain(markup: str) -> str:
    """The text, on one line."""
    markup = re.sub(r"<summary.*?</summary>", "", markup).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    return text.replace("( ", "(").replace(", )", ")")


def signatures(page: str) -> Iterator[str]:
    """An item's declaration, its own methods, and the traits that it has."""
    own, _, automatic = page.partition('id="blanket-implementations"')[0].partition('id="synthetic-impl')
    are_own_methods = False
    for tag, markup in SIGNATURE.findall(own):
        line = plain(markup)
        if tag == "pre":
            # A trait's members follow one by one.
            are_own_methods = line.startswith("pub trait")
            yield line.partition(" {")[0] if are_own_methods else line
        elif tag == "h3":
            are_own_methods = " for " not in line
            if line.startswith("impl") and "StructuralPartialEq" not in line:
                yield f"  {line}"
        elif are_own_methods:
            yield f"    {line}"
    lines = (plain(markup) for _, markup in SIGNATURE.findall(automatic))
    yield from (f"  {line}" for line in lines if AUTOMATIC.search(line))


def listing() -> list[str]:
    command = ["cargo", "doc", "--locked", "--no-deps", "--lib", "--workspace", "--features", "mpi"]
    subprocess.run(command, cwd=ROOT, check=True)
    lines = [plain(line) for line in re.findall(r"<code>(pub use .*?)</code>", read("index.html"))]
    for name in re.findall(r'<li><a href="([\w/]+\.\w+\.html)">', read("all.html")):
        lines += ["", *signatures(read(name))]
    return lines


def read(name: str) -> str:
    return (PAGES / name).read_text()


if __name__ == "__main__":
    if sys.argv[1:] == ["--update"]:
        SNAPSHOT.write_text("\n".join(listing()) + "\n")
    elif sys.argv[1:]:
        sys.exit(__doc__)
    elif changes := list(difflib.unified_diff(SNAPSHOT.read_text().splitlines(), listing(), lineterm="")):
        sys.exit("\n".join([*changes, "The Rust API has changed. If that is meant, run this with --update."]))
