"use strict";

// The HTML that is swapped in here comes from the admin's own templates, which escape all text.
document.addEventListener("DOMContentLoaded", () => {
  scheduleRefresh();
  const form = document.getElementById("ticker-form");
  if (form) {
    describeFunction(form);
    previewSchedule(form);
  }
});

async function fetchHtml(url) {
  const response = await fetch(url, { redirect: "error", signal: AbortSignal.timeout(15000) });
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

function scheduleRefresh() {
  const live = document.getElementById("ticker-live");
  if (!live?.dataset.seconds) return;
  setTimeout(async () => {
    const isScrolled = [...live.querySelectorAll("pre")].some((text) => text.scrollTop);
    const isInUse = isScrolled || live.querySelector(":focus-visible");
    if (!document.hidden && !isInUse && getSelection().isCollapsed) await refreshContent(live);
    scheduleRefresh();
  }, live.dataset.seconds * 1000);
}

async function refreshContent(live) {
  const staleWarning = document.getElementById("ticker-stale");
  try {
    const replacement = (await fetchHtml(location.href)).getElementById("ticker-live");
    for (const details of replacement.querySelectorAll("details[id]")) {
      details.open = document.getElementById(details.id)?.open ?? details.open;
    }
    if (!live.matches(":active")) live.replaceWith(replacement);
    staleWarning.hidden = true;
  } catch {
    staleWarning.hidden = false;
  }
}

// Appends a panel to `row`, and reloads it from `getUrl()` whenever one of `inputs` changes.
function attachPanel(id, row, inputs, getUrl, onUpdate) {
  const panel = Object.assign(document.createElement("div"), { id, className: "ticker-panel" });
  panel.setAttribute("aria-live", "polite");
  row.append(panel);
  let latestRequestId = 0;
  let timer;
  async function updatePanel() {
    const requestId = ++latestRequestId;
    const url = getUrl();
    const page = url ? await fetchHtml(url).catch(() => null) : null;
    if (requestId !== latestRequestId) return;
    panel.replaceChildren(...(page?.body.children ?? []));
    onUpdate?.(panel);
  }
  for (const input of inputs) {
    input.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(updatePanel, 150);
    });
  }
  updatePanel();
}

function describeFunction(form) {
  const select = document.getElementById("id_function");
  if (!select) return;
  const getUrl = () => select.value && `${form.dataset.functionUrl}?${new URLSearchParams({ name: select.value })}`;
  attachPanel("ticker-function", select.closest(".form-row"), [select], getUrl, (panel) => {
    document.getElementById("id_arguments").placeholder = panel.querySelector("[data-example]")?.textContent ?? "";
  });
}

function previewSchedule(form) {
  const expression = document.getElementById("id_expression");
  if (!expression) return;
  const names = ["expression", "time_zone", "on_clock_gap", "start_at_0", "start_at_1", "end_at_0", "end_at_1"];
  const inputs = names.map((name) => document.getElementById(`id_${name}`));
  const buildQuery = () => new URLSearchParams(inputs.map((input) => [input.name, input.value]));
  const getUrl = () => expression.value.trim() && `${form.dataset.previewUrl}?${buildQuery()}`;
  attachPanel("ticker-preview", expression.closest(".form-row"), inputs, getUrl);
}
