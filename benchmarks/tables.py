"""Prints Markdown tables a row at a time, so that a long run shows its progress."""

from benchmarks.timing import Timing

FIRST_WIDTH, WIDTH = 56, 14


def heading(*titles: str) -> None:
    print()
    row(*titles)
    row("-" * FIRST_WIDTH, *["-" * (WIDTH - 1) + ":"] * (len(titles) - 1))


def row(first: str, *others: str) -> None:
    print("|", " | ".join([first.ljust(FIRST_WIDTH), *[cell.rjust(WIDTH) for cell in others]]), "|", flush=True)


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def microseconds(timing: Timing) -> str:
    return f"{number(1e6 * timing.median)} ±{timing.spread / 2:.0%}"


def verdict(target: str, met: bool) -> str:
    return f"{target} {'met' if met else 'missed'}"
