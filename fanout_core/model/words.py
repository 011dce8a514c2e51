"""Phrases for messages."""


def counted(number: int, noun: str) -> str:
    """Such as "1 task" or "1,200 tasks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_keys(keys: list[str], count: int) -> str:
    """The first few of `count` keys, for a message."""
    named = keys[:5]
    more = f" and {count - len(named):,} more" if count > len(named) else ""
    return f"the key{'s' * (count > 1)} {', '.join(f'{key!r:.80}' for key in named)}{more}"
