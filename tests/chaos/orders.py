"""Jobs of every kind and size, each with its known answer."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from tests.fragile import HANGS
from tests.models import REJECTS

MODELS = ("double", "text", "running_sum", "counter")
TENANTS = {"large": {"weight": 3}, "usual": {}, "free": {"weight": 0.5}}
FIXED_WIDTH = 512
"""The row width of `fixed` and `fast`, whose outputs go through shared memory as well as their inputs."""


@dataclass
class Order:
    kind: str
    model: str
    inputs: object
    expected: object
    rows: int
    options: dict = field(default_factory=dict)
    bad_rows: list = field(default_factory=list)
    on_s3: bool = False

    def is_answered_by(self, result):
        if list(result.errors) != self.bad_rows:
            return False
        if result.responses is not None:
            return [[each["TOKEN"].item() for each in row] for row in result.responses] == self.expected
        answer = result["REPEATED" if self.model == "text" else "Y"]
        return np.array_equal(answer, self.expected, equal_nan=answer.dtype.kind == "f")


def _doubling(kind, chance, rows, width, **options):
    x = chance.random((rows, width), np.float32)
    return Order(kind, "double", x, 2 * x, rows, options)


def small(chance):
    return _doubling("small", chance, int(chance.integers(1, 20)), int(chance.choice([4, 16])))


def one_row(chance):
    return _doubling("one row", chance, 1, 4)


def for_two_replicas(chance):
    order = _doubling("for two replicas", chance, int(chance.integers(1, 40)), FIXED_WIDTH)
    return replace(order, model="fragile")


def with_a_hanging_row(chance, seconds):
    options = {"on_row_error": "skip", "parameters": {"hang": seconds}}
    order = _doubling("with a hanging row", chance, 12, FIXED_WIDTH, **options)
    bad = int(chance.integers(order.rows))
    order.inputs[bad], order.expected[bad] = HANGS, np.nan
    return replace(order, model="fragile", bad_rows=[bad])


def large(chance):
    return _doubling("large", chance, int(chance.integers(1000, 6000)), 128, parameters={"sleep": 0.002})


def of_fixed_shape(chance):
    rows = int(chance.integers(16, 300))
    order = _doubling("of fixed shape", chance, rows, FIXED_WIDTH, parameters={"sleep": 0.005})
    return replace(order, model="fixed")


def in_bursts(chance):
    return replace(_doubling("in bursts", chance, int(chance.integers(300, 900)), FIXED_WIDTH), model="fast")


def in_long_slices(chance):
    rows = int(chance.integers(260, 400))
    order = _doubling("in long slices", chance, rows, 2048, parameters={"sleep": 0.03})  # Several blocks.
    return replace(order, model="slow")


def with_bad_rows(chance):
    order = _doubling("with bad rows", chance, int(chance.integers(50, 400)), 4, on_row_error="skip")
    order.bad_rows = sorted(chance.choice(order.rows, 2, replace=False).tolist())
    order.inputs[order.bad_rows], order.expected[order.bad_rows] = REJECTS, np.nan
    return order


def text(chance):
    texts = [chance.bytes(length) for length in chance.integers(0, 40, chance.integers(1, 300))]
    expected = np.array([[2 * each] for each in texts], object)
    return Order("text", "text", {"TEXT": texts, "TIMES": [2] * len(texts)}, expected, len(texts))


def sequences(chance):
    rows, totals, expected = int(chance.integers(2, 60)), Counter(), []
    values, labels = chance.integers(0, 99, rows).tolist(), chance.integers(0, 4, rows).tolist()
    for value, label in zip(values, labels, strict=True):
        totals[label] += value
        expected.append([totals[label]])
    options = {"sequence_ids": labels, "parameters": {"sleep": 0.002}}
    return Order("sequences", "running_sum", values, np.array(expected), rows, options)


def decoupled(chance):
    counts = chance.integers(0, 8, chance.integers(1, 8)).tolist()
    expected = [list(range(count)) for count in counts]
    return Order("decoupled", "counter", counts, expected, len(counts), {"parameters": {"sleep": 0.02}})


_SHARES = {small: 0.72, large: 0.02, with_bad_rows: 0.01, text: 0.03, sequences: 0.06, decoupled: 0.06}
_SHARES |= {for_two_replicas: 0.06, of_fixed_shape: 0.04, in_bursts: 0.01, in_long_slices: 0.01}


def pick_tenant(chance):
    return [None, *TENANTS][chance.integers(len(TENANTS) + 1)]


def make_orders(chance, count):
    makers = [make for make, share in _SHARES.items() for _ in range(max(1, round(share * count)))]
    orders = [makers[number](chance) for number in chance.permutation(len(makers))]
    for order in orders:
        order.options["priority"] = str(chance.choice(["high", "normal", "low"], p=[0.1, 0.7, 0.2]))
        order.options["tenant"] = pick_tenant(chance)
        order.on_s3 = chance.random() < (0.1 if order.kind == "small" else 0.5)
    return orders
