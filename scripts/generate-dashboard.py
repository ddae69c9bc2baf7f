"""Prints the Grafana dashboard: python scripts/generate-dashboard.py > deploy/grafana/shmd.json"""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
NODE = 'job="shmd", instance=~"$node"'
POOL = f'{NODE}, pool=~"$pool"'
RATE = "[$__rate_interval]"
PER_POOL = "{{instance}} {{pool}}"
ALL = model.VariableOption(text="All", value="$__all")


def choice(name, query):
    return (
        dashboard.QueryVariable(name)
        .id(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(ALL)
    )


def figure(title, description, unit, expression):
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .span(4)
        .height(4)
        .color_mode(styles.BigValueColorMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(expression).instant())
    )


def graph(title, description, unit, *queries, stacked=False):
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .min(0)
        .span(12)
        .height(8)
        .fill_opacity(40 if stacked else 5)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(styles.LegendDisplayMode.TABLE)
            .placement(styles.LegendPlacement.RIGHT)
            .calcs(["lastNotNull"])
        )
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL))
    for letter, (legend, expression) in zip("ABCD", queries, strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend)
        panel.with_target(query.range())
    return panel


def latency(quantile):
    buckets = f"sum by (method, le) (rate(shmd_rpc_duration_seconds_bucket{{{NODE}}}{RATE}))"
    return f"{{{{method}}}} p{quantile * 100:.0f}", f"histogram_quantile({quantile}, {buckets})"


USED, CAPACITY = f"shmd_pool_used_bytes{{{POOL}}}", f"shmd_pool_capacity_bytes{{{POOL}}}"
SAVED, KEPT = f"shmd_saved_bytes{{{POOL}}}", f"shmd_pool_kept_bytes{{{POOL}}}"
WOULD_COST = "What a private copy for each holder would have cost on top."

ROWS = {
    "Now": [
        figure("Nodes down", "Daemons that do not answer.", "short", f"sum(1 - up{{{NODE}}})"),
        figure("Used", "Memory in segments.", "bytes", f"sum({USED})"),
        figure(
            "Fullest pool", "Use of capacity.", "percentunit", f"max({USED} / ({CAPACITY} > 0))"
        ),
        figure("Saved", WOULD_COST, "bytes", f"sum({SAVED})"),
        figure("No holder", "Memory that keep= or a ticket keeps.", "bytes", f"sum({KEPT})"),
        figure("Clients", "Live client processes.", "short", f"sum(shmd_clients{{{NODE}}})"),
    ],
    "Memory": [
        graph(
            "Use against capacity",
            "Cached pages are dropped as soon as the pool needs the room.",
            "bytes",
            ("{{pool}} used", f"sum by (pool) ({USED})"),
            ("{{pool}} capacity", f"sum by (pool) ({CAPACITY})"),
            ("{{pool}} cached", f"sum by (pool) (shmd_pool_cached_bytes{{{POOL}}})"),
            ("{{pool}} with no holder", f"sum by (pool) ({KEPT})"),
        ),
        graph(
            "Use by user",
            "For their segments, run `shmd top` as root on the node.",
            "bytes",
            ("{{user}}", f"sum by (user) (shmd_user_used_bytes{{{POOL}}})"),
            stacked=True,
        ),
        graph(
            "Use against quota",
            "For the ten users who are nearest to their quota.",
            "percentunit",
            (
                f"{{{{user}}}} {PER_POOL}",
                f"topk(10, shmd_user_used_bytes{{{POOL}}} / (shmd_user_quota_bytes{{{POOL}}} > 0))",
            ),
        ),
        graph(
            "Fullest pools",
            "Use of capacity, for the ten fullest.",
            "percentunit",
            (PER_POOL, f"topk(10, {USED} / ({CAPACITY} > 0))"),
        ),
        graph("Memory saved", WOULD_COST, "bytes", ("{{pool}}", f"sum by (pool) ({SAVED})")),
        graph(
            "Sample caches",
            "Memory that caches have filled, which is part of the pool's use.",
            "bytes",
            ("{{instance}}", f"sum by (instance) (shmd_sample_cache_bytes{{{POOL}}})"),
            stacked=True,
        ),
        graph(
            "Segments",
            "Filling: not published yet. Kept: alive with no holder.",
            "short",
            ("{{state}}", f"sum by (state) (shmd_segments{{{POOL}}})"),
            stacked=True,
        ),
        graph(
            "Crash cleanups",
            "Memory freed because its last holder ended without goodbye.",
            "bytes",
            (
                "{{pool}}",
                f'sum by (pool) (increase(shmd_freed_bytes_total{{{POOL}, reason="crash"}}{RATE}))',
            ),
        ),
    ],
    "Calls": [
        graph(
            "Refusals",
            "out_of_memory: a pool or quota was full. refused: malformed, or past a limit.",
            "reqps",
            (
                "{{result}}",
                f"sum by (result) (rate(shmd_acquires_total{{{NODE}, "
                f'result=~"out_of_memory|refused|mismatch"}}{RATE}))',
            ),
        ),
        graph(
            "Latency",
            "Time in the daemon. Acquire's includes waiting for the name.",
            "s",
            latency(0.5),
            latency(0.99),
        ),
        graph(
            "Requests",
            "Requests for a segment, by result.",
            "reqps",
            ("{{result}}", f"sum by (result) (rate(shmd_acquires_total{{{NODE}}}{RATE}))"),
            stacked=True,
        ),
        graph(
            "Crashes and restarts",
            "A reload counts as a restart of the server.",
            "short",
            ("client crashes", f"sum(increase(shmd_client_crashes_total{{{NODE}}}{RATE}))"),
            ("server restarts", f"sum(increase(shmd_server_restarts_total{{{NODE}}}{RATE}))"),
        ),
    ],
    "GPUs": [
        graph(
            "GPU memory",
            "All that is in use on each GPU, against shmd's part of it.",
            "bytes",
            (f"{PER_POOL} all", f"shmd_gpu_memory_used_bytes{{{POOL}}}"),
            (f"{PER_POOL} shmd", f'shmd_pool_used_bytes{{{POOL}, pool!="cpu"}}'),
        ),
        graph(
            "CUDA contexts",
            "More than one per worker wastes memory. `shmd doctor` names the processes.",
            "short",
            (PER_POOL, f"shmd_gpu_contexts{{{POOL}}}"),
        ),
    ],
}

board = (
    dashboard.Dashboard("shmd")
    .uid("shmd")
    .description("Who uses the shared CPU and GPU memory, and how the daemons are doing.")
    .tags(["shmd"])
    .refresh("30s")
    .time("now-6h", "now")
    .tooltip(model.DashboardCursorSync.CROSSHAIR)
    .with_variable(
        dashboard.DatasourceVariable("datasource")
        .id("datasource")
        .label("Data source")
        .type("prometheus")
    )
    .with_variable(choice("node", 'label_values(up{job="shmd"}, instance)'))
    .with_variable(choice("pool", f"label_values(shmd_pool_capacity_bytes{{{NODE}}}, pool)"))
)
number = 0
for name, panels in ROWS.items():
    board.with_row(dashboard.Row(name).id(number := number + 1))
    for panel in panels:
        board.with_panel(panel.id(number := number + 1))
print(JSONEncoder(sort_keys=True, indent=2).encode(board.build()))
