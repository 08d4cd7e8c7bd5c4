"""The direct peers: tritonclient over gRPC, with several requests in flight and no queue."""

import queue
import secrets

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import shared_memory


class Direct:
    def __init__(self, url, model, names=("X", "Y")):
        self._client = triton.InferenceServerClient(url)
        self._model, (self._input, self._output) = model, names

    def run(self, rows, window, batch=64):
        if len(rows) <= batch:
            return self._client.infer(self._model, self._inputs(rows)).as_numpy(self._output)
        landed, merged = queue.SimpleQueue(), None
        starts = range(0, len(rows), batch)
        for number in range(len(starts) + window):
            if number >= window:
                start, result, error = landed.get()
                if error:
                    raise error
                output = result.as_numpy(self._output)
                if merged is None:
                    merged = np.empty((len(rows), *output.shape[1:]), output.dtype)
                merged[start : start + batch] = output
            if number < len(starts):
                start = starts[number]
                self._client.async_infer(
                    self._model,
                    self._inputs(rows[start : start + batch]),
                    lambda result, error, start=start: landed.put((start, result, error)),
                )
        return merged

    def requests_answered(self):
        (statistics,) = self._client.get_inference_statistics(self._model).model_stats
        return statistics.inference_stats.success.count

    def _inputs(self, chunk):
        tensor = triton.InferInput(self._input, chunk.shape, "BYTES" if chunk.dtype.hasobject else "FP32")
        return [tensor.set_data_from_numpy(chunk)]


class DirectWithSharedMemory:
    """Each request in flight has a slot for a batch of input and output, in a region that is made once."""

    def __init__(self, url, model, batch, slots):
        self._client, self._model = triton.InferenceServerClient(url), model
        self._name = f"tritonq_bench_{secrets.token_hex(8)}"
        answer = Direct(url, model).run(batch, 1)
        size = batch.nbytes + answer.nbytes
        self._region = shared_memory.create_shared_memory_region(self._name, f"/{self._name}", slots * size)
        self._client.register_system_shared_memory(self._name, f"/{self._name}", slots * size)
        self._slots = [self._slot(number * size, batch, answer) for number in range(slots)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._slots.clear()
        self._client.unregister_system_shared_memory(self._name)
        shared_memory.destroy_shared_memory_region(self._region)

    def run(self, rows, window):
        """The rows must fill whole batches."""
        landed, free = queue.SimpleQueue(), self._slots[:window]
        batch, *row_shape = free[0][1].shape
        merged, starts = np.empty((len(rows), *row_shape), np.float32), range(0, len(rows), batch)
        for number in range(len(starts) + window):
            if number >= window:
                start, slot, error = landed.get()
                if error:
                    raise error
                merged[start : start + batch] = slot[1]
                free.append(slot)
            if number < len(starts):
                start, slot = starts[number], free.pop()
                x, _, inputs, outputs = slot
                x[:] = rows[start : start + batch]
                self._client.async_infer(
                    self._model,
                    inputs,
                    lambda result, error, start=start, slot=slot: landed.put((start, slot, error)),
                    outputs=outputs,
                )
        return merged

    def _slot(self, offset, batch, answer):
        tensor, output = triton.InferInput("X", batch.shape, "FP32"), triton.InferRequestedOutput("Y")
        tensor.set_shared_memory(self._name, batch.nbytes, offset)
        output.set_shared_memory(self._name, answer.nbytes, offset + batch.nbytes)
        x = shared_memory.get_contents_as_numpy(self._region, np.float32, batch.shape, offset)
        y = shared_memory.get_contents_as_numpy(self._region, np.float32, answer.shape, offset + batch.nbytes)
        return x, y, [tensor], [output]
