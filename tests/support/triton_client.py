"""Queries a server with tritonclient's defaults, and prints the results as JSON.

It runs in a venv of its own. Usage: triton_client.py HOST:PORT MODEL FILE...
Each FILE is an image, or the only one is an .npy matrix of rows.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

address, model_name, *paths = sys.argv[1:]
client = triton.InferenceServerClient(address)
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(model_name)
assert not client.is_model_ready("missing")
assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
(metadata,) = client.get_model_metadata(model_name)["inputs"]
if metadata["datatype"] == "BYTES":
    values = np.array([Path(path).read_bytes() for path in paths], object)
else:
    values = np.load(paths[0])
tensor = triton.InferInput(metadata["name"], list(values.shape), metadata["datatype"])
tensor.set_data_from_numpy(values)
result = client.infer(model_name, [tensor])
outputs = [triton.InferRequestedOutput("record")]
ranked = client.async_infer(
    model_name, [tensor], outputs=outputs, parameters={"top_k": 2}
).get_result()
try:
    client.infer("missing", [tensor])
except InferenceServerException as error:
    message = error.message()
print(
    json.dumps(
        {
            "nearest": [name.decode() for name in result.as_numpy("nearest")],
            "confidence": result.as_numpy("confidence").tolist(),
            "records": list(map(json.loads, ranked.as_numpy("record"))),
            "error": message,
        }
    )
)
