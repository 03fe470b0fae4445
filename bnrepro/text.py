"""Words for users."""

import difflib
import re
from collections.abc import Collection, Iterable

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the control codes and stray bytes in a user's text, so that nothing acts on them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Collection[str], most: int = 4) -> str:
    """Join the names with commas. A long list is cut after `most`, and ends like "and 7 more"."""
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(list(names)[:most])} and {len(names) - most:,} more"


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known word nearest to `word`, or lists them all if none is near."""
    known = list(known)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."
