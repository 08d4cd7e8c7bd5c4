"""Requests and responses as a client with no tritonq writes and reads them."""

import json

import numpy as np
from tritonclient.utils import deserialize_bytes_tensor, np_to_triton_dtype, triton_to_np_dtype

KEYS = {"web": "web-0123456789abcdef", "batch": "batch-0123456789abcdef", "fuzz": "fuzz-0123456789abcdef"}
WAIT = {"Prefer": "wait=60"}
BINARY = {"Accept": "application/octet-stream"}
JSON_LENGTH = "Inference-Header-Content-Length"


def bearer(name):
    return {"Authorization": f"Bearer {KEYS[name]}"}


def tensor(data, name="X", datatype="FP32", **more):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data, **more}


def request(*tensors, **options):
    return {"inputs": list(tensors or [tensor([[1, 2]])]), "options": options}


def binary_request(array, name="X", **options):
    """The keyword arguments of an httpx call."""
    described = {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}
    head = json.dumps(request(described | {"parameters": {"binary_data_size": array.nbytes}}, **options))
    return {"content": head.encode() + array.tobytes(), "headers": {JSON_LENGTH: str(len(head))}}


def submit(http, model, *tensors, **options):
    """The job's path."""
    response = http.post(f"/v2/models/{model}/jobs", json=request(*tensors, **options))
    assert response.status_code == 202, response.text
    return response.headers["Location"]


def fetch(http, job, binary=False, **query):
    """A result's JSON, in which each tensor has gained an `array`."""
    response = http.get(f"{job}/result", params=query, headers=WAIT | (BINARY if binary else {}))
    assert response.status_code == 200, response.text
    assert (JSON_LENGTH in response.headers) == binary
    at = int(response.headers.get(JSON_LENGTH, len(response.content)))
    result = json.loads(response.content[:at], parse_constant=_not_json)
    for output in (o for each in [result, *result.get("responses", [])] for o in each["outputs"]):
        dtype = triton_to_np_dtype(output["datatype"])
        if binary:
            raw = response.content[at : (at := at + output["parameters"]["binary_data_size"])]
            flat = (
                deserialize_bytes_tensor(raw) if output["datatype"] == "BYTES" else np.frombuffer(raw, dtype)
            )
        else:
            flat = np.array(output["data"], dtype)
        output["array"] = flat.reshape(output["shape"])
    assert at == len(response.content)
    return result


def refusal(response):
    body = response.json()
    assert body["error"]
    return response.status_code, body["code"]


def events(response):
    """Each server-sent event as its kind, id and data."""
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
        elif "event" in fields:
            yield fields.pop("event"), fields.pop("id", None), json.loads(fields.pop("data"))


def _not_json(word):
    raise AssertionError(f"{word} is not JSON")
