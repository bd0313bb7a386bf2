// Draws each job's step times and heat map from the JSON of grid.c. Times are in microseconds.
"use strict";

const MARKS = [
  { bit: 1, name: "finding", colour: [179, 71, 0] },
  { bit: 2, name: "warm-up", colour: [123, 132, 144] },
  { bit: 4, name: "pause", colour: [0, 114, 178] },
  { bit: 8, name: "lost records", colour: [0, 0, 0] },
];
const TITLES = { busy: "time not waiting for peers", wall: "step time" };
// The heat map's colours. Lightness falls steadily, so the map also reads in greyscale.
const RAMP = [[250, 248, 235], [245, 205, 110], [220, 115, 45], [140, 35, 70], [35, 10, 60]];
const MAX_HEAT_PX = 512, MAX_ROW_PX = 36, LABEL_PX = 16;

const exactTime = us => `${(us / 1000).toFixed(3)} ms`;
const shortTime = us =>
  us < 999500 ? `${+(us / 1e3).toPrecision(3)} ms` : `${+(us / 1e6).toPrecision(3)} s`;
const percent = share => `${100 * share}%`;
const span = (word, first, last) =>
  first === last ? `${word} ${first}` : `${word}s ${first} to ${last}`;

// Rows go role by role, so the ranks of one need not be consecutive.
const rankSpan = ranks =>
  ranks.at(-1) - ranks[0] === ranks.length - 1
    ? span("rank", ranks[0], ranks.at(-1))
    : `${ranks.length} ranks from rank ${ranks[0]}`;

function add(parent, tag, text = "", style = {}) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  Object.assign(element.style, style);
  return element;
}

function quantile(values, share) {
  return Float64Array.from(values).sort()[Math.floor(share * (values.length - 1))];
}

function shade(share) {
  const at = Math.min(Math.max(share, 0), 1) * (RAMP.length - 1);
  const stop = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[stop].map((from, i) => from + (RAMP[stop + 1][i] - from) * (at - stop));
}

// A pixel for each cell; the style sheet scales it up.
function paint(canvas, width, height, colourAt) {
  const image = new ImageData(width, height);
  for (let i = 0; i < width * height; i++) {
    const colour = colourAt(i % width, Math.floor(i / width));
    if (colour) image.data.set([...colour, 255], 4 * i);
  }
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}

function addTooltip(element, width, height, linesAt) {
  const tip = document.getElementById("tip");
  const index = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
  element.onpointermove = element.onpointerdown = ({ clientX, clientY }) => {
    const box = element.getBoundingClientRect();
    const x = index((clientX - box.left) / box.width, width);
    const y = index((clientY - box.top) / box.height, height);
    tip.textContent = linesAt(x, y).filter(Boolean).join("\n");
    tip.hidden = false;
    tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.max(0, clientY - tip.offsetHeight - 10)}px`;
  };
  element.onpointerleave = () => (tip.hidden = true);
}

function marksOf(column) {
  return MARKS.filter(mark => column.marks & mark.bit).map(mark => mark.name).join(", ");
}

// The columns that set a scale. Warm-up and pauses are left out, as one can take a hundred steps' time.
function scaleColumns({ columns }) {
  const regular = [...columns.keys()].filter(x => columns[x].hasRegularStep);
  return regular.length ? regular : [...columns.keys()];
}

function drawTimes(find, job) {
  const { columns, median, columnSteps } = job, svg = find(".times");
  const regular = scaleColumns(job).map(x => columns[x]);
  const slowest = columns.reduce((a, b) => (b.max > a.max ? b : a));
  // One long stall must not flatten a lasting slowdown.
  const ceiling = 3 * quantile(regular.map(column => column.mean), 0.95);
  const top = 1.1 * Math.max(1, median, ...regular.map(column => Math.min(column.max, ceiling)));
  const y = us => (100 * (1 - Math.min(us / top, 1))).toFixed(2);

  svg.setAttribute("viewBox", `0 0 ${columns.length} 100`);
  for (const key of ["max", "mean"]) {
    const outline = columns.map(column => `V${y(column[key])}h1`).join("");
    svg.querySelector(`.${key}`).setAttribute("d", `M0 100${outline}V100z`);
  }
  svg.querySelector(".median").setAttribute("d", `M0 ${y(median)}H${columns.length}`);
  for (const us of [top / 1.1, top / 2.2])
    add(find(".times-axis"), "span", shortTime(us), { top: `${y(us)}%` });
  find(".times-hint").textContent =
    `dashed: the median, ${shortTime(median)}` +
    (columnSteps > 1 ? `; dark: the mean of ${columnSteps} steps; light: their slowest` : "") +
    (slowest.max > top ? `; cut off: up to ${shortTime(slowest.max)}, in step ${slowest.slowest}` : "");
  addTooltip(svg, columns.length, 1, x => {
    const { first, last, mean, max } = columns[x];
    return [
      `step ${columns[x].slowest}: ${exactTime(max)}`,
      columnSteps > 1 && `the slowest of ${span("step", first, last)}, whose mean is ${exactTime(mean)}`,
      marksOf(columns[x]),
    ];
  });
}

function drawMarks(find, { columns }) {
  for (const { bit, name, colour } of MARKS) {
    if (!columns.some(column => column.marks & bit)) continue;
    add(find(".lanes"), "span", name);
    const lane = add(find(".lanes"), "canvas");
    paint(lane, columns.length, 1, x => columns[x].marks & bit && colour);
    addTooltip(lane, columns.length, 1, x => [
      span("step", columns[x].first, columns[x].last),
      marksOf(columns[x]),
    ]);
  }
}

function drawAxes(find, { ranks, named, roles, rowRanks, columns }, rows) {
  const rowPx = Math.min(MAX_ROW_PX, Math.floor(MAX_HEAT_PX / rows)), taken = [];
  const label = (row, text) => {
    if (taken.some(other => Math.abs(other - row) * rowPx < LABEL_PX)) return null;
    taken.push(row);
    return add(find(".rank-axis"), "span", text, { top: percent((row + 0.5) / rows) });
  };

  find(".heat").style.height = `${rows * rowPx}px`;
  for (const rank of named.filter(rank => ranks.includes(rank)))
    label(Math.floor(ranks.indexOf(rank) / rowRanks), `rank ${rank} \u25b6`)?.classList.add("named");
  for (const { first, name } of roles) {
    label(Math.ceil(first / rowRanks), name)?.classList.add("role");
    if (first) add(find(".rank-axis"), "hr", "", { top: percent(first / rowRanks / rows) });
  }
  for (let row = 0; row < rows; row += 2 ** Math.max(0, Math.ceil(Math.log2(LABEL_PX / rowPx))))
    label(row, `${row ? "" : "rank "}${ranks[row * rowRanks]}`);
  for (let x = 0; x < columns.length; x += Math.ceil(columns.length / 10))
    add(find(".step-axis"), "span", `${x ? "" : "step "}${columns[x].first}`, {
      left: percent((x + 0.5) / columns.length),
    });
}

function cellAt({ ranks, rowRanks, columns, columnSteps }, { cells }, x, row) {
  let at = (row * columns.length + x) * (1 + (rowRanks > 1) + (columnSteps > 1));
  return {
    us: cells[at++],
    rank: ranks[row * rowRanks + (rowRanks > 1 ? cells[at++] : 0)],
    step: columns[x].first + (columnSteps > 1 ? cells[at] : 0),
  };
}

// Quantiles keep one long stall from hiding a slow rank. The minimum range keeps noise pale.
function scaleOf(job, metric) {
  const xs = scaleColumns(job);
  const rows = metric.means.map((_, row) => xs.map(x => cellAt(job, metric, x, row).us));
  const typical = rows.map(row => quantile(row, 0.5));
  const low = Math.min(quantile(rows.flat(), 0.05), ...typical);
  const high = Math.max(quantile(rows.flat(), 0.98), ...typical, low + job.median / 8, low + 1);
  return { low, high };
}

function drawMeans(find, { ranks, named }, { means }, title) {
  const maxUs = Math.max(1, ...means.map(([us]) => us));
  find(".means").replaceChildren();
  for (const [us, index] of means) {
    const row = add(find(".means"), "div");
    row.classList.toggle("named", named.includes(ranks[index]));
    add(row, "i", "", { width: percent(us / maxUs) });
  }
  find(".means-hint").textContent = `mean, 0 to ${shortTime(maxUs)}`;
  addTooltip(find(".means"), 1, means.length, (_, row) => [
    `rank ${ranks[means[row][1]]}, mean step`,
    `${title}: ${exactTime(means[row][0])}`,
  ]);
}

function drawHeat(find, job, name) {
  const { ranks, rowRanks, columns, columnSteps } = job, metric = job.metrics[name];
  const rows = metric.means.length, { low, high } = scaleOf(job, metric);
  const title = TITLES[name] ?? name, worst = name === "peerWait" ? "smallest" : "largest";
  const isMerged = rowRanks * columnSteps > 1;

  paint(find(".heat"), columns.length, rows, (x, row) =>
    shade((cellAt(job, metric, x, row).us - low) / (high - low)),
  );
  find(".low").textContent = `${low ? "\u2264 " : ""}${shortTime(low)}`;
  find(".high").textContent = `\u2265 ${shortTime(high)}`;
  find(".heat-hint").textContent =
    (name === "busy" ? "The darkest rank in a step is the one that the others waited for. " : "") +
    (name === "peerWait" ? "The lightest rank in a step is the one that waited least. " : "") +
    (isMerged ? `A cell has the ${worst} value of ${rowRanks} \u00d7 ${columnSteps} ranks by steps. ` : "") +
    "Point at a cell for its value.";
  drawMeans(find, job, metric, title);
  addTooltip(find(".heat"), columns.length, rows, (x, row) => {
    const { us, rank, step } = cellAt(job, metric, x, row), { first, last } = columns[x];
    const rowOfRanks = ranks.slice(row * rowRanks, (row + 1) * rowRanks);
    return [
      `rank ${rank}, step ${step}`,
      `${title}: ${exactTime(us)}`,
      isMerged && `the ${worst} of ${rankSpan(rowOfRanks)}, ${span("step", first, last)}`,
      marksOf(columns[x]),
    ];
  });
}

for (const source of document.querySelectorAll('script[type="application/json"]')) {
  const job = JSON.parse(source.textContent);
  const find = selector => source.parentNode.querySelector(selector);

  source.after(document.getElementById("charts").content.cloneNode(true));
  drawTimes(find, job);
  drawMarks(find, job);
  drawAxes(find, job, job.metrics.busy.means.length);
  for (const name of Object.keys(job.metrics))
    find("select").add(new Option(TITLES[name] ?? name, name));
  find("select").onchange = event => drawHeat(find, job, event.target.value);
  find(".legend i").style.background = `linear-gradient(90deg, ${RAMP.map(c => `rgb(${c})`)})`;
  drawHeat(find, job, "busy");
}
