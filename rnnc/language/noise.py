"""A cell's dropout and zoneout. Their masks enter as sequences, so kernels draw no random numbers."""

from collections.abc import Callable

from rnnc.errors import suggest
from rnnc.ir.graph import Graph, Node, Type
from rnnc.ir.network import Noise
from rnnc.ir.step import noise_key
from rnnc.language import syntax
from rnnc.language.diagnostics import mistake
from rnnc.language.expressions import Scope, as_rows, bind_arguments, describe


class Noises:
    def __init__(self, scope: Scope, graph: Graph) -> None:
        self.scope, self.graph = scope, graph
        self.declared: list[Noise] = []
        self.functions: dict[str, Callable[[syntax.Call], Node]] = {"dropout": self._dropout, "zoneout": self._zoneout}

    def _dropout(self, call: syntax.Call) -> Node:
        options = bind_arguments(call, ["v", "p", "per"], optional=["per"])
        v, p = self._rows(options["v"]), self.scope.chance(options["p"])
        keep = self._keep(v, p, options.get("per"))
        return keep.select(v * (1 / (1 - p) if p < 1 else 0), 0).apply("noisy", v) if keep else v

    def _zoneout(self, call: syntax.Call) -> Node:
        options = bind_arguments(call, ["old", "new", "p", "per"], optional=["per"])
        old, new, p = self._rows(options["old"]), self._rows(options["new"]), self.scope.chance(options["p"])
        if old.type != new.type:
            message = f"the old value is {describe(old)}, but the new one is {describe(new)}"
            raise mistake("shape-mismatch", message, call.span, "write `zoneout(h, new_h, p)`")
        keep = self._keep(new, p, options.get("per"))
        return keep.select(new, old).apply("noisy", p * old + (1 - p) * new) if keep else new

    def _rows(self, expression: syntax.Expression) -> Node:
        return as_rows(self.scope.evaluate(expression), expression.span, self.graph)

    def _keep(self, value: Node, p: float, per: syntax.Expression | None) -> Node | None:
        if per and per.span.text not in ("step", "sequence"):
            help = suggest(per.span.text, ["step", "sequence"])
            raise mistake("argument", f"a mask cannot be drawn per `{per.span.text}`", per.span, help)
        if p == 0:
            return None
        self.declared.append(Noise(value.type.width, p, per_sequence=per is not None and per.span.text == "sequence"))
        type = Type(value.type.shape, per_row=True, boolean=True)
        return self.graph.leaf("sequence", noise_key(len(self.declared) - 1), type, "keep")
