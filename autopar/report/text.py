"""A plan as text."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from autopar.errors import UsageError
from autopar.ir.mesh import show_mesh
from autopar.ir.pins import matches
from autopar.ir.plan import BaselineEntry, CandidateEntry, ChunkEntry, NodeEntry, PlanData, RegionEntry
from autopar.ir.units import show_bytes, show_seconds

LEGEND = "Layouts give each mesh axis: R replicated, P partial sums, Sd sharded on dim d, Sd/k within each k-th of it."

CANDIDATES = 5
"""How many the text lists."""

_PASSES = {
    "early": " Their backward passes run in the call.",
    "kept": " All keep their activations until backward.",
    "again": " Backward runs their forward passes again.",
}
_WAYS = {
    "token": "all experts, own tokens",
    "exchange": "own experts, tokens exchanged",
    "expert": "own experts, all tokens",
    "inner": "inner dim split",
}


def report(plan: PlanData) -> str:
    """One screen: the totals, the regions with repeats folded, and the strategies of the costliest."""
    groups: dict[int, list[RegionEntry]] = defaultdict(list)
    for region in plan.regions:
        groups[region.like].append(region)
    sections = [
        _totals(plan),
        table(*comparison(plan)) if plan.baselines else (),
        _candidates(plan),
        _pipeline(plan),
        filter(None, [offload(plan)]),
        _collectives(plan),
        _regions(list(groups.values())),
        table(*experts(plan)) if plan.experts else (),
    ]
    if groups:
        main = max(groups.values(), key=lambda group: (len(group) > 1, len(group) * _flops(group[0].nodes)))
        sections += [_block(plan, main[0]), _notes(plan)]
    return "\n\n".join(filter(None, ("\n".join(map(printable, section)) for section in sections)))


def report_modules(plan: PlanData, pattern: str) -> str:
    """Every parameter and node whose name, or whose module's path, matches a shell-style pattern."""
    rows = [
        [name, str(entry), "", "", "", entry.layout, ""]
        for name, entry in sorted(plan.parameters.items())
        if matches(name, pattern)
    ]
    for region in plan.regions:
        for node, like in zip(region.nodes, plan.regions[region.like].nodes, strict=False):
            if not matches(node.name, pattern):
                continue
            sizes = [f"{node.flops:.2e}" if node.flops else "", show_bytes(node.bytes), show_seconds(node.seconds)]
            note = " ".join(filter(None, (node.line, "recomputed" if node.name in region.recompute else "")))
            rows.append([node.name, " ".join(node.results), *sizes, node.strategy, note])
            for other in like.alternatives[1:]:
                change = other.seconds - like.alternatives[0].seconds
                rows.append(
                    ["  alternative", "", "", "", f"{'-+'[change >= 0]}{show_seconds(abs(change))}", other.strategy, ""]
                )
    if not rows:
        raise UsageError(printable(f"no module of {plan.model.name} matches {pattern!r}"))
    lines = table(["name", "result", "FLOPs", "bytes", "time", "strategy", ""], rows)
    how = "An alternative's time is the change in the node's and its conversions', if all other nodes stay as they are."
    return "\n".join(map(printable, [*lines, "", how, LEGEND]))


def model_flops(plan: PlanData) -> float:
    """The FLOPs that MFU counts. Attention's backward computes its scores again, which is no work of the model's."""
    flops = sum(n.flops * (0.8 if "grad.attention" in n.name else 1) for region in plan.regions for n in region.nodes)
    return flops * sum(plan.pipeline.rows) / plan.pipeline.rows[0] if plan.pipeline else flops


def peak_flops(plan: PlanData) -> float:
    """The FLOP/s of all devices, which MFU is a share of. A CPU may be fastest in float32."""
    hardware = plan.hardware
    return math.prod(plan.mesh.shape) * (hardware.peak_flops or max(hardware.flops, hardware.float32_flops or 0))


def comparison(plan: PlanData) -> tuple[list[str], list[list[str]]]:
    """The header and rows of a table of the plan beside its baselines."""
    tokens, flops, peak = _tokens(plan), model_flops(plan), peak_flops(plan)

    def row(entry: BaselineEntry) -> list[str]:
        start, seconds = [entry.name, show_mesh(entry.mesh), entry.recompute], entry.step_time
        if seconds is None:
            return [*start, "does not fit", "", "", f"over {show_bytes(entry.peak_memory)}"]
        seconds = max(seconds, 1e-12)
        rates = [f"{tokens / seconds:,.0f}" if tokens else "-", f"{flops / (seconds * peak):.1%}"]
        return [*start, show_seconds(seconds), *rates, show_bytes(entry.peak_memory)]

    ours = BaselineEntry("this plan", plan.mesh.shape, plan.options.recompute, plan.step_time, plan.peak_memory)
    return ["Predicted", "mesh", "recompute", "time", "tokens/s", "MFU", "memory"], list(
        map(row, (ours, *plan.baselines))
    )


def candidates(entries: Sequence[CandidateEntry]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of a table of the search's candidates."""
    rows = []
    for entry in entries:
        time = show_seconds(entry.step_time) if entry.step_time is not None else ""
        memory = show_bytes(entry.peak_memory) if entry.peak_memory is not None else ""
        rows.append([str(entry), show_seconds(entry.estimate), time, memory, entry.outcome])
    return ["Candidate", "estimate", "time", "memory", ""], rows


def experts(plan: PlanData) -> tuple[list[str], list[list[str]]]:
    """The header and rows of a table of the layers of experts. Neighbours that are alike share a row."""
    rows = []
    for entry, run in groupby(plan.experts, lambda entry: replace(entry, name="")):
        first, *others = run
        ways = "; ".join(_WAYS.get(split or "", "whole") for split in entry.splits)
        rows.append([first.name, f"x{1 + len(others)}", str(entry.experts), ways, show_bytes(entry.bytes)])
    return ["Experts", "", "count", "along each axis", "all-to-all, each"], rows


def pipeline(plan: PlanData) -> str:
    """One sentence on the microbatches, or on why there are none."""
    if (entry := plan.pipeline) is None:
        return plan.unsplit and f"The batch is not split into microbatches: {plan.unsplit}."
    rows = " or ".join(map(str, dict.fromkeys(entry.rows)))
    stages = f" go through {plan.stages} stages under {entry.schedule}" if plan.stages > 1 else " take turns"
    passes = _PASSES[entry.passes] if plan.model.grad else ""
    return f"{plan.microbatches} microbatches of {rows} rows{stages}.{passes}"


def offload(plan: PlanData) -> str:
    if (entry := plan.offload) is None:
        return ""

    def share(names: Sequence[str]) -> str:
        own, total = (sum(plan.parameters[x].elements for x in each) for each in (names, plan.parameters))
        return f"{own / max(1, total):.0%}"

    parts = []
    if entry.optimizer and plan.model.grad:
        parts.append(f"{share(entry.optimizer)} of the optimizer's state")
    if entry.parameters:
        parts.append(f"{share(entry.parameters)} of the parameters")
    if entry.activations and plan.model.grad:
        parts.append(f"the activations of {len(entry.activations)} regions")
    place = "the folder" if plan.options.offload_to else "the host's memory"
    return f"Offloaded to {place}, {show_bytes(entry.host_memory)} for each device: {', '.join(parts) or 'nothing'}."


def stages(plan: PlanData) -> tuple[list[str], list[list[str]]]:
    """The header and rows of a table of a pipeline's stages."""
    entry = plan.pipeline
    assert entry is not None
    virtual_stages = [
        (at, [name for _, name in run])
        for at, run in groupby(zip(entry.spans, (x.name for x in plan.regions), strict=True), itemgetter(0))
    ]
    rows = []
    for stage, predicted in enumerate(entry.predicted):
        own = (
            " to ".join(dict.fromkeys((names[0], names[-1])))
            for at, names in virtual_stages
            if at % plan.stages == stage
        )
        count = sum(x.elements for name, x in plan.parameters.items() if entry.homes[name] == stage)
        busy = (sum(predicted.ends) - sum(predicted.starts)) / max(plan.step_time, 1e-12)
        rows.append([str(stage), "; ".join(own), f"{count:,}", f"{busy:.0%}", show_bytes(predicted.peak_memory)])
    return ["Stage", "regions", "parameters", "busy", "memory"], rows


def _candidates(plan: PlanData) -> Iterator[str]:
    if plan.candidates:
        yield from table(*candidates(plan.candidates[:CANDIDATES]))
    if others := len(plan.candidates[CANDIDATES:]):
        yield f"`plan.candidates` and the HTML page have {others} more."


def _pipeline(plan: PlanData) -> Iterator[str]:
    yield from filter(None, [pipeline(plan)])
    yield from table(*stages(plan)) if plan.stages > 1 else ()


def _tokens(plan: PlanData) -> int:
    """The size of the largest matrix of integers among the inputs."""
    matrices = (entry.shape for entry in plan.inputs.values() if len(entry.shape) == 2 and "int" in entry.dtype)
    return max(map(math.prod, matrices), default=0)


def gap(plan: PlanData) -> str:
    return f"Solver gap {plan.predicted.solver_gap:.1%}."


def heading(plan: PlanData) -> tuple[str, str]:
    count = sum(entry.elements for entry in plan.parameters.values())
    task = ", ".join(filter(None, ("training" if plan.model.grad else "inference", plan.model.autocast)))
    return (
        f"{plan.model.name}, {count:,} parameters, on {show_mesh(plan.mesh.shape)} x {plan.hardware.name}: {task}",
        "Inputs: " + (", ".join(f"{name} {entry}" for name, entry in sorted(plan.inputs.items())) or "none"),
    )


def _totals(plan: PlanData) -> Iterator[str]:
    predicted = plan.predicted
    yield from heading(plan)
    yield ""
    yield f"Predicted step time    {show_seconds(predicted.step_time)}. {gap(plan)}"
    yield "  " + ", ".join(f"{kind} {show_seconds(time)}" for kind, time in largest_first(predicted.time))
    if entry := plan.decode:
        prompt, cache = show_seconds(entry.prompt_time), show_bytes(entry.cache_bytes)
        yield f"  That is one token. The prompt takes {prompt}, and the cache {cache}."
    peak, cap = show_bytes(predicted.peak_memory), show_bytes(predicted.memory_cap)
    yield f"Predicted peak memory  {peak} per device, cap {cap}"
    yield "  " + ", ".join(f"{kind} {show_bytes(size)}" for kind, size in largest_first(predicted.memory))


def _collectives(plan: PlanData) -> Iterator[str]:
    rows = [
        [entry.kind, str(entry.axis), str(entry.count), show_bytes(entry.bytes), show_seconds(entry.seconds)]
        for entry in plan.predicted.collectives
    ]
    return table(["Collective", "axis", "calls", "sent", "time"], rows) if rows else iter(["No collectives."])


def _regions(groups: Sequence[Sequence[RegionEntry]]) -> Iterator[str]:
    rows = []
    for group in groups:
        ways = Counter(_recomputed(region) for region in group)
        for index, (way, count) in enumerate(ways.items()):
            start = ["", ""] if index else [group[0].name, f"x{len(group)}"]
            rows.append([*start, f"in {count}: {way}" if len(ways) > 1 else way])
        loops = Counter(_loop(chunk, region) for region in group for chunk in region.chunks)
        rows += [["", "", f"in {count}: {loop}" if len(group) > 1 else loop] for loop, count in loops.items()]
    return table(["Region", "", "recomputed, and chunked"], rows)


def _recomputed(region: RegionEntry) -> str:
    again = [node for node in region.nodes if node.name in region.recompute]
    heavy = [_short(node.name, region) for node in again if node.flops]
    if len(heavy) > 3:
        heavy = [f"{len(heavy)} of {sum(node.flops > 0 and ':grad.' not in node.name for node in region.nodes)} heavy"]
    if light := sum(not node.flops for node in again):
        heavy.append(f"{light} light operators")
    return ", ".join(heavy) or "nothing"


def _loop(chunk: ChunkEntry, region: RegionEntry) -> str:
    nodes = [node for node in region.nodes if node.name in chunk.splits]
    main = max(nodes, key=lambda node: (node.flops, node.bytes), default=None)
    around = f" around {_short(main.name, region)}, by {chunk.splits[main.name]}" if main else ""
    chunks = f"{chunk.count} staggered chunks" if chunk.staggered else f"{chunk.count} chunks"
    return f"{'backward' if chunk.backward else 'forward'} runs {len(nodes)} operators in {chunks}{around}"


def _block(plan: PlanData, region: RegionEntry) -> Iterator[str]:
    """One row for each forward matmul, convolution or attention, beside its module's weight and its gradients."""
    heavy = [node for node in region.nodes if node.flops]
    rows = []
    for node in (node for node in heavy if ":grad." not in node.name):
        module = node.name.partition(":")[0]
        weight = plan.parameters.get(f"{module}.weight")
        splits = (_splits(other) for other in heavy if other.name.startswith(f"{module}:grad."))
        rows.append(
            [
                _short(node.name, region),
                weight.layout if weight else "",
                _splits(node),
                node.strategy,
                "; ".join(splits),
            ]
        )
    if rows:
        yield from table([region.name, "weight", "split by", "strategy", "backward by"], rows)
    layouts = Counter(entry.layout for entry in plan.parameters.values())
    yield "Parameters: " + (", ".join(f"{count} as {layout}" for layout, count in largest_first(layouts)) or "none")
    yield LEGEND


def _notes(plan: PlanData) -> Iterator[str]:
    if nests := [f"{region.replay + 1} from {region.name}" for region in plan.regions if region.replay]:
        yield "Nested runs of regions, which keep only their first input: " + ", ".join(nests)
    if plan.options.compress:
        axes = ", ".join(str(axis + (plan.stages > 1)) for axis in plan.compressed)
        yield (
            f"Gradients travel as {plan.options.compress} along axis {axes}."
            if axes
            else "No link gains from compression."
        )
    if plan.overlap and plan.predicted.collectives:
        yield "Gathers of parameters and reductions of gradients overlap with compute."
    for entry in plan.plain:
        how, share = "split" if entry.is_split else "whole on every device", entry.seconds / max(plan.step_time, 1e-12)
        cost = f"{show_seconds(entry.seconds)}, {share:.0%} of the step"
        yield f"In plain PyTorch, {how}: {entry.name} x{entry.calls} ({cost}), as {entry.reason}."
    for title, counts in (("Decomposed", plan.decomposed), ("Replicated for want of a rule", plan.replicated)):
        if counts:
            yield f"{title}: " + ", ".join(f"{name} x{count}" for name, count in sorted(counts.items()))


def _flops(nodes: Sequence[NodeEntry]) -> int:
    return sum(node.flops for node in nodes)


def _splits(node: NodeEntry) -> str:
    return ",".join(split or "-" for split in node.splits)


def _short(name: str, region: RegionEntry) -> str:
    return name.removeprefix(region.name).lstrip(".:")


def largest_first(amounts: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(((kind, amount) for kind, amount in amounts.items() if amount), key=lambda pair: (-pair[1], pair[0]))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(len(row[column]) for row in (header, *rows)) for column in range(len(header))]
    for index, row in enumerate((header, *rows)):
        cells = [f"{'  ' if index else ''}{row[0]}".ljust(widths[0] + 2), *map(str.ljust, row[1:], widths[1:])]
        yield "  ".join(cells).rstrip()


def printable(line: str) -> str:
    """Names come from the model, and must not be able to steer a terminal or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
