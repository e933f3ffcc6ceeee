"""Markdown tables, ready to be pasted into the docs."""


class Long(str):
    """A table that is only written to the file of all tables, and not printed."""


def table(title, header, rows, note=""):
    lines = [header, ["---"] * len(header), *rows]
    body = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    return "\n\n".join(filter(None, [f"### {title}", body, note]))


def figure(value):
    """About three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def verdict(met):
    return "met" if met else "**missed**"
