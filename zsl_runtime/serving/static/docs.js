// Renders openapi.json.
import { createElement, fetchJson, showError } from "./common.js";

function formatType(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.enum) return schema.enum.join(" | ");
  if (schema.anyOf) return schema.anyOf.map(formatType).join(" | ");
  if (schema.prefixItems) return `[${schema.prefixItems.map(formatType).join(", ")}]`;
  if (schema.items) return `array<${formatType(schema.items)}>`;
  if (schema.properties) return `{${Object.keys(schema.properties).join(", ")}}`;
  return [schema.format ?? schema.type ?? "any"].flat().join(" | ");
}

function formatContent(content = {}) {
  return Object.entries(content)
    .map(([mediaType, { schema }]) => `${mediaType}: ${formatType(schema)}`).join("\n");
}

function renderTable(header, rows) {
  if (!rows.length) return "";
  const renderRow = (tagName, cells) => createElement("tr", {},
    ...cells.map((cell) => createElement(tagName, {}, String(cell ?? ""))));
  return createElement("table", {},
    renderRow("th", header), ...rows.map((cells) => renderRow("td", cells)));
}

function renderDetails(title, description, ...children) {
  const summary = createElement("summary", {}, createElement("code", {}, title), ` ${description}`);
  return createElement("details", {}, summary, ...children);
}

function renderOperation(path, method, { summary, parameters = [], requestBody, responses }) {
  return renderDetails(`${method.toUpperCase()} ${path}`, summary,
    renderTable(["Parameter", "In", "Type", "Default", "Description"], parameters.map((item) => (
      [item.name, item.in, formatType(item.schema), item.schema.default, item.description]))),
    renderTable(["Body", "Description"],
      requestBody ? [[formatContent(requestBody.content), requestBody.description]] : []),
    renderTable(["Response", "Content", "Description"], Object.entries(responses).map(
      ([code, response]) => [code, formatContent(response.content), response.description])),
  );
}

function renderSchema([name, { description = "", properties, required = [] }]) {
  const rows = Object.entries(properties).map(
    ([key, schema]) => [key, formatType(schema), required.includes(key) ? "yes" : "no"]);
  return renderDetails(name, description, renderTable(["Field", "Type", "Required"], rows));
}

try {
  const { info, paths, components } = await fetchJson("openapi.json");
  document.querySelector("h1").textContent = info.title;
  const operations = Object.entries(paths).flatMap(([path, methods]) => (
    Object.entries(methods).map(([method, operation]) => renderOperation(path, method, operation))));
  operations[0].open = true;
  document.querySelector("main").append(
    createElement("h2", {}, "Endpoints"), ...operations,
    createElement("h2", {}, "Schemas"), ...Object.entries(components.schemas).map(renderSchema),
  );
} catch (error) {
  showError(error.message);
}
