// Table sorting and chart rendering. All numbers are readable without this script.
"use strict";

const collator = new Intl.Collator("en", { numeric: true });

// Sort a table by the clicked heading, and keep its CSV download in the same order.
function makeSortable(figure) {
  const body = figure.querySelector("tbody");
  const download = figure.querySelector(".download");
  const headings = [...figure.querySelectorAll("thead tr:last-child th")];
  const [header, ...lines] = download.getAttribute("href").split("%0A");
  const rows = [...body.rows].map((row, index) => ({ row, line: lines[index] }));
  headings.forEach((heading, column) => {
    const getText = ({ row }) => row.cells[column].textContent;
    const getNumber = (entry) => Number(getText(entry).replace("inf", "Infinity"));
    const numeric = rows.every((entry) => !Number.isNaN(getNumber(entry)));
    const compare = (a, b) => (numeric ? getNumber(a) - getNumber(b) || 0 : collator.compare(getText(a), getText(b)));
    heading.querySelector("button").addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const sorted = [...rows].sort((a, b) => (getText(a) && getText(b) ? sign * compare(a, b) : !getText(a) - !getText(b)));
      body.append(...sorted.map(({ row }) => row));
      download.href = [header, ...sorted.map(({ line }) => line), ""].join("%0A");
    });
  });
}

// Show a hint below an overflowing table, since many systems hide scroll bars.
function addScrollHint(figure) {
  const frame = figure.querySelector(".scroll");
  new ResizeObserver(() => {
    const columns = frame.scrollWidth > frame.clientWidth + 1 && "more columns";
    const rows = frame.scrollHeight > frame.clientHeight + 1 && `all ${figure.querySelector("tbody").rows.length} rows`;
    figure.dataset.hint = columns || rows ? `Scroll the table for ${[rows, columns].filter(Boolean).join(" and ")}.` : "";
  }).observe(frame);
}

// Hide point labels that overlap another element or overflow the chart, as on narrow screens.
function hideOverlappingLabels(chart) {
  const frame = chart.getBoundingClientRect();
  const occupied = [...chart.querySelectorAll(".ytick text, .g-ytitle")].map((node) => node.getBoundingClientRect());
  const markers = [...chart.querySelectorAll(".point")].map((node) => node.getBoundingClientRect());
  for (const label of chart.querySelectorAll(".textpoint text")) {
    const box = label.getBoundingClientRect();
    const overlaps = (tolerance) => (other) =>
      box.left < other.right - tolerance && other.left < box.right - tolerance &&
      box.top < other.bottom - tolerance && other.top < box.bottom - tolerance;
    const hidden = box.left < frame.left || box.right > frame.right || occupied.some(overlaps(0)) || markers.some(overlaps(3));
    label.style.visibility = hidden ? "hidden" : "";
    if (!hidden) occupied.push(box);
  }
}

// Hide each label of the x axis that touches the last visible one. Plotly checks only for true overlap, if at all.
function hideCollidingTicks(chart) {
  const ticks = [...chart.querySelectorAll(".xtick text")].map((node) => [node, node.getBoundingClientRect()]);
  let right = -Infinity;
  for (const [node, box] of ticks.sort(([, a], [, b]) => a.left - b.left)) {
    const isHorizontal = /rotate\(0|^(?!.*rotate)/.test(node.getAttribute("transform"));
    const hidden = isHorizontal && box.left < right + 4;
    node.style.visibility = hidden ? "hidden" : "";
    if (!hidden && box.width) right = box.right;
  }
}

// Split an escaped label into lines of about `limit` characters, after separators wherever it has them.
function wrapLabel(label, limit) {
  const getCharacters = (text) => text.match(/&#?\w+;|[^]/gu) ?? [];
  const lines = [[]];
  for (const word of label.split(/(?<=[-_ ])/).map(getCharacters)) {
    const size = word.length > 1.3 * limit ? limit : word.length;
    for (let start = 0; start < word.length; start += size) {
      const part = word.slice(start, start + size);
      if (lines.at(-1).length && lines.at(-1).length + part.length > limit) lines.push([]);
      lines.at(-1).push(...part);
    }
  }
  return lines.map((line) => line.join(""));
}

// Adapt the layout to the chart's width. Names are wrapped, never cut, since a team's differ by a few letters.
function fitLayout(layout, width) {
  const { xaxis, yaxis, font } = layout;
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // lets touch gestures scroll the page
  if (width < 480) {
    font.size = 10.5;
    if (xaxis.nticks) xaxis.nticks = 4;
    const isInRange = (tick) => xaxis.range[0] <= Math.log10(tick) && Math.log10(tick) <= xaxis.range[1];
    const ticks = xaxis.type === "log" ? (xaxis.tickvals ?? []).filter(isInRange) : [];
    if (ticks.length > 4) xaxis.tickvals = ticks.filter((_, i) => (i - ticks.indexOf(1)) % 2 === 0);
  }
  if (!yaxis.ticktext) return;
  const labels = yaxis.ticktext.map((label) => wrapLabel(label, Math.floor((0.46 * width) / (0.62 * font.size))));
  const lineCount = Math.max(...labels.map((lines, i) => (lines.length + (labels[i + 1] ?? lines).length) / 2));
  yaxis.ticktext = labels.map((lines) => lines.join("<br>"));
  if (lineCount > 1) layout.height += labels.length * Math.ceil(1.35 * font.size * lineCount - 17);
}

async function renderChart(chart, { data, layout }) {
  const buttons = [["toImage", "resetScale2d"]];
  const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: buttons };
  await Plotly.newPlot(chart, data, layout, { ...config, toImageButtonOptions: { filename: chart.dataset.file } });
  const hideCollisions = () => [hideCollidingTicks, hideOverlappingLabels].forEach((hide) => hide(chart));
  hideCollisions();
  chart.on("plotly_afterplot", hideCollisions);
  chart.dataset.drawn = "";
}

async function renderCharts() {
  const charts = [...document.querySelectorAll(".chart")].map((chart) => [chart, JSON.parse(chart.dataset.figure)]);
  for (const [chart, { layout }] of charts) fitLayout(layout, chart.clientWidth);
  for (const [chart, { layout }] of charts) chart.style.height = `${layout.height}px`;
  if (charts.length && !window.Plotly) {
    await new Promise((resolve) => document.getElementById("plotly").addEventListener("load", resolve));
  }
  for (const [chart, figure] of charts) {
    await renderChart(chart, figure).catch(console.error);
    await new Promise((resolve) => setTimeout(resolve)); // yield to the event loop between charts
  }
}

document.querySelectorAll("figure.table").forEach(makeSortable);
document.querySelectorAll("figure.table").forEach(addScrollHint);

for (const form of document.querySelectorAll("form.filters")) {
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  });
  // The rounds on offer are those of the season shown.
  form.querySelector("select[name=season]")?.addEventListener("change", () => {
    for (const field of form.querySelectorAll("[name=from], [name=to]")) field.value = "";
  });
  form.querySelector(".expand")?.addEventListener("click", () => {
    form.classList.add("expanded");
    form.querySelector(".narrowing :is(select, summary)").focus();
  });
}

function updateSummary(dropdown) {
  const summary = dropdown.querySelector("summary");
  const count = dropdown.querySelectorAll(":checked").length;
  summary.textContent = count ? `${count} of ${dropdown.querySelectorAll("input").length}` : summary.dataset.default;
}

// Back can restore a page as it was left, with controls that were edited for the next one.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const form of document.querySelectorAll("form.filters")) form.reset();
  document.querySelectorAll("details.multiselect").forEach(updateSummary);
});

for (const dropdown of document.querySelectorAll("details.multiselect")) {
  const summary = dropdown.querySelector("summary");
  dropdown.addEventListener("change", () => updateSummary(dropdown));
  dropdown.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    dropdown.open = false;
    summary.focus();
  });
  document.addEventListener("click", ({ target }) => (dropdown.open &&= dropdown.contains(target)));
}

renderCharts();
