"""Diagnose a fault that has never been recorded, on a simulated plant of four machines."""

import numpy as np
import pandas as pd

from zsl_export import export
from zsl_runtime import Predictor
from zsl_train import train

MACHINES = ["pump", "fan", "mixer", "boiler"]
SYMPTOMS = ["overheats", "vibrates", "leaks"]
rng = np.random.default_rng(0)


def simulate_readings(machine, symptom, row_count=200):
    """Each machine has a load sensor, and the plant has a sensor for each symptom."""
    columns = [f"{name} load" for name in MACHINES] + ["temperature", "vibration", "pressure"]
    shift = 6 * np.array(list(describe_fault(machine, symptom).values()))
    return pd.DataFrame(50 + shift + rng.normal(size=(row_count, len(columns))), columns=columns)


def describe_fault(machine, symptom):
    return {name: int(name in (machine, symptom)) for name in MACHINES + SYMPTOMS}


faults = {
    f"{machine} {symptom}": (machine, symptom) for machine in MACHINES for symptom in SYMPTOMS
}
faults["normal"] = (None, None)
del faults["boiler leaks"]  # this fault has no samples
rows = pd.concat([simulate_readings(*fault) for fault in faults.values()])
descriptions = {name: describe_fault(*fault) for name, fault in faults.items()}
run = train((rows, np.repeat(list(faults), 200)), descriptions)
export(run, "plant.zsl")

# On the device, with no PyTorch: describe the new fault, and recognise it.
predictor = Predictor("plant.zsl")
predictor.add_class("boiler leaks", describe_fault("boiler", "leaks"))
new_rows = simulate_readings("boiler", "leaks")
predictions = pd.DataFrame(predictor.predict_batch(new_rows).to_dicts())
print(predictions.nearest.mode()[0])
