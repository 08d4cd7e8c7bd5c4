"""The direct peer: tritonclient over gRPC, with several requests in flight and no queue."""

import queue

import numpy as np
import tritonclient.grpc as triton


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
