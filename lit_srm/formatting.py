"""Quantities in messages and captions."""


def format_count(count: int, noun: str) -> str:
    """Return text such as `1 seed` or `1,000 seeds`, for a `noun` whose plural ends in s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
