"""Layers that run along the time axis."""

from mirrored.layers.recurrent.cells import GRUCell, LSTMCell, SimpleRNNCell
from mirrored.layers.recurrent.rnn import RNN
from mirrored.layers.recurrent.stacked import StackedRNNCells
from mirrored.layers.recurrent.standard import GRU, LSTM, SimpleRNN
from mirrored.layers.recurrent.wrappers import Bidirectional, TimeDistributed

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Bidirectional",
    "GRUCell",
    "LSTMCell",
    "SimpleRNN",
    "SimpleRNNCell",
    "StackedRNNCells",
    "TimeDistributed",
]
