"""Messages that skip msgpack, protobuf or hiredis must be the ones that those would write and read."""

import select
import socket
from collections import deque

import hiredis
import msgpack
import msgpack_numpy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2

from tritonq.core.codec import Block, Piece, Unreadable, encode_joined
from tritonq.core.tensors import BFLOAT16, DATATYPES, DTYPES
from tritonq.store import exchange
from tritonq_workers.triton.grpc import wire
from tritonq_workers.triton.transport import InferRequest

PLAIN = [dtype for dtype in DTYPES.values() if dtype.kind in "biuf"]
VIEWS = [lambda a: a, np.asfortranarray, lambda a: a[::-1], lambda a: np.broadcast_to(a[:1], a.shape)]


def tensors(dtypes=PLAIN):
    shapes = arrays.array_shapes(min_side=0, max_side=7)
    array = st.builds(
        lambda a, view: view(a), arrays.arrays(st.sampled_from(PLAIN), shapes), st.sampled_from(VIEWS)
    )
    typed = st.builds(
        lambda a, dtype: a if dtype in PLAIN else np.ones(a.shape, dtype), array, st.sampled_from(dtypes)
    )
    return st.dictionaries(st.text(max_size=40), typed, min_size=1, max_size=3)


def bits(named):
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in named.items()]


def by_msgpack(named):
    packed = {name: ["array", msgpack_numpy.encode(np.ascontiguousarray(a))] for name, a in named.items()}
    return msgpack.packb({"tensors": packed})


def answer(named):
    response = service_pb2.ModelInferResponse(model_name="m", model_version="1")
    for name, array in named.items():
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        response.raw_output_contents.append(array.tobytes())
    return response.SerializeToString()


def read_answer(data):
    return wire.decode_response(data).outputs


@given(tensors())
def test_a_block_is_what_msgpack_numpy_writes_and_reads_back_every_time(named):
    data = b"".join(Block(named).buffers())
    assert data == by_msgpack(named)
    assert bits(Block.decode(data).tensors) == bits(Block.decode(data).tensors) == bits(named)


@pytest.mark.parametrize("size", [255, 256, 65_535, 65_536])
def test_each_width_of_msgpacks_length(size):
    named = {"X": np.ones(size, np.uint8)}
    assert Piece(named).encode() == by_msgpack(named)


@given(tensors(), st.integers(1, 4))
def test_joined_parts_are_their_concatenation(named, times):
    whole = {name: np.concatenate([array] * times) for name, array in named.items()}
    assert encode_joined([named] * times, None) == by_msgpack(whole)


@pytest.mark.parametrize(
    ("write", "read"), [(by_msgpack, lambda data: Block.decode(data).tensors), (answer, read_answer)]
)
def test_messages_of_one_size_are_not_taken_for_each_other(write, read):
    numbers = np.arange(6, dtype=np.int32)
    forms = [numbers.reshape(2, 3), numbers.reshape(3, 2), numbers.view(np.float32).reshape(2, 3)]
    messages = [{"A": numbers, name: array} for array in forms for name in "BC"]
    assert len({len(write(named)) for named in messages}) < len(messages) / 2
    for named in messages * 2:
        assert bits(read(write(named))) == bits(named)


def test_a_damaged_block_of_a_known_size_is_refused():
    data = by_msgpack({"X": np.ones(4)})
    Block.decode(data)
    with pytest.raises(Unreadable):
        Block.decode(data.replace(b"<f8", b"|O8"))


@given(tensors([*PLAIN, BFLOAT16]))
def test_an_answer_reads_the_same_every_time(named):
    data = answer(named)
    assert bits(read_answer(data)) == bits(read_answer(data)) == bits(named)


@given(tensors([*PLAIN, BFLOAT16]), st.integers(1, 3))
def test_a_request_is_what_protobuf_reads(named, times):
    data = wire.encode_request(InferRequest("m", "1", (), {}, inputs=[named] * times))
    request = service_pb2.ModelInferRequest.FromString(data)
    read = [
        (each.name, DTYPES[each.datatype], tuple(each.shape), raw)
        for each, raw in zip(request.inputs, request.raw_input_contents, strict=True)
    ]
    assert read == bits({name: np.concatenate([array] * times) for name, array in named.items()})


@given(st.lists(st.lists(st.binary(), max_size=3), min_size=1, max_size=3))
def test_a_value_in_parts_is_the_command_that_hiredis_packs(values):
    commands = [
        each for parts in values for each in (("HSET", "é", 10, list(map(memoryview, parts))), ("X",))
    ]
    whole = [each for parts in values for each in (("HSET", "é", 10, b"".join(parts)), ("X",))]
    assert b"".join(exchange.packed(commands)) == b"".join(map(hiredis.pack_command, whole))


@given(st.lists(st.integers(0, 20_000), max_size=6), st.sampled_from([0, 1500]))
def test_buffers_arrive_whole_however_the_kernel_divides_them(sizes, tiny_buffers):
    buffers = list(map(np.random.default_rng(0).bytes, [*sizes, *[1] * tiny_buffers]))
    unsent, arrived = deque(map(memoryview, buffers)), b""
    sender, receiver = socket.socketpair()
    with sender, receiver:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        sender.settimeout(5)
        while unsent:
            exchange.send_some(sender, unsent)
            while select.select([receiver], [], [], 0)[0]:
                arrived += receiver.recv(1 << 20)
    assert arrived == b"".join(buffers)
