// Shared by both pages. Text from the server is only ever inserted as text nodes.

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

export function showError(message) {
  Object.assign(document.querySelector("#error"), { textContent: message, hidden: !message });
}

function promptForToken() {
  const input = createElement("input", {
    id: "token", type: "password", required: true, pattern: "\\s*[!-~]+\\s*",
  });
  const label = createElement("label", { htmlFor: "token" }, "This server needs a token");
  const form = createElement("form", {}, label, input, createElement("button", {}, "Continue"));
  document.querySelector("header").after(form);
  input.focus();
  return new Promise((resolve) => {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      sessionStorage.setItem("token", input.value.trim());
      form.remove();
      resolve();
    });
  });
}

let pendingPrompt = null;

// Returns the response's JSON, or throws its error. Asks for the token until it is accepted.
export async function fetchJson(url, options = {}) {
  for (;;) {
    const token = sessionStorage.getItem("token");
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch(url, { ...options, headers });
    const value = await response.json().catch(() => ({ error: response.statusText }));
    if (response.ok) return value;
    if (response.status !== 401) throw new Error(value.error);
    showError(token ? "The token is wrong." : "");
    await (pendingPrompt ??= promptForToken());
    pendingPrompt = null;
    showError("");
  }
}
