"""Train on a directory with one subdirectory for each class, and label a new photo.

Usage: python own_photos.py PHOTOS CLASSES.csv NEW_PHOTO [ENCODER]
"""

import sys

from zsl_export import export
from zsl_runtime import Predictor
from zsl_train import train

photos, classes, new_photo, *encoder = sys.argv[1:]

run = train(photos, classes, "run", encoder=encoder[0] if encoder else None)
print(f"Expect about {run.manifest.validation['unseen']:.0f}% on unseen classes.")
export(run, "model.zsl")  # add optimize="cpu" for a smaller and faster bundle

prediction = Predictor("model.zsl").predict(new_photo, explain=True)
print(f"{prediction.nearest} ({prediction.status}, confidence {prediction.confidence:.2f})")
print("Because of:", ", ".join(term for term, _ in prediction.explanation))
