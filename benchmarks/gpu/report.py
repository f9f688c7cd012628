"""Results as Markdown, JSON and a plot."""

import dataclasses
import importlib.util
import json


def write(folder, setup, tables):
    """Each file is replaced whole, so a run that is killed leaves the rows that it had."""
    heading = "".join(f"- {name}: {value}\n" for name, value in setup.items())
    data = {"setup": setup, "tables": [dataclasses.asdict(table) for table in tables]}
    texts = {"md": "\n".join([heading, *map(markdown, tables)]), "json": json.dumps(data, indent=1)}
    for suffix, text in texts.items():
        (folder / "results.partial").write_text(text, encoding="utf-8")
        (folder / "results.partial").replace(folder / f"results.{suffix}")


def plot(folder, title, tables):
    """Does nothing without matplotlib."""
    measured = [table for table in tables if _names(table, "values")]
    if measured and importlib.util.find_spec("matplotlib"):
        _figure(measured, title).savefig(folder / "results.png")


def one_line(row):
    ratios = ", ".join(f"{name} {_number(value)}" for name, value in row.ratios.items())
    return f"{row.case}: {f'FAILED {row.failure}' if row.failure else ratios or 'no peer ran'}"


def markdown(table):
    contenders, ratios = _names(table, "values"), _names(table, "ratios")
    lines = [f"### {table.title}, {table.unit}", "", _line("Case", *contenders, *ratios)]
    lines.append("|---" + "|--:" * len(contenders + ratios) + "|")
    for row in table.rows:
        values = [_number(row.values.get(name)) for name in contenders]
        lines.append(_line(row.case, *values, *(_number(row.ratios.get(name)) for name in ratios)))
    lines.append("")
    for target in table.targets:
        outcome = "NOT MEASURED" if target.measured is None else "met" if target.met else "MISSED"
        lines.append(f"- {target.text}: {_number(target.measured)}, {outcome}")
    reasons = dict.fromkeys(pair for row in table.rows for pair in row.absent.items())
    lines += [f"- Where {name} has no figure: {reason}" for name, reason in reasons]
    lines += [f"- {one_line(row)}" for row in table.rows if row.failure]
    return "\n".join(lines) + "\n"


def _names(table, kind):
    return list(dict.fromkeys(name for row in table.rows for name in getattr(row, kind)))


def _line(*cells):
    return f"| {' | '.join(cells)} |"


def _number(value):
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _figure(tables, gpu):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4.5 * len(tables)), layout="constrained")
    figure.suptitle(gpu)
    for table, (axes,) in zip(tables, figure.subplots(len(tables), squeeze=False), strict=True):
        contenders = _names(table, "values")
        width = 0.8 / len(contenders)
        for slot, name in enumerate(contenders):
            places = [index - 0.4 + (slot + 0.5) * width for index in range(len(table.rows))]
            axes.bar(places, [row.values.get(name, 0) for row in table.rows], width, label=name)
        values = [value for row in table.rows for value in row.values.values() if value > 0]
        axes.set(title=table.title, ylabel=table.unit)
        axes.set_yscale("log" if values and max(values) > 20 * min(values) else "linear")
        axes.set_xticks(range(len(table.rows)), [row.case for row in table.rows], rotation=30, ha="right")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
