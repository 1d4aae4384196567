"""Compares the public API, as `cargo doc` shows it, with the listing in api.txt.

A listed item that is gone or has changed is a failure. New items are only reported, and
`--update` adds them to the listing. Nothing here removes a line: a break is made by hand.
"""

import argparse
import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LISTING = Path(__file__).with_name("api.txt")
# Auto traits that users can name; which others rustdoc shows depends on its version.
AUTO_TRAITS = re.compile(r"impl (Send|Sync|Unpin) for ")


def text(markup: str) -> str:
    """One line, whichever way rustdoc wrapped it."""
    plain = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    return re.sub(r",? \)", ")", plain.replace("( ", "("))


def headers(markup: str) -> list[str]:
    found = re.findall(r'<h[34] class="code-header">(.*?)</h[34]>', markup, re.DOTALL)
    return [text(header) for header in found]


def items(page: Path) -> Iterator[str]:
    kind, name, _ = page.name.split(".")
    markup = page.read_text(encoding="utf-8")
    declaration = text(markup.split('class="rust item-decl">')[1].split("</pre>")[0])
    if kind not in ("struct", "enum"):
        yield f"{name}: {declaration}"
        return
    yield f"{name}: {re.split(r' [{]|[(]', declaration)[0]}"
    for section in markup.split('<h2 id="')[1:]:
        title = section.split('"')[0]
        if title == "variants":
            # With their fields.
            body = re.sub(r"Show \d+ variants", "", declaration.split("{", 1)[1])[:-1]
            found = [
                text(variant)
                for variant in re.findall(r"\w+(?: \{.*?\}|\(.*?\))?", body)
            ]
        elif title == "implementations":
            found = [line for line in headers(section) if line.startswith("pub ")]
        elif title == "trait-implementations":
            found = [line for line in headers(section) if line.startswith("impl")]
            found = [line for line in found if "StructuralPartialEq" not in line]
        elif title == "synthetic-implementations":
            found = [line for line in headers(section) if AUTO_TRAITS.match(line)]
        else:
            continue
        yield from (f"{name}: {line}" for line in found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", type=Path, help="such as target/doc/candle_moe_ops")
    parser.add_argument("--update", action="store_true", help="list the new items")
    args = parser.parse_args()

    # The folder may also hold the pages of earlier builds.
    index = (args.docs / "all.html").read_text(encoding="utf-8")
    pages = set(re.findall(r'<li><a href="((?:\w+/)*\w+\.\w+\.html)"', index))
    present = {item for page in pages for item in items(args.docs / page)}
    listed = set(LISTING.read_text(encoding="utf-8").splitlines())
    if args.update:
        listed |= present
        LISTING.write_text(
            "".join(f"{line}\n" for line in sorted(listed)), encoding="utf-8"
        )
    for item in sorted(present - listed):
        print(f"new, so not yet guarded: {item}")
    if present - listed:
        print(f"to list them: python3 .ci/api.py {args.docs} --update")
    for item in sorted(listed - present):
        print(f"removed or changed: {item}", file=sys.stderr)
    print(f"api: {len(listed & present)} of {len(listed)} listed items are unchanged")
    return 1 if listed - present else 0


if __name__ == "__main__":
    sys.exit(main())
