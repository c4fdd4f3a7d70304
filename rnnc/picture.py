"""A network as SVG: its layers on the left, and each cell's step on the right, phase by phase."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from rnnc.ir import network as ir
from rnnc.ir.graph import Node, walk
from rnnc.ir.source import printable
from rnnc.passes import Variant, lower
from rnnc.passes.split_gates import COLLECTIVES, Unplannable, split_gates

_CHARACTER, _LINE, _PAD, _GAP = 7.3, 17, 9, 26
_PLAIN, _RECURRENT, _EXCHANGE = "#f1f3f5", "#d0ebff", "#ffe8cc"
_STROKE = {"stroke": "#495057", "stroke-width": "1"}


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}).text = text


def _box(svg: Element, x: float, y: float, width: float, lines: list[str], fill: str) -> float:
    """The first line is the heading. Returns where the box ends."""
    height = len(lines) * _LINE + _PAD
    _add(svg, "rect", x=x, y=y, width=width, height=height, rx=5, fill=fill, **_STROKE)
    for number, line in enumerate(lines):
        _add(
            svg,
            "text",
            printable(line),
            x=x + _PAD,
            y=y + (number + 1) * _LINE,
            font_weight="normal" if number else "bold",
        )
    return y + height


def _width(texts: Iterable[list[str]]) -> float:
    return (
        max(len(line) + sum(ord(c) > 0x2E80 for c in line) for lines in texts for line in lines) * _CHARACTER + 2 * _PAD
    )


def _caption(layer: ir.Layer) -> list[str]:
    if isinstance(layer, ir.Scan):
        return [layer.cell.call + ", backward" * layer.backward, f"{layer.path}: {layer.width} out"]
    size = "token ids" if isinstance(layer, ir.Input) and layer.ids else f"{layer.width} out"
    return [type(layer).__name__.lower(), f"{layer.path}: {size}" if isinstance(layer, ir.Weighted) else size]


def _draw_layers(svg: Element, network: ir.Network) -> tuple[float, float]:
    layers, depth = (network.input, *network.layers), dict[ir.Layer, int]()
    rows: dict[int, list[ir.Layer]] = {}
    for layer in layers:
        depth[layer] = max((depth[source] + 1 for source in layer.sources), default=0)
        rows.setdefault(depth[layer], []).append(layer)
    width, height = _width(map(_caption, layers)), 2 * _LINE + _PAD
    total = max(map(len, rows.values())) * (width + _GAP)
    places = {
        layer: (_GAP + (total - len(row) * (width + _GAP)) / 2 + n * (width + _GAP), _GAP + level * (height + _GAP))
        for level, row in rows.items()
        for n, layer in enumerate(row)
    }
    for layer, (x, y) in places.items():
        for source in layer.sources:
            (left, top), skips = places[source], depth[layer] - depth[source] > 1
            bend = f"C {left - width / 4} {top + height} {x - width / 4} {y}" if skips else "L"
            _add(
                svg, "path", d=f"M {left + width / 2} {top + height} {bend} {x + width / 2} {y}", fill="none", **_STROKE
            )
    for layer, (x, y) in places.items():
        _box(svg, x, y, width, _caption(layer), _RECURRENT if isinstance(layer, ir.Scan) else _PLAIN)
    return total + _GAP, _GAP + len(rows) * (height + _GAP)


def _statements(nodes: Iterable[Node]) -> list[str]:
    spans = {node.span for node in nodes if node.span}
    return [span.text for span in sorted(spans, key=lambda span: span.start)]


def _phases(cell: ir.Cell) -> list[tuple[list[str], str]]:
    program, _ = lower(cell.step, Variant())
    try:
        loop = split_gates(program.loop)
    except Unplannable:
        return [([cell.call, *_statements(walk(cell.step.roots))], _RECURRENT)]

    def outside(heading: str, nodes: Iterable[Node]) -> list[tuple[list[str], str]]:
        products = [
            f"product {n.args[0].type.width} -> {n.type.width}" for n in nodes if n.op == "matmul" and n.type.per_row
        ]
        return [([heading, *products], _PLAIN)] if products else []

    boxes, done = outside("before the loop, for all steps at once", program.before), set[Node]()
    for number, phase in enumerate([*loop.phases, []], 1):
        nodes = walk(phase or loop.nodes, done.__contains__)
        if statements := _statements(
            node for node in nodes if node not in done and node.op not in (*COLLECTIVES, "gate")
        ):
            boxes.append((["each unit by itself", *statements], _RECURRENT))
        done.update(nodes)
        shapes = [
            f"product {len(n.args) * n.args[0].type.width} -> {n.attrs[0].gates} x {n.type.width}"
            if n.op == "product"
            else n.op
            for n in phase
        ]
        boxes += [([f"phase {number}: all units together", *dict.fromkeys(shapes)], _EXCHANGE)] if phase else []
    return boxes + outside("after the loop, for all steps at once", program.after)


def draw(network: ir.Network) -> str:
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12"})
    _add(svg, "rect", width="100%", height="100%", fill="white")
    left, bottom = _draw_layers(svg, network)
    for cell in {scan.cell.name: scan.cell for scan in reversed(network.scans)}.values():
        boxes, y = _phases(cell), float(_GAP + _LINE)
        width = _width([[cell.call], *(lines for lines, _ in boxes)])
        _add(svg, "text", printable(cell.call), x=left + _GAP, y=_GAP + _PAD, font_weight="bold")
        for lines, fill in boxes:
            y = _box(svg, left + _GAP, y, width, lines, fill) + _PAD
        left, bottom = left + width + _GAP, max(bottom, y + _GAP)
    svg.attrib |= {"width": f"{left + _GAP:.0f}", "height": f"{bottom:.0f}"}
    return tostring(svg, encoding="unicode") + "\n"
