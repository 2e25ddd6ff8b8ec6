"use strict";

function drawPlots() {
  const style = getComputedStyle(document.body);
  const font = { family: style.fontFamily, size: 12, color: style.getPropertyValue("--dim") };
  const clear = "rgba(0, 0, 0, 0)";
  for (const plot of document.querySelectorAll(".plot")) {
    const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
    // Dragging to zoom would take over scrolling on a touch screen.
    const dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom";
    const themed = { ...layout, font, dragmode, paper_bgcolor: clear, plot_bgcolor: clear };
    Plotly.react(plot, data, themed, { responsive: true, displayModeBar: false });
  }
}

// Numbers come before text, and empty cells last in either direction.
function compareCells(a, b, direction) {
  const rank = (cell) => ("order" in cell.dataset ? 0 : cell.textContent ? 1 : 2);
  if (rank(a) !== rank(b)) return rank(a) - rank(b);
  if (rank(a) === 0) return direction * (a.dataset.order - b.dataset.order);
  return direction * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
}

function sortBy(header) {
  const ascending = header.getAttribute("aria-sort") !== "ascending";
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const body = header.closest("table").tBodies[0];
  const column = header.cellIndex;
  const rows = [...body.rows];
  rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], ascending ? 1 : -1));
  body.append(...rows);
}

async function copyCommand({ currentTarget: button }) {
  const command = document.getElementById("command");
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no clipboard.
    getSelection().selectAllChildren(command);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.getElementById("copy")?.addEventListener("click", copyCommand);
for (const header of document.querySelectorAll(".sortable th")) {
  header.addEventListener("click", () => sortBy(header));
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawPlots);
drawPlots();
