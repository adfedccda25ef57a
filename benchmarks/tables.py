"""The results as Markdown."""

from collections.abc import Sequence

from benchmarks.measure import Measurement
from benchmarks.workload import COMPILED, FORCED, OURS

Results = dict[str, Measurement]


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in (header, rule, *rows))


def fastest_peer(results: Results) -> str | None:
    peers = [
        name for name, result in results.items() if name not in (OURS, COMPILED, *FORCED) and result.correct
    ]
    return min(peers, key=lambda name: results[name].median, default=None)


def contenders(results: Results) -> str:
    peer = fastest_peer(results)
    rows = [
        [name, "raised", *["-"] * 5]
        if result.failure
        else [
            name,
            milliseconds(result),
            f"{results[peer].median / result.median:.2f}x" if peer else "-",
            compile_time(result),
            megabytes(result),
            f"{result.exact_error:.0e}" + ("" if result.correct else " (wrong)"),
            "-" if result.rough_error is None else f"{result.rough_error:.0e}",
        ]
        for name, result in results.items()
    ]
    speed = f"speed against {peer}" if peer else "speed"
    table = markdown_table(
        ["contender", "ms", speed, "compile, s", "peak MB", "float64 error", "float32 error"], rows
    )
    return "\n\n".join([table, *(f"{name} raised {r.failure}" for name, r in results.items() if r.failure)])


def summary(workloads: dict[str, tuple[Results, float]]) -> str:
    rows = []
    for name, (results, floor) in workloads.items():
        ours, peer = results[OURS], fastest_peer(results)
        if not ours.correct:
            rows.append([name, "raised" if ours.failure else "wrong", *["-"] * 7])
            continue
        forced = [result.median for route, result in results.items() if route in FORCED and result.correct]
        compiled = results[COMPILED] if COMPILED in results and results[COMPILED].correct else None
        rows.append(
            [
                name,
                milliseconds(ours),
                f"{milliseconds(results[peer])} ({peer})" if peer else "none",
                f"{results[peer].median / ours.median:.2f}x" if peer else "-",
                f"{floor / ours.median:.0%}" if floor else "-",
                f"{ours.median / min(forced):.2f}" if forced else "-",
                f"{megabytes(ours)} / {megabytes(results[peer]) if peer else '-'}",
                milliseconds(compiled) if compiled else "-",
                compile_time(compiled) if compiled else "-",
            ]
        )
    columns = ["workload", "maml, ms", "fastest correct peer, ms", "speed", "floor's share"]
    return markdown_table(
        [*columns, "auto over best forced", "peak MB, maml / peer", "compiled, ms", "compile, s"], rows
    )


def growth(results: Results) -> str:
    """Each row against the first."""
    base = next(iter(results.values()))
    rows = [
        [
            name,
            milliseconds(result),
            f"{result.median / base.median:.1f}x",
            megabytes(result),
            f"{result.peak_bytes / base.peak_bytes:.2f}x" if result.peak_bytes and base.peak_bytes else "-",
        ]
        for name, result in results.items()
    ]
    return markdown_table(["workload", "ms", "time", "peak MB", "memory"], rows)


def milliseconds(result: Measurement) -> str:
    digits = (result.median < 0.05) + (result.median < 0.005)
    return f"{result.median * 1e3:.{digits}f} ± {result.spread * 1e3:.{digits}f}"


def megabytes(result: Measurement) -> str:
    return "-" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:.0f}"


def compile_time(result: Measurement) -> str:
    return "-" if result.compile_seconds is None else f"{result.compile_seconds:.1f}"
