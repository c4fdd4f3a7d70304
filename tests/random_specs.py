"""Random well-typed specs. Each choice lists its simplest outcome first, which is where Hypothesis shrinks to."""

WIDTHS = [1, 2, 3, 8, 17, 20, 37]
BOUNDED = ["tanh", "sigmoid", "hard_sigmoid"]
UNARY = [*BOUNDED, "relu", "abs", "softplus", "logsigmoid", "silu", "gelu", "elu", "identity"]


def chance(rng, percent):
    """From an integer, because Hypothesis draws floats far from evenly."""
    return rng.randrange(100) >= 100 - percent


class CellWriter:
    """Writes a well-typed cell whose values stay bounded, so that one tolerance suits all."""

    def __init__(self, rng, features, widths, is_first):
        self.rng, self.lines, self.widths, self.is_first = rng, [], widths, is_first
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
        return self.rng.choice(self.values[-3:] if chance(self.rng, 50) else self.values)

    def of_width(self, width):
        fitting = [name for name, size in self.values if size == width]
        if fitting and not chance(self.rng, 25):
            return self.rng.choice(fitting[-3:])
        operands = ", ".join(self.any()[0] for _ in range(self.rng.randint(1, 3)))
        return self.define(
            f"linear({operands}, num_units = {width}, bias = {self.rng.choice(['true', 'false'])})", width
        )

    def statement(self):
        rng, (name, width) = self.rng, self.any()
        match rng.randrange(14):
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
                self.define(f"[{name}, {self.param(size) if chance(rng, 20) else other}]", width + size)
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
                norm = f"{rng.choice(['layer_norm', 'rms_norm'])}({name}, epsilon = 0.1)"
                # Alone, one unit's layer norm has a gradient of exactly 0, beside which any rounding is large.
                self.define(norm if width > 1 else f"{name} + {norm}", width)
            case 11:
                heads = rng.choice([n for n in (1, 2, 4, 17) if width % n == 0][-2:])
                self.define(f"linear({name}, {self.of_width(width)}, num_units = {width}, heads = {heads})", width)
            case 12 if self.is_first:  # NaN at 0, which is what a cell sees at padding, and here nowhere else
                self.define("tanh(x * log(x * x))", self.values[0][1])
            case _:
                self.of_width(rng.choice(self.widths))

    def split(self, whole, sizes):
        names = [f"s{len(self.lines)}_{n}" for n in range(len(sizes))]
        self.lines.append(f"{', '.join(names)} = split({whole}, {', '.join(map(str, sizes))})")
        self.values += zip(names, sizes, strict=True)

    def cell(self, name, output_width):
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
        output = self.of_width(output_width) if output_width else self.any()[0]
        self.output_width = dict(self.values)[output]
        return "\n".join([f"cell {name} {{", *self.lines, f"output {output}", "}"])


class HeadedWriter(CellWriter):
    """No head of its state needs another."""

    def __init__(self, rng, features, widths, is_first):
        self.heads = rng.choice([2, 3, 4])
        super().__init__(rng, features, [self.heads * width for width in widths], is_first)
        self.define(f"linear(x, num_units = {self.widths[0]})", self.widths[0])
        del self.values[0]

    def of_width(self, width):
        operands = ", ".join(self.any()[0] for _ in range(self.rng.randint(1, 2)))
        return self.define(f"linear({operands}, num_units = {width}, heads = {self.heads})", width)

    def statement(self):
        name, width = self.any()
        others = ["{}", self.param(width), self.param(1), "linear(x, num_units = 1)"]
        self.define(f"{name} * sigmoid({self.rng.choice(others).format(self.of_width(width))})", width)


class ModelWriter:
    """Each method gives some layers and their output width."""

    def __init__(self, rng):
        self.rng, self.cells, self.widths = rng, [], [rng.choice(WIDTHS), rng.choice(WIDTHS[1:])]

    def cell(self, features, width=None):
        kind = HeadedWriter if width is None and chance(self.rng, 12) else CellWriter
        writer, name = kind(self.rng, features, self.widths, not self.cells), f"c{len(self.cells)}"
        self.cells.append(writer.cell(name, width))
        return name, writer.output_width

    def layer(self, features, width=None, depth=0):
        match self.rng.randrange(12 if depth < 2 else 1):
            case 5:
                text, width = self.layer(features, width, depth + 1)
                return f"reverse {{ {text} }}", width
            case 6 if width is None:
                text, width = self.layer(features, None, depth + 1)
                return f"bidirectional {{ {text} }}", 2 * width
            case 7:
                forward, width = self.cell(features, width)
                sides = f"forward {{ {forward} }} backward {{ {self.cell(features, width)[0]} }}"
                return f"bidirectional(merge = sum) {{ {sides} }}", width
            case 8 if width in (None, features):
                return f"residual {{ {self.layer(features, features, depth + 1)[0]} }}", features
            case 9:
                low, middle = self.layer(features, None, depth + 1)
                high, width = self.cell(middle, width)
                return f"stack {{ {low} {high} }}", width
            case 10:
                text, width = self.cell(3, width)
                return f"dense(3, tanh) {text}", width
        return self.cell(features, width)


def random_spec(rng):
    writer, features = ModelWriter(rng), rng.randint(1, 5)
    body = f"input {features} {'time_major' * chance(rng, 30)} {writer.layer(features)[0]}"
    return "\n".join([*writer.cells, f"model M {{ {body} {rng.choice(['', '', '', 'last', 'softmax'])} }}"])
