"""Label the frames of OpenCV: python opencv_camera.py MODEL [CAMERA_INDEX | CLIP].

It needs `pip install opencv-python-headless`.
"""

import sys

import cv2

from zsl_runtime import Predictor

source = sys.argv[2] if len(sys.argv) > 2 else "0"
predictor = Predictor(sys.argv[1], channel_order="bgr")  # the order of OpenCV's arrays
stream = predictor.open_stream(smooth=15)
capture = cv2.VideoCapture(int(source) if source.isdigit() else source)
if not capture.isOpened():
    sys.exit(f"OpenCV cannot open {source}.")
while (frame := capture.read()[1]) is not None:
    prediction = stream.predict(frame)
    print(prediction.input, prediction.label, f"{prediction.confidence:.2f}", sep=",")
capture.release()
