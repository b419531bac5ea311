"""Turns bench/results into the docs' tables and the README's chart: python -m bench.report

A table replaces what stands between `<!-- table: NAME -->` and `<!-- end -->` in a page.
"""

import itertools
import json
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
Row = dict[str, Any]


def load(name: str) -> Row:
    return json.loads((ROOT / "bench" / "results" / f"{name}.json").read_text())


def markdown(header: list[str], rows: Iterable[list[Any]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, rule, *rows))


def measured_on(results: Row) -> str:
    m = results["machine"]
    hardware = m["gpu"] or f"{m['cpu']} ({m['instruction_set']}), {m['threads']} threads"
    data = f"; data: {results['data']}" if "data" in results else ""
    return f"\nMeasured on {hardware}, torch {m['torch']}, Python {m['python']}, {m['date']}{data}.\n"


def short(value: float | None) -> str:
    return (
        "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"
    )


class Comparison(NamedTuple):
    ours: Row
    peer: Row | None  # the fastest
    others: list[Row]

    @property
    def ratio(self) -> float | None:
        return None if self.peer is None else self.peer["median_ms"] / self.ours["median_ms"]


def comparisons(results: Row) -> Iterator[Comparison]:
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in results["rows"]:
        cases.setdefault((row["group"], row["case"]), []).append(row)
    for rows in cases.values():
        peers = [row for row in rows if row["role"] == "peer"]
        for ours in (row for row in rows if row["role"] == "ours"):
            others = [row for row in rows if row["role"] in ("limit", "shown")]
            yield Comparison(ours, min(peers, key=lambda row: row["median_ms"], default=None), others)


def speed_table(results: Row) -> str:
    def rate(row: Row) -> str:
        return short(row["flop"] / row["median_ms"] / 1e6) if "flop" in row else ""

    rows = []
    for compared in comparisons(results):
        ours, peer, others = compared
        rows.append(
            [
                ours["group"],
                ours["case"],
                peer["name"] if peer else "",
                short(ours["median_ms"]),
                short(peer and peer["median_ms"]),
                f"**{short(compared.ratio)}x**" if peer else "",
                " / ".join(short(row["peak_mb"]) for row in (ours, peer) if row),
                rate(ours),
                "; ".join(f"{row['name']}: {short(row['median_ms'])}" for row in others),
            ]
        )
    header = [
        "Work",
        "Case",
        "Fastest peer",
        "fastpoi, ms",
        "Peer, ms",
        "Ratio",
        "MB, ours / peer",
        "GFLOP/s",
        "Also, ms",
    ]
    products = "".join(
        f"`torch.mm` at {row['case']} runs at {rate(row)} GFLOP/s.\n"
        for row in results["rows"]
        if row["name"] == "torch.mm"
    )
    return markdown(header, rows, 3) + measured_on(results) + products


def accuracy_table() -> str:
    results, rows = load("accuracy"), []
    for _, group in itertools.groupby(results["rows"], lambda row: row["baselines"]):
        for row in group:
            flags = f"`{row['flags']}`" if row["flags"] else "the defaults"
            seconds = sorted(row["train_s"])[len(row["train_s"]) // 2]
            cells = [f"{value:.3f}" for value in row["model"].values()]
            rows.append([f"{row['data']}, {row['targets']:,}", flags, *cells, len(row["seeds"]), f"{seconds:.0f}"])
        for name, metrics in row["baselines"].items():
            rows.append(["", f"*counting: {name}*", *(f"*{value:.3f}*" for value in metrics.values()), "", ""])
    header = [
        "Data, test targets",
        "Flags of `fastpoi train`",
        "Acc@1",
        "Acc@10",
        "Acc@20",
        "NDCG@10",
        "MRR",
        "Seeds",
        "Train, s",
    ]
    return markdown(header, rows, 2) + measured_on(results)


def scale_table() -> str:
    results = load("scale")
    labels = {
        "users": "Users",
        "checkins": "Check-ins",
        "synth_parquet_s": "`synth` to Parquet, s",
        "first_step_parquet_s": "From Parquet to the first step, s",
        "first_step_csv_s": "From CSV to the first step, s",
        "train_s": "`train --epochs 1`, the whole command, s",
        "train_mb": "Its peak memory, MB",
        "msan-plus_us": "msan-plus, µs a check-in",
        "msan_us": "msan, µs a check-in",
        "bilstm_us": "bilstm, µs a check-in",
        "sampler_build_s": "Building the sampler, s",
        "draw_ns": "A draw, ns",
        "users_per_s": "The top 20 for up to 10,000 users, users a second",
        "recommend_mb": "Its peak memory, MB",
    }
    rows = ([label, *(short(row[key]) for row in results["rows"])] for key, label in labels.items())
    return markdown(["POIs", *(f"{row['pois']:,}" for row in results["rows"])], rows) + measured_on(results)


def interfaces_table() -> str:
    results = load("interfaces")
    rows = ([f"`{row['command']}`", short(row["seconds_1"]), short(row["seconds_2"])] for row in results["rows"])
    return markdown(["Command", "1 thread, s", "2 threads, s"], rows) + measured_on(results)


def head_table() -> str:
    results = load("head")
    rows = (
        [
            row["data"],
            row["encoder"],
            *(f"{mrr:.3f}" for mrr in (row["counting"], row["own"]["mrr"], row["head"]["mrr"])),
            f"{row['head']['mrr'] / row['own']['mrr']:.2f}x",
        ]
        for row in results["rows"]
    )
    return markdown(
        ["Data", "Encoder", "Counting", "Full cross-entropy", "NextPOIHead", "Ratio"], rows, 2
    ) + measured_on(results)


def hosts_table() -> str:
    keys = "acc@1", "acc@10", "mrr@20", "paired_standard_error"
    rows = (
        [
            *name.split("/"),
            short(row["median_epoch_seconds"]),
            *(f"{row[key]:.3f}" if key in row else "" for key in keys),
        ]
        for name, row in load("hosts").items()
    )
    return markdown(
        ["Host", "Model", "Seconds an epoch", "Acc@1", "Acc@10", "MRR@20", "Paired standard error"], rows, 2
    )


def baselines_table() -> str:
    results = load("baselines")
    return "".join(f"{line}\n" for line in results["rows"]) + measured_on(results)


def ablation_table() -> str:
    results, rows = load("ablation"), []
    for change, group in itertools.groupby(results["rows"], lambda row: row["change"]):
        cells = [
            ", ".join(f"{'told ' * (key == 'told')}{row[key]:.4f}" for key in ("all", "first", "told") if key in row)
            for row in group
        ]
        rows.append([f"`{change}`" if change else "the defaults", *cells])
    return markdown(["Change", *dict.fromkeys(row["data"] for row in results["rows"])], rows) + measured_on(results)


def sweep_table() -> str:
    results, rows = load("sweep"), []
    for work in [*dict.fromkeys(row["work"] for row in results["rows"]), "**all**"]:
        own = [row for row in results["rows"] if work in (row["work"], "**all**")]
        ratios = [row["stock_ms"] / row["ours_ms"] for row in own]
        longer = [ratio for ratio, row in zip(ratios, own, strict=True) if row["stock_ms"] >= 1]
        means = (statistics.geometric_mean(part) if part else None for part in (ratios, longer))
        slower = f"{sum(ratio < 1 for ratio in ratios)} of {len(own)}"
        rows.append(
            [
                work,
                *map(short, (next(means), min(ratios))),
                slower,
                *map(short, (next(means), min(longer, default=None))),
            ]
        )
    header = ["Work", "Geometric mean", "Worst", "Slower", "Mean, from 1 ms", "Worst, from 1 ms"]
    return markdown(header, rows) + measured_on(results)


def gpu_table() -> str:
    if not (ROOT / "bench" / "results" / "cuda.json").exists():
        return "The Triton kernels have not been run or timed on a GPU.\n"
    return speed_table(load("cuda"))


TABLES: dict[str, Callable[[], str]] = {
    "cpu": lambda: speed_table(load("cpu")),
    "cuda": gpu_table,
    "accuracy": accuracy_table,
    "ablation": ablation_table,
    "baselines": baselines_table,
    "head": head_table,
    "sweep": sweep_table,
    "hosts": hosts_table,
    "scale": scale_table,
    "interfaces": interfaces_table,
}


def filled(page: str) -> str:
    pattern = r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: found[1] + TABLES[found[2]]() + found[3], page, flags=re.DOTALL)


def chart(results: Row) -> Figure:
    """For each kind of work, the range of its ratios. Whole steps come first."""
    ratios: dict[str, list[float]] = {}
    for compared in sorted(comparisons(results), key=lambda own: own.ours["group"] != "training step"):
        group, case = compared.ours["group"], compared.ours["case"]
        if compared.ratio is not None and "as written" not in group:
            ratios.setdefault(f"{group}, {case.split(',')[0]}" if group == "training step" else group, []).append(
                compared.ratio
            )
    figure = Figure((7.5, 0.9 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, own in enumerate(ratios.values()):
        axes.barh(place, max(own) - 1, 0.65, 1, color="#b5d4ea")
        axes.barh(place, min(own) - 1, 0.65, 1, color="#1f77b4")
        span = " to ".join(dict.fromkeys(short(ratio) for ratio in (min(own), max(own))))
        axes.text(max(*own, 1) * 1.05, place, f"{span}x", va="center")
    most, ticks = max(map(max, ratios.values())), [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set(xscale="log", yticks=range(len(ratios)), yticklabels=list(ratios), ylim=(len(ratios) - 0.5, -0.5))
    axes.set(xticks=ticks, xticklabels=[f"{tick}x" for tick in ticks], xlim=(0.8, 4 * most))
    axes.set_title(f"Speed against the best of plain PyTorch and faiss, on {results['machine']['threads']} CPU threads")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    for path in (ROOT / "docs").glob("*.md"):
        path.write_text(filled(path.read_text()))
    chart(load("cpu")).savefig(ROOT / "docs" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
