"""Results, printed as Markdown."""


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def milliseconds(seconds):
    return (
        "-"
        if seconds is None
        else f"{seconds * 1e3:.3g}"
        if seconds < 1
        else f"{seconds * 1e3:.0f}"
    )
