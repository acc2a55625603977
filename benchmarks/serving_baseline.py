"""A plain FastAPI endpoint around `Predictor.predict`, on the same uvicorn as `zsl serve`.

Usage: python -m benchmarks.serving_baseline MODEL
"""

import socket
import sys

import uvicorn
from fastapi import FastAPI

from zsl_runtime import Predictor

predictor = Predictor(sys.argv[1], "cpu")
app = FastAPI()


@app.post("/predict")
def predict(row: dict[str, float]):
    """Label a row in FastAPI's thread pool, as its manual advises for a blocking call."""
    return [predictor.predict(row).to_dict()]


@app.post("/predict-async")
async def predict_async(row: dict[str, float]):
    """Label a row on the event loop."""
    return [predictor.predict(row).to_dict()]


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])
