// Labels images with a single-graph export, through onnxruntime-web.
// Usage: node predict.cjs model.onnx pixels.rgb
// pixels.rgb holds raw RGB images of the model's size, resized as model.json specifies.
const fs = require("fs");
const ort = require("onnxruntime-web");

async function main(modelPath, pixelPath) {
  const { input, labels } = JSON.parse(fs.readFileSync(modelPath.replace(/\.onnx$/, ".json")));
  const session = await ort.InferenceSession.create(fs.readFileSync(modelPath));
  const shape = [1, ...input.shape.slice(1)];
  const imageByteCount = shape.reduce((a, b) => a * b);
  const pixels = new Uint8Array(fs.readFileSync(pixelPath));
  for (let start = 0; start < pixels.length; start += imageByteCount) {
    const image = new ort.Tensor("uint8", pixels.slice(start, start + imageByteCount), shape);
    const { best, unknown, confidence } = await session.run({ pixels: image });
    const nearest = labels[Number(best.data[0])];
    console.log(JSON.stringify({ nearest, unknown: !!unknown.data[0], confidence: confidence.data[0] }));
  }
}

main(...process.argv.slice(2));
