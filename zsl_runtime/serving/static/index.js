import { createElement, fetchJson, showError } from "./common.js";

const PREDICT_URL = "predict?top_k=5";
const MAX_DISPLAYED_ROWS = 100;
const results = document.querySelector("#results");

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

function renderRanking(ranking) {
  const items = ranking.map(([name, probability]) => createElement("li", {},
    createElement("span", { className: "class-name" }, name),
    createElement("progress", { value: probability }),
    createElement("span", { className: "probability" }, formatPercent(probability)),
  ));
  return createElement("ol", {}, ...items);
}

function renderRecord(record, title) {
  const section = createElement("section", {}, createElement("p", { className: "secondary" }, title));
  if (record.status === "error") {
    section.append(createElement("p", { className: "error" }, record.error));
    return section;
  }
  const details = [
    record.label === null ? `nearest class: ${record.nearest}` : `${record.status} class`,
    `confidence ${formatPercent(record.confidence)}`,
    ...Object.entries(record.sensor_faults ?? {}).map(([name, fault]) => `${name} is ${fault}`),
  ];
  section.append(
    createElement("h2", {}, record.label ?? "Unknown"),
    createElement("p", {}, details.join(" · ")),
    renderRanking(record.top),
  );
  return section;
}

function createPreview(file) {
  const image = createElement("img", { src: URL.createObjectURL(file), alt: "" });
  image.addEventListener("load", () => URL.revokeObjectURL(image.src));
  // The server reads formats that the browser cannot display, such as TIFF.
  image.addEventListener("error", () => {
    URL.revokeObjectURL(image.src);
    image.remove();
  });
  return image;
}

async function predictFiles(files) {
  const articles = files.map((file) => createElement("article", {},
    createPreview(file), createElement("div", {}, "Predicting…"),
  ));
  results.replaceChildren(...articles);
  for (const [index, file] of files.entries()) {
    if (!articles[index].isConnected) return; // a later selection has replaced this one
    const body = new FormData();
    body.append("file", file);
    const records = await fetchJson(PREDICT_URL, { method: "POST", body })
      .catch((error) => [{ input: file.name, status: "error", error: error.message }]);
    const sections = records.map((record) => renderRecord(record, record.input));
    articles[index].lastChild.replaceChildren(...sections);
  }
}

function enableImageInput() {
  const dropZone = document.querySelector("#drop-zone");
  const input = document.querySelector("#files");
  const handleFiles = (fileList) => fileList.length && predictFiles([...fileList]);
  dropZone.hidden = false;
  input.addEventListener("change", () => {
    handleFiles(input.files);
    input.value = "";
  });
  document.addEventListener("paste", (event) => handleFiles(event.clipboardData.files));
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      event.preventDefault();
      dropZone.classList.toggle("active", type === "dragover");
      if (type === "drop") handleFiles(event.dataTransfer.files);
    });
  }
}

function enableRowInput(input) {
  const form = document.querySelector("#rows-form");
  const textArea = document.querySelector("#rows");
  const example = input.columns?.map((name) => `${JSON.stringify(name)}: …`).join(", ");
  textArea.placeholder = example ? `[{${example}}]` : `[[${input.width} numbers]]`;
  form.hidden = false;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    showError("");
    results.replaceChildren();
    try {
      const records = await fetchJson(PREDICT_URL, { method: "POST", body: textArea.value });
      results.replaceChildren(...records.slice(-MAX_DISPLAYED_ROWS).map((record) => createElement(
        "article", {}, renderRecord(record, `Row ${Number(record.input) + 1} of ${records.length}`),
      )));
    } catch (error) {
      showError(error.message);
    }
  });
}

try {
  const info = await fetchJson("info");
  document.querySelector("h1").textContent = info.name;
  document.querySelector("#summary").textContent = `${info.classes.length} classes, on ${info.device}`;
  if (info.input.kind === "image") enableImageInput();
  else enableRowInput(info.input);
} catch (error) {
  showError(error.message);
}
