"""Splitting of batches, and recovery when a device runs out of memory."""

import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from zsl_runtime import DeviceError
from zsl_runtime.backends.device_encoder import DeviceEncoder

ARENA_ERROR = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer"


class FakeDevice:
    """Loads sessions that double their input, and fail on more than `capacity` samples."""

    def __init__(self, capacity, message=ARENA_ERROR):
        self.capacity = capacity
        self.message = message
        self.loaded_sizes = []
        self.live_sessions = weakref.WeakSet()

    def check_capacity(self, sample_count):
        if sample_count > self.capacity:
            raise DeviceError(self.message)

    def load_session(self, batch_size):
        assert not self.live_sessions
        self.loaded_sizes.append(batch_size)
        self.check_capacity(batch_size)
        session = FakeSession(self)
        self.live_sessions.add(session)
        return session


class FakeSession:
    def __init__(self, device):
        self.device = device
        self.slots = {}

    def run(self, pixels, slot_index):
        self.slots[slot_index] = pixels
        time.sleep(0.001)
        self.device.check_capacity(len(pixels))
        return 2 * self.slots[slot_index]


def test_concurrent_calls_halve_batch_size_once_for_each_shortage(caplog):
    device = FakeDevice(capacity=16)
    encoder = DeviceEncoder(device.load_session, 16)
    device.capacity = 5
    batches = np.arange(6 * 37).reshape(6, 37, 1)
    with ThreadPoolExecutor(6) as pool:
        features = [encoding.features for encoding in pool.map(encoder.encode, batches)]
    assert np.array_equal(features, 2 * batches)
    assert device.loaded_sizes == [16, 8, 4]
    assert encoder.batch_size == 4
    assert "The batch size is now 4" in caplog.text


def test_encoder_raises_without_memory_for_one_image_and_recovers():
    device = FakeDevice(capacity=2)
    encoder = DeviceEncoder(device.load_session, 2)
    device.capacity = 0
    with pytest.raises(DeviceError, match="too little memory for one image"):
        encoder.encode(np.ones((2, 1)))
    device.capacity = 1
    assert encoder.encode(np.ones((2, 1))).features.tolist() == [[2], [2]]


def test_encoder_does_not_retry_other_errors():
    device = FakeDevice(capacity=4, message="an illegal memory access was encountered")
    encoder = DeviceEncoder(device.load_session, 4)
    device.capacity = 0
    for _ in range(3):  # more calls than slots
        with pytest.raises(DeviceError, match="illegal"):
            encoder.encode(np.ones((4, 1)))
    assert device.loaded_sizes == [4]
