"""`python -m benchmarks.chart` draws docs/performance.svg from the tables of its page."""

from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
LEFT, UNIT, ROW = 400, 100, 20


def ratios():
    """Each row of a table that has a column headed "... / Shohin", with its section."""
    section, heads = "", []
    for line in PAGE.read_text().splitlines():
        section = line[3:] if line.startswith("## ") else section
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not cells or not heads:
            heads = cells
        elif "---" not in line and (column := [h for h in heads if h.endswith("/ Shohin")]):
            row = dict(zip(heads, cells, strict=True))
            threads = f", {row['Threads']} thr." if "Threads" in row else ""
            work = f", {row['Work'].lower()}" if "Work" in row else ""
            yield f"{section}: {cells[0]}{work}{threads}", float(row[column[0]])


def main():
    rows = list(ratios())
    height, width = ROW * (len(rows) + 2), LEFT + UNIT * max(ratio for _, ratio in rows) + 50
    parts = [f'<rect width="{width:.0f}" height="{height}" fill="white"/>']
    for number, (label, ratio) in enumerate(rows):
        top, colour = ROW * (number + 1.5), "#3b7d5b" if ratio >= 1 else "#b5493a"
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 12}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{ratio * UNIT:.0f}" height="15" fill="{colour}"/>',
            f'<text x="{LEFT + max(ratio, 1) * UNIT + 5:.0f}" y="{top + 12}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} {ROW}V{height}" stroke="black"/>',
        f'<text x="{LEFT + UNIT}" y="14" text-anchor="middle">level with the fastest peer</text>',
    ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}"'
    text = "\n".join([f'{head} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])
    PAGE.with_suffix(".svg").write_text(text)


if __name__ == "__main__":
    main()
