"""What the CPU and GPU benchmarks both time: calls in the spec language, with {} for the width."""

_NAMES = ["layer_norm_lstm", "layer_norm_gru", "indrnn", "sru", "min_gru", "min_lstm", "mgu"]
_OPTIONS = ["", ", use_peepholes = true", ", activation = relu", ", recurrent_dropout = 0.2"]

EXTRA_CELLS = [*(f"{name}({{}})" for name in _NAMES), "slstm({}, heads = 4)"]
LSTM_OPTIONS = [f"lstm({{}}{option})" for option in _OPTIONS]
HEADED = ["slstm({}, heads = 8)", "rg_lru({}, heads = 8)"]
BLOCK = "block({})"
CELLS = """
cell qrnn(n) {  # its token shift takes a second loop
  state c: n, before: input
  z, f, o = split(linear(x, before, num_units = 3 * n, name = gates))
  c' = sigmoid(f) * c + (1 - sigmoid(f)) * tanh(z)
  before' = x
  output sigmoid(o) * c'
}
cell block(n) {  # a gated cell inside a residual block, whose norms and output layer run outside the loop
  state h: n
  u = layer_norm(x)
  z, new = split(linear(u, h, num_units = 2 * n, name = gates))
  h' = sigmoid(z) * h + (1 - sigmoid(z)) * tanh(new)
  output x + linear(layer_norm(h', name = norm) * silu(linear(u, name = gate)), name = out)
}
cell rg_lru(n, heads) {  # De et al., "Griffin": its gates have heads, and see only the input
  state h: n
  param decay: [n] = uniform(1)
  r = sigmoid(linear(x, heads = heads))
  i = sigmoid(linear(x, heads = heads))
  a = exp(-8 * softplus(decay) * r)
  h' = a * h + sqrt(1 - a * a) * i * x
  output h'
}
"""


def title(call: str) -> str:
    return call.format("H").replace("(H)", "")
