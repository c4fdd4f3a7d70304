"""Random cells, on every backend, against a float64 reading of the IR before any pass."""

import os
import random

import pytest
import torch
from reference import run_scan
from support import assert_near, gradients, leaves, random_state, to_exact

from rnnc.passes import plan

PROGRAMS = range(int(os.environ.get("RNNC_FIRST_PROGRAM", 0)), int(os.environ.get("RNNC_PROGRAMS", 24)))
BOUNDED = ["tanh", "sigmoid", "hard_sigmoid"]
UNARY = [*BOUNDED, "relu", "abs", "softplus", "logsigmoid", "silu", "gelu", "elu", "identity"]


class CellWriter:
    """Writes a well-typed cell whose values stay bounded, so that one tolerance suits all."""

    def __init__(self, rng, features, widths):
        self.rng, self.lines, self.widths = rng, [], widths
        self.values = [("x", features)]

    def define(self, text, width):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.values.append((name, width))
        return name

    def param(self, *shape):
        name = f"p{len(self.lines)}"
        self.lines.append(f"param {name}: {list(shape)} = {'uniform(1)' if len(shape) == 1 else 'glorot_uniform'}")
        return name

    def any(self):
        return self.rng.choice(self.values[-3:] if self.rng.random() < 0.5 else self.values)

    def of_width(self, width):
        fitting = [name for name, size in self.values if size == width]
        if fitting and self.rng.random() < 0.75:
            return self.rng.choice(fitting[-3:])
        operands = ", ".join(self.any()[0] for _ in range(self.rng.randint(1, 3)))
        return self.define(
            f"linear({operands}, num_units = {width}, bias = {self.rng.choice(['true', 'false'])})", width
        )

    def statement(self):
        rng, (name, width) = self.rng, self.any()
        match rng.randrange(13):
            case 0:
                self.define(f"{rng.choice(UNARY)}({name})", width)
            case 1:
                self.define(f"{name} {rng.choice('+-*')} tanh({self.of_width(width)})", width)
            case 2:
                self.define(f"{rng.choice(['min', 'max'])}({name}, {self.of_width(width)})", width)
            case 3:
                self.define(
                    f"{name} {rng.choice('+*')} {rng.choice(BOUNDED)}({self.param(rng.choice([width, 1]))})", width
                )
            case 4:
                gates, size = rng.randint(2, 5), rng.choice(self.widths)
                self.split(self.of_width(gates * size), [size] * gates)
            case 5 if width > 1:
                cut = rng.randint(1, width - 1)
                self.split(name, [cut, width - cut])
            case 6:
                other, size = self.any()
                self.define(f"[{name}, {other if rng.random() < 0.8 else self.param(size)}]", width + size)
            case 7:
                self.define(f"{name} * sigmoid({self.of_width(1)})", width)
            case 8:
                form = rng.choice(
                    ["log(1 + {0} * {0})", "{0} / sqrt(2 + {0} * {0})", "exp(-abs({0}))", "clip({0}, -0.3, 0.4)"]
                )
                self.define(form.format(name), width)
            case 9:
                matrix = self.param(width, size := rng.choice(self.widths))
                self.define(f"{name} @ {matrix} - tanh({self.of_width(width)} @ (0.5 * {matrix}))", size)
                self.define(f"tanh({self.of_width(size)} @ transpose({matrix}))", width)
            case 10:
                self.define(f"{rng.choice(['layer_norm', 'rms_norm'])}({name}, epsilon = 0.1)", width)
            case 11:
                heads = rng.choice([n for n in (1, 2, 4, 17) if width % n == 0][-2:])
                self.define(f"linear({name}, {self.of_width(width)}, num_units = {width}, heads = {heads})", width)
            case _:
                self.of_width(rng.choice(self.widths))

    def split(self, whole, sizes):
        names = [f"s{len(self.lines)}_{n}" for n in range(len(sizes))]
        self.lines.append(f"{', '.join(names)} = split({whole}, {', '.join(map(str, sizes))})")
        self.values += zip(names, sizes, strict=True)

    def cell(self, name):
        states = [(f"h{n}", self.rng.choice(self.widths)) for n in range(self.rng.randint(1, 3))]
        self.lines += [f"state {state}: {width}" for state, width in states]
        self.values += states
        for _ in range(self.rng.randint(1, 9)):
            self.statement()
        for state, width in states:
            form = self.rng.choice(
                ["tanh({})", "tanh({})", "0.5 * {1} + sigmoid({0})", "{1}", "0.25"][: self.rng.choice([3, 3, 5])]
            )
            self.lines.append(f"{state}' = {form.format(self.of_width(width), state)}")
            self.values.append((f"{state}'", width))
        return "\n".join([f"cell {name} {{", *self.lines, f"output {self.any()[0]}", "}"])


def random_spec(rng):
    features, widths = rng.randint(1, 5), rng.sample([1, 2, 3, 8, 17, 20, 37], 2)
    cells = [CellWriter(rng, features, widths).cell(name) for name in "ab"]
    body = rng.choice(
        ["a", "a", "reverse { a }", "bidirectional { a }", "bidirectional { forward { a } backward { b } }"]
    )
    time_major = rng.random() < 0.3
    return (
        "\n".join([*cells, f"model M {{ input {features} {'time_major' * time_major} {body} }}"]),
        features,
        time_major,
    )


@pytest.mark.filterwarnings("ignore:rnnc runs a layer")
@pytest.mark.parametrize("seed", PROGRAMS)
def test_values_and_gradients(seed, backend, tight_device, persistent, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    spec, features, time_major = random_spec(rng)
    print(spec)
    tight_device(rng.choice([227, 24, 16]) * 1024, processors=rng.choice([4, 6]))
    if rng.random() < 0.6:  # make the planner prefer to share these narrow cells among programs
        monkeypatch.setattr(plan, "_PER_PART", -1)
    model, batch, length = backend.compile(spec), rng.choice([1, 2, 5]), rng.randint(1, 4)
    live = torch.rand(batch, length) < 0.7 if rng.random() < 0.5 else None
    reset = torch.rand(batch, length) < 0.3 if rng.random() < 0.3 else None
    all_states = rng.random() < 0.3
    x = torch.randn(length, batch, 2 * features).transpose(0, 1)[..., ::2]
    x = (x if live is None else x.masked_fill(~live[..., None], torch.nan)).to(backend.device).requires_grad_()
    state = random_state(model, batch)

    def laid_out(tensor):
        return tensor.transpose(0, 1) if time_major and tensor is not None else tensor

    def call():
        y, final = model(laid_out(x), None, state, mask=laid_out(live), reset=laid_out(reset), all_states=all_states)
        return [*map(laid_out, leaves(y)), *(laid_out(leaf) if all_states else leaf for leaf in leaves(final))]

    weights = {name: to_exact(value) for name, value in model.named_parameters()}
    exact_x, exact_state = to_exact(x), leaves(to_exact(state))
    all_true, remaining, outputs, states = torch.ones(batch, length, dtype=torch.bool), iter(exact_state), [], []
    for scan in model._flow.network.scans:
        initial = [next(remaining) for _ in scan.cell.step.states]
        flags = all_true if live is None else live, ~all_true if reset is None else reset
        y, final, history = run_scan(scan, weights, exact_x, initial, *flags)
        outputs.append(y)
        states += history if all_states else final

    want = [y + 0 * exact_state[0].sum() for y in (*outputs, *states)]
    with torch.no_grad():
        assert_near(call(), want, 2e-5)
    got = call()
    assert_near(got, want, 2e-5)
    print(model.explain(laid_out(x), mask=laid_out(live), reset=laid_out(reset)))
    exact = gradients(want, [exact_x, exact_state, list(weights.values())])
    assert_near(gradients(got, [x, state, list(model.parameters())]), exact, 2e-4)
