"""A plan as one HTML page with no script and no other file. All text passes through ElementTree, which escapes it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, tostring

from autopar.ir.plan import PlanData, RegionEntry
from autopar.ir.units import show_bytes, show_seconds
from autopar.report import text as report

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1d2430; max-width: 1040px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 15px; margin: 22px 0 6px } p { margin: 4px 0; color: #566070 }
table { border-collapse: collapse } th { text-align: left; color: #566070; font-weight: 500 }
td, th { padding: 2px 16px 2px 0; overflow-wrap: anywhere } tbody tr { border-top: 1px solid #e6e9ee }
section { display: grid; grid-template-columns: 1fr 1fr; gap: 0 32px } svg { width: 100% } text { font-size: 12px }
details { margin-left: 16px } summary { cursor: pointer; overflow-wrap: anywhere }
details table { margin: 2px 0 6px 16px }
.bar { height: 12px; background: #3b74c4 } .wide { width: 45% }
.predicted { height: 14px; background: #c9dbf3 } .measured { height: 6px; margin: -10px 0 4px; background: #1d2430 }
.tag { font-size: 12px; margin-left: 8px; padding: 0 6px; border-radius: 8px; background: #e6e9ee }
.recomputed { background: #fde3bd } .chunked { background: #cdeedd }
.weights { fill: #63b58a } .once { fill: #566070 } .bubble { fill: #f1f3f6 }
.forward { fill: #8fb4e6 } .backward { fill: #3b74c4 } .optimizer { fill: #566070 }
"""


def page(
    plan: PlanData,
    measured: Sequence[Sequence[str]] = (),
    regions: Sequence[tuple[str, float, float]] = (),
    advice: Sequence[str] = (),
) -> str:
    """The page. A run adds rows of `measured` beside predicted figures, its `regions`' two times, and `advice`."""
    title, inputs = report.heading(plan)
    predicted = plan.predicted
    totals = f"Predicted: {show_seconds(plan.step_time)} a step, {show_bytes(plan.peak_memory)} on each device."
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("p", f"{inputs}. {totals} {report.gap(plan)}"),
        *((_tag("h2", "The run"), _table(["", "measured", "predicted"], measured)) if measured else ()),
        *(_tag("p", sentence) for sentence in advice),
        *((_tag("h2", "Time by region, measured over predicted"), _overlaid(regions)) if regions else ()),
        *((_tag("h2", "Beside hand-written layouts"), _table(*report.comparison(plan))) if plan.baselines else ()),
        *((_tag("h2", "The search"), _candidates(plan)) if plan.candidates else ()),
        *((_tag("h2", "Experts"), _table(*report.experts(plan))) if plan.experts else ()),
        *((_tag("h2", "Microbatches"), _tag("p", sentence)) if (sentence := report.pipeline(plan)) else ()),
        *((_table(*report.stages(plan)), _timeline(plan)) if plan.stages > 1 else ()),
        *((_tag("h2", "Offload"), _tag("p", report.offload(plan))) if plan.offload else ()),
        _tag("h2", "Memory over the step"),
        _memory(plan),
        _tag(
            "section",
            _tag("div", _tag("h2", "Time by kind"), _bars(predicted.time, show_seconds)),
            _tag("div", _tag("h2", "Memory at the peak"), _bars(predicted.memory, show_bytes)),
        ),
        _tag("h2", "The model"),
        _tag("p", report.LEGEND),
        *_Tree(plan).children(""),
    )
    head = _tag("head", _tag("meta", charset="utf-8"), _tag("title", title), _tag("style", _STYLE))
    return f"<!doctype html>\n{tostring(_tag('html', head, body, lang='en'), encoding='unicode', method='html')}\n"


def _tag(name: str, *children: Element | str, **attributes: Any) -> Element:
    """Text comes before the elements. `kind` stands for `class`."""
    element = Element(
        name, {"class" if key == "kind" else key.replace("_", "-"): str(v) for key, v in attributes.items()}
    )
    text = "".join(child for child in children if isinstance(child, str))
    element.text = text if name == "style" else report.printable(text)
    element.extend(child for child in children if not isinstance(child, str))
    return element


def _table(header: Sequence[str], rows: Iterable[Sequence[str | Element]]) -> Element:
    head = _tag("thead", _tag("tr", *(_tag("th", cell) for cell in header)))
    return _tag("table", head, _tag("tbody", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)))


def _bars(amounts: Mapping[str, float], show: Any) -> Element:
    ranked = report.largest_first(amounts)
    bars = (
        [kind, show(x), _tag("div", kind="bar", style=f"width: {220 * x / ranked[0][1]:.0f}px")] for kind, x in ranked
    )
    return _table([], bars)


def _overlaid(regions: Sequence[tuple[str, float, float]]) -> Element:
    scale, rows = 400 / max(1e-12, *(max(times) for _, *times in regions)), list[list[str | Element]]()
    for name, measured, predicted in regions:
        wide = _tag("div", kind="predicted", style=f"width: {scale * predicted:.0f}px")
        narrow = _tag("div", kind="measured", style=f"width: {scale * measured:.0f}px")
        rows.append([name, show_seconds(measured), show_seconds(predicted), _tag("div", wide, narrow)])
    return _table(["", "measured", "predicted", ""], rows)


def _candidates(plan: PlanData) -> Element:
    summary = _tag("summary", f"{len(plan.candidates)} candidates, of which it chose: {plan.candidates[0]}")
    return _tag("details", summary, _table(*report.candidates(plan.candidates)))


def _memory(plan: PlanData) -> Element:
    """One bar for each phase's peak. A cap far above them all is named, and not drawn to scale."""
    peaks, cap, names = plan.predicted.stage_peaks, plan.predicted.memory_cap, [r.name for r in plan.regions]
    phases = [*((n, "forward") for n in names), *((n, "backward") for n in reversed(names)), ("the step", "optimizer")]
    top = max(1, plan.peak_memory, min(cap, 3 * plan.peak_memory))
    width, shapes = 1000 / len(phases), []
    for index, ((name, kind), peak) in enumerate(zip(phases, peaks, strict=False)):
        height, label = 150 * peak / top, _tag("title", f"{name}, {kind}: {show_bytes(peak)}")
        place = {"x": f"{index * width:.1f}", "y": f"{170 - height:.1f}", "width": f"{0.9 * width:.1f}"}
        shapes.append(_tag("rect", label, kind=kind, height=f"{height:.1f}", **place))
    level = 170 - 150 * min(cap, top) / top
    shapes.append(_tag("line", x1=0, x2=1000, y1=level, y2=level, stroke="#c43b3b", stroke_dasharray="6 4"))
    note = " (off the scale)" if cap > top else ""
    shapes.append(_tag("text", f"cap {show_bytes(cap)}{note}", y=level - 6, fill="#c43b3b"))
    labels = (("forward", 250, "middle"), ("backward", 750, "middle"), ("optimizer", 1000, "end"))
    shapes += [_tag("text", text, x=x, y=186, text_anchor=anchor) for text, x, anchor in labels]
    return _tag("svg", *shapes, viewBox="0 0 1000 192", role="img")


def _timeline(plan: PlanData) -> Element:
    """One lane for each stage. What shows of the lane's own colour is a bubble."""
    assert plan.pipeline is not None
    kinds, scale, shapes = {"F": "forward", "B": "backward", "W": "weights"}, 940 / max(plan.step_time, 1e-12), []
    for stage, entry in enumerate(plan.pipeline.predicted):
        lane = {"y": 22 * stage, "height": 18}
        shapes += [
            _tag("text", f"stage {stage}", y=22 * stage + 13),
            _tag("rect", kind="bubble", x=60, width=940, **lane),
        ]
        for work, start, end in zip(entry.work, entry.starts, entry.ends, strict=False):
            place = {"x": f"{60 + start * scale:.2f}", "width": f"{0.96 * (end - start) * scale:.2f}"}
            shapes.append(_tag("rect", kind=kinds.get(work, "once"), **place, **lane))
    legend = {
        "forward": "forward",
        "backward": "backward",
        "weights": "weights' gradients",
        "once": "once a step",
        "bubble": "bubble",
    }
    for index, (kind, text) in enumerate(legend.items()):
        x, y = 60 + 150 * index, 22 * plan.stages + 4
        shapes += [_tag("rect", kind=kind, x=x, y=y, width=12, height=12), _tag("text", text, x=x + 16, y=y + 10)]
    return _tag("svg", *shapes, viewBox=f"0 0 1000 {22 * plan.stages + 20}", role="img")


class _Tree:
    """The modules. Of neighbouring blocks that are planned alike, only the first is shown."""

    def __init__(self, plan: PlanData) -> None:
        self._regions = {region.name: region for region in plan.regions}
        self._rows: dict[str, list[list[str | Element]]] = defaultdict(list)
        self._tags: dict[str, dict[str, None]] = defaultdict(dict)
        self._below: dict[str, dict[str, None]] = defaultdict(dict)
        for region in plan.regions:
            looped = {name: chunk.count for chunk in region.chunks for name in chunk.splits}
            for name in region.parameters:
                entry, (path, _, short) = plan.parameters[name], name.rpartition(".")
                self._add(path, [short, str(entry), entry.layout, ""], [f"{short} {entry.layout}"], [])
            for node in region.nodes:
                marks = [
                    mark
                    for mark, names in (("recomputed", region.recompute), ("chunked", looped))
                    if node.name in names
                ]
                path, _, short = node.name.rpartition(":")
                self._add(path, [short, " ".join(node.results), node.strategy, _tag("span", *_marks(marks))], [], marks)

    def children(self, path: str, depth: int = 0) -> list[Element]:
        runs: list[list[str]] = []
        for child in self._below[path]:
            is_like = runs and (key := self._kind(child)) is not None and key == self._kind(runs[-1][0])
            runs[-1].append(child) if is_like else runs.append([child])
        found = []
        for index, (first, *rest) in enumerate(runs):
            name = first.rpartition(".")[2] + (f" to {rest[-1].rpartition('.')[2]}" if rest else "")
            is_open = bool(self._below[first]) and depth < 4 and not (index and first in self._regions)
            summary = _tag("summary", name, *_marks(self._tags[first]))
            found.append(_tag("details", summary, *self.children(first, depth + 1), **{"open": ""} if is_open else {}))
        if rows := self._rows[path]:
            table = _table(["", "type", "layout", ""], rows)
            found.append(_tag("details", _tag("summary", "its own operators"), table) if found else table)
        return found

    def _add(self, path: str, row: list[str | Element], own: Sequence[str], inherited: Sequence[str]) -> None:
        self._rows[path].append(row)
        self._tags[path].update(dict.fromkeys(own))
        while path:
            self._tags[path].update(dict.fromkeys(inherited))
            self._below[parent := path.rpartition(".")[0]][path] = None
            path = parent

    def _kind(self, path: str) -> object:
        region: RegionEntry | None = self._regions.get(path)
        return region and (region.like, [name.removeprefix(path) for name in region.recompute], len(region.chunks))


def _marks(tags: Iterable[str]) -> list[Element]:
    return [_tag("span", tag, kind=f"tag {tag}" if tag in ("recomputed", "chunked") else "tag") for tag in tags]
