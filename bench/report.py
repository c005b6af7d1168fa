"""Turns benchmark results into a table and a chart: python -m bench.report RESULTS.json [--docs]"""

import argparse
import json
from pathlib import Path

import torch

from bench.case import FLOOR, OURS

DOCS = Path(__file__).resolve().parent.parent / "docs"


def by_case(runs):
    cases = {}
    for run in runs:
        info = {"seconds": run["stats"]["median"]} | run["extra_info"]
        cases.setdefault((info["operation"], info["shape"]), {})[info["contender"]] = info
    return {case: contenders for case, contenders in cases.items() if OURS in contenders}


def duration(seconds):
    return (
        f"{seconds * 1e6:.3g} µs"
        if seconds < 9.995e-4
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 0.9995
        else f"{seconds:.3g} s"
    )


def peers_of(contenders, clock="seconds"):
    """Fastest first."""
    timed = [(info[clock], name) for name, info in contenders.items() if name not in (OURS, FLOOR) and clock in info]
    return sorted(timed)


def row(case, contenders, clock):
    ours = contenders[OURS]
    seconds = ours[clock]
    peers = [f"{name} {duration(other)}, {other / seconds:.1f}×" for other, name in peers_of(contenders, clock)]
    floor = contenders.get(FLOOR, {}).get(clock)
    rate = f"{ours['moved_bytes'] / seconds / 1e9:.0f} GB/s" if ours["moved_bytes"] else ""
    peaks = [f"{name} {info['peak_bytes'] / 1e6:,.1f} MB" for name, info in contenders.items() if "peak_bytes" in info]
    saved = [
        f"{name} {info['saved_bytes'] / 1e6:,.0f} MB" for name, info in contenders.items() if "saved_bytes" in info
    ]
    return [
        case[0] + (", graph replay" if clock != "seconds" else ""),
        case[1],
        duration(seconds),
        peers[0] if peers else "",
        "; ".join(peers[1:]),
        f"{duration(floor)}, {seconds / floor:.2f}×" if floor else "",
        f"{ours['images'] / seconds:.1f} images/s" if ours["images"] else rate,
        *("; ".join(sizes) if clock == "seconds" else "" for sizes in (peaks, saved)),
    ]


def table(runs):
    header = [
        "operation",
        "shape",
        "ours",
        "best alternative, speed-up",
        "others",
        "floor, ours over it",
        "rate",
        "peak memory",
        "saved activations",
    ]
    rows = [
        row(case, contenders, clock)
        for case, contenders in by_case(runs).items()
        for clock in ("seconds", "device_seconds")
        if clock in contenders[OURS]
    ]
    used = [column for column in range(len(header)) if any(cells[column] for cells in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cells[column] for column in used) + " |" for cells in lines)


def chart(runs, hardware, path):
    from matplotlib.figure import Figure

    speed_ups = {}
    for (operation, _), contenders in by_case(runs).items():
        if peers := peers_of(contenders):
            speed_ups.setdefault(operation, []).append(peers[0][0] / contenders[OURS]["seconds"])
    figure = Figure(figsize=(8, 1.4 + 0.34 * len(speed_ups)), layout="constrained")
    axes = figure.subplots()
    for operation, ratios in speed_ups.items():
        axes.plot(ratios, [operation] * len(ratios), "o", color="tab:blue", alpha=0.6)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="speed-up over the best alternative, a dot for each shape", title=hardware)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(axis="x", which="both", alpha=0.25)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def write_docs(results):
    runs, cpu = results["benchmarks"], results["machine_info"]["cpu"]
    gpu = runs[0]["extra_info"].get("gpu")
    # Virtual machines give several generations the same name.
    generation = f" (family {cpu['family']}, model {cpu['model']})" if "family" in cpu else ""
    kind, hardware = ("gpu", gpu) if gpu else ("cpu", f"{cpu['count']} cores of an {cpu['brand_raw']}{generation}")
    hardware += f", torch {torch.__version__.partition('+')[0]}"
    chart(runs, hardware, DOCS / f"images/speed-{kind}.png")
    (DOCS / f"results-{kind}.md").write_text(
        f"# {kind.upper()} results\n\n{hardware}. "
        "Each row holds medians from one run, by [this method](performance.md).\n\n"
        "```sh\npytest bench --wide --benchmark-json results.json\npython -m bench.report results.json --docs\n```\n\n"
        f"![Speed-up of each operation](images/speed-{kind}.png)\n\n{table(runs)}\n",
        encoding="utf-8",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", action="store_true", help="rewrite the results page and its chart in docs/")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text(encoding="utf-8"))
    print(table(results["benchmarks"]))
    if arguments.docs:
        write_docs(results)
