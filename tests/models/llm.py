"""Stands in for TensorRT-LLM's models and for vLLM, with their limits and the shapes of their answers.

The configuration's parameter `role` names the function that answers. It yields each response's outputs.
Like the real ones, a model works on many requests at once. With the request parameter `wait_for`, it answers
none until that many are in flight. `journal` names a file that gets a line for each request.
"""

import json
import threading
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.role = globals()[json.loads(args["model_config"])["parameters"]["role"]["string_value"]]
        self.barriers = {}

    def execute(self, requests):
        for request in requests:
            told = json.loads(request.parameters())
            count = told.pop("wait_for", 1)
            barrier = self.barriers.setdefault(count, threading.Barrier(count))
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            if journal := told.pop("journal", None):
                with Path(journal).open("a") as file:
                    file.write(json.dumps({"rows": [0] * len(next(iter(inputs.values())))}) + "\n")
            arguments = (request.get_response_sender(), self.role(inputs, told), barrier)
            threading.Thread(target=respond, args=arguments, daemon=True).start()


def respond(sender, answers, barrier):
    barrier.wait()
    try:
        *first, last = [pb.InferenceResponse([pb.Tensor(*each) for each in a.items()]) for a in answers]
    except ValueError as error:  # The real ones also put a text beside the error.
        outputs = [pb.Tensor("text_output", texts(b"none"))]
        first, last = [], pb.InferenceResponse(outputs, error=pb.TritonError(str(error)))
    for response in first:
        sender.send(response)
    sender.send(last, flags=FINAL)


def texts(*values):
    return np.array(values, object)


def complete(prompt, extras, streams):
    """Returns the prompt in capitals and then the extras, as one text or as a text for each."""
    if not prompt:
        raise ValueError("the prompt is empty")
    words = [prompt.upper(), *extras]
    return words if streams else [b"|".join(words)]


def llm_api(inputs, _):
    for text in complete(
        inputs["text_input"][0], inputs.get("sampling_param_stop", []), "streaming" in inputs
    ):
        # Its configuration says FP32, but it answers with text.
        logprob = {"cumulative_logprob": texts(b"-1.5")} if "return_cumulative_logprob" in inputs else {}
        yield {"text_output": texts(text), **logprob}


def vllm(inputs, parameters):
    """Without the input `sampling_parameters`, it takes all of the request's parameters for those."""
    sampling = json.loads(inputs["sampling_parameters"][0]) if "sampling_parameters" in inputs else parameters
    if unknown := sampling.keys() - {"n"}:
        raise ValueError(f"no sampling parameters: {unknown}")
    prompt = inputs["text_input"][0]
    for text in complete(prompt, inputs.get("image", []), "stream" in inputs):
        # Its configuration says dims [1], but it answers with no axis at all.
        count = {"num_input_tokens": np.array(len(prompt), np.uint32)}
        wanted = count if "return_num_input_tokens" in inputs else {}
        yield {"text_output": texts(*[text] * sampling.get("n", 1)), **wanted}


def engine(inputs, _):
    """Continues the prompt with the letters A, B, C and so on, the same in each beam."""
    if len(inputs["input_ids"]) > 1:
        raise ValueError("a batch over 1 needs the decoupled policy")
    new = ord("A") + np.arange(inputs["request_output_len"].item(), dtype=np.int32)
    beams = inputs["beam_width"].item() if "beam_width" in inputs else 1
    for ids in new[:, None] if "streaming" in inputs else [np.append(inputs["input_ids"], new)]:
        lengths = np.full((1, beams), len(ids), np.int32)
        yield {"output_ids": np.tile(ids, (1, beams, 1)), "sequence_length": lengths}


def preprocessing(inputs, _):
    prompts = inputs["QUERY"][:, 0]
    ids = [list(prompt.ljust(max(map(len, prompts)))) for prompt in prompts]
    lengths, wanted = np.int32([[len(prompt)] for prompt in prompts]), inputs["REQUEST_OUTPUT_LEN"]
    yield {"INPUT_ID": np.int32(ids), "REQUEST_INPUT_LEN": lengths, "REQUEST_OUTPUT_LEN": wanted}


def postprocessing(inputs, _):
    """Its answer has a text for each beam, and no batch axis."""
    yield {"OUTPUT": texts(*[bytes(beam.tolist()) for row in inputs["TOKENS_BATCH"] for beam in row])}


def bls(inputs, _):
    (tokens,) = preprocessing({"QUERY": inputs["text_input"], "REQUEST_OUTPUT_LEN": inputs["max_tokens"]}, _)
    (ids,) = engine(inputs | {"input_ids": tokens["INPUT_ID"], "request_output_len": inputs["max_tokens"]}, _)
    (text,) = postprocessing({"TOKENS_BATCH": ids["output_ids"]}, _)
    yield {"text_output": text["OUTPUT"]}
