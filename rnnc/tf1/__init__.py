"""TensorFlow 1's RNN cells and drivers, over torch tensors and with no TensorFlow."""

from rnnc.runtime.state import LSTMStateTuple
from rnnc.tf1.cells import BasicLSTMCell, BasicRNNCell, GRUCell, LSTMCell
from rnnc.tf1.core import RNNCell
from rnnc.tf1.drivers import (
    bidirectional_dynamic_rnn,
    dynamic_rnn,
    stack_bidirectional_dynamic_rnn,
    static_bidirectional_rnn,
    static_rnn,
)
from rnnc.tf1.wrappers import DropoutWrapper, MultiRNNCell, ResidualWrapper

__all__ = [
    "BasicLSTMCell",
    "BasicRNNCell",
    "DropoutWrapper",
    "GRUCell",
    "LSTMCell",
    "LSTMStateTuple",
    "MultiRNNCell",
    "RNNCell",
    "ResidualWrapper",
    "bidirectional_dynamic_rnn",
    "dynamic_rnn",
    "stack_bidirectional_dynamic_rnn",
    "static_bidirectional_rnn",
    "static_rnn",
]
