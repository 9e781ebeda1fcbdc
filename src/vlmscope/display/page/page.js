// The explorer's page. `maps.py` describes its content. Text reaches the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const { samples, colours } = JSON.parse(byId("content").textContent);
const canvas = byId("picture");
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MOST_IN_A_MENU = 4;
const CANVAS_SIDE = 960;

// Choices are kept by their labels, so that they carry over to another sample or result.
const chosen = new Map([["control:opacity", "60%"]]);
let sample, result, view, pictures, values, query, cell, tokenElements, frameElements;

function create(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const format = (value) => (Number.isNaN(value) ? "no value" : String(Number(value.toPrecision(3))));
const quoted = (text) => JSON.stringify(text);
const centre = ([x0, y0, x1, y1]) => [(x0 + x1) / 2, (y0 + y1) / 2];

function choice(key, labels, start = 0) {
  const index = labels.indexOf(chosen.get(key));
  return index < 0 ? start : index;
}

function addControl(key, labels, onChange, { start = 0, slider = false } = {}) {
  const index = choice(key, labels, start);
  const name = key.slice(key.indexOf(":") + 1);
  if (labels.length > 1) {
    const input = slider
      ? create("input", { type: "range", min: 0, max: labels.length - 1 })
      : create("select", {}, ...labels.map((label, number) => new Option(label, number)));
    const shown = create("output", { hidden: !slider });
    shown.style.minWidth = `${Math.min(labels.reduce((most, label) => Math.max(most, label.length), 0), 24)}ch`;
    const describe = () => input.setAttribute("aria-valuetext", (shown.textContent = labels[input.value]));
    Object.assign(input, { id: key, value: index, ariaLabel: name });
    input.addEventListener("input", () => {
      chosen.set(key, labels[input.value]);
      describe();
      onChange();
    });
    describe();
    byId("controls").append(create("label", {}, name, input, shown));
  }
  return index;
}

const names = (entries) => entries.map((entry) => entry.name);
const indexAlong = ({ name, labels, start }) => choice(`dimension:${name}`, labels, start);

function rebuild() {
  const focused = document.activeElement.id;
  const earlier = result;
  byId("controls").replaceChildren();
  sample = samples[addControl("control:sample", names(samples), rebuild)];
  result = sample.results[addControl("control:result", names(sample.results), rebuild)];
  view = result.views[addControl("control:view", names(result.views), rebuild)];
  for (const { name, labels, start } of result.dimensions) {
    addControl(`dimension:${name}`, labels, refresh, { start, slider: labels.length > MOST_IN_A_MENU });
    if (labels.length === 1) byId("controls").append(create("span", {}, `${name} ${labels[0]}`));
  }
  addControl("control:colours", ["scaled to this map", "scaled to all maps"], refresh);
  addControl("control:opacity", ["0%", "20%", "40%", "60%", "80%", "100%"], refresh, { slider: true });
  byId(focused)?.focus();

  const prompt = result.text.findLast(({ kind }) => kind === "text");
  // Another frame or picture of the same result keeps the token.
  if (result !== earlier) {
    query = Math.max(result.queries.indexOf(prompt?.position), 0);
    buildTimeline();
  }
  cell = null;
  buildText();
  const { width, height } = sample.pictures[view.images[0]];
  const zoom = CANVAS_SIDE / Math.max(width, height);
  Object.assign(canvas, { width: Math.round(width * zoom), height: Math.round(height * zoom) });
  pictures = view.images.map((number) => create("img", { onload: draw, src: sample.pictures[number].uri }));
  const hints = ["Point at a patch to read it, or use Tab and the arrow keys."];
  if (byId("text").querySelector("button")) hints.unshift("Point at a token to see its map.");
  if (view.cells.some((own) => queryOf(own) >= 0)) hints.push("Click a patch, or press Enter, to see its own map.");
  byId("hint").textContent = hints.join(" ");
  refresh();
}

function buildText() {
  tokenElements = result.text.map(({ position, kind, text }) => {
    const own = kind === "picture" ? -1 : result.queries.indexOf(position);
    const element = create(own < 0 ? "span" : "button", { className: kind }, text.replaceAll("\n", "↵"));
    const ownCell = kind === "picture" ? -1 : result.positions.indexOf(position);
    const point = () => {
      if (own >= 0) query = own;
      cell = ownCell < 0 ? null : ownCell;
      refresh();
    };
    element.addEventListener("pointerenter", point);
    element.addEventListener("focus", point);
    return { element, query: own, cell: ownCell };
  });
  byId("text").replaceChildren(...tokenElements.map(({ element }) => element));
}

const framesOf = ({ views }) => views.filter(({ time }) => time !== null);

function buildTimeline() {
  frameElements = framesOf(result).map((frame) => {
    const bar = create("span", { className: "total" });
    const number = create("span", { className: "number" });
    const thumbnail = create("img", { src: sample.pictures[frame.images[0]].uri, alt: "" });
    const track = create("span", { className: "track" }, bar);
    const element = create("button", { title: frame.name }, number, track, thumbnail, frame.time);
    element.addEventListener("click", () => {
      chosen.set("control:view", frame.name);
      rebuild();
    });
    return { element, bar, number, frame };
  });
  byId("timeline").replaceChildren(...frameElements.map(({ element }) => element));
  byId("timeline").hidden = !frameElements.length;
}

const valuesIn = ({ cells }) => cells.map((own) => values[own]).filter(Number.isFinite);
const sumOf = (numbers) => numbers.reduce((sum, value) => sum + value, 0);

function refreshTimeline() {
  const totals = frameElements.map(({ frame }) => sumOf(valuesIn(frame)));
  const low = Math.min(0, ...totals);
  const range = Math.max(0, ...totals) - low || 1;
  frameElements.forEach(({ element, bar, number, frame }, n) => {
    element.ariaPressed = frame === view;
    number.textContent = format(valuesIn(frame).length ? totals[n] : NaN);
    bar.style.height = `${(100 * Math.abs(totals[n])) / range}%`;
    bar.style.bottom = `${(100 * (Math.min(totals[n], 0) - low)) / range}%`;
    bar.classList.toggle("negative", totals[n] < 0);
  });
}

const queryOf = (own) => result.queries.indexOf(result.positions[own]);

function fromHalf(bits) {
  const exponent = (bits >> 10) & 31;
  const fraction = bits & 1023;
  if (exponent === 31) return NaN;
  return (bits >> 15 ? -1 : 1) * (exponent ? 1024 + fraction : 2 * fraction) * 2 ** (exponent - 25);
}

function currentMap() {
  const stack = result.dimensions.reduce((sum, dimension) => sum * dimension.labels.length + indexAlong(dimension), 0);
  const index = stack * Math.max(result.queries.length, 1) + query;
  const length = result.values.length / result.scales.length;
  const bytes = atob(result.values.slice(index * length, (index + 1) * length));
  const half = (n) => bytes.charCodeAt(2 * n) | (bytes.charCodeAt(2 * n + 1) << 8);
  return result.positions.map((_, n) => fromHalf(half(n)) * result.scales[index]);
}

function colourScale() {
  // A clip's frames are one map.
  const drawn = (view.time === null ? [view] : framesOf(result)).flatMap(valuesIn);
  const isShared = chosen.get("control:colours") === "scaled to all maps";
  const high = (isShared ? result.limits : drawn).reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const isSigned = result.limits[0] < 0;
  const low = isSigned ? -high : 0;
  const palette = colours[isSigned ? "RdBu" : "viridis"];
  const share = (value) => (high > low ? Math.min(Math.max((value - low) / (high - low), 0), 1) : isSigned / 2);
  return { low, high, palette, colour: (value) => `rgb(${palette[Math.round(share(value) * 255)]})` };
}

function refresh() {
  values = currentMap();
  const { low, high, palette, colour } = colourScale();
  byId("low").textContent = format(low);
  byId("high").textContent = format(high);
  const stops = palette.filter((_, n) => n % 15 === 0).map((rgb) => `rgb(${rgb})`);
  byId("bar").style.background = `linear-gradient(to right, ${stops})`;

  const buttons = tokenElements.filter((token) => token.query >= 0);
  const inTabOrder = buttons.find((token) => token.query === query) ?? buttons[0];
  for (const token of tokenElements) {
    if (token.query >= 0) {
      Object.assign(token.element, { ariaPressed: token.query === query, tabIndex: token === inTabOrder ? 0 : -1 });
    }
    const isValued = token.element.classList.toggle("valued", Number.isFinite(values[token.cell]));
    if (isValued) token.element.style.setProperty("--value", colour(values[token.cell]));
  }
  refreshTimeline();
  const drawn = valuesIn(view);
  const total = sumOf(drawn);
  const owner = result.queries.length ? `, for ${describeToken(result.queries[query])}` : "";
  const totals = `Over ${drawn.length} patches: sum ${format(total)}, mean ${format(total / drawn.length)}`;
  byId("summary").textContent = [`${result.name}${owner}`, totals, ...describeLens(result.lens.queries, query)].join("\n");
  draw();
}

function describeToken(position) {
  const token = result.text.find((own) => own.position === position && own.kind !== "picture");
  return token ? `token ${position}, ${quoted(token.text)}` : `patch ${position}`;
}

function draw() {
  const context = canvas.getContext("2d");
  const zoom = canvas.width / sample.pictures[view.images[0]].width;
  const rectangle = (own) => {
    const [x0, y0, x1, y1] = result.boxes[own].map((edge) => Math.round(edge * zoom));
    return [x0, y0, x1 - x0, y1 - y0];
  };
  const opacity = parseInt(chosen.get("control:opacity")) / 100;
  const { colour } = colourScale();
  context.reset();
  // Frames that share their tokens are laid over each other.
  pictures.forEach((picture, n) => {
    context.globalAlpha = 1 / (n + 1);
    context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  });
  context.globalAlpha = 1;
  if (opacity) {
    // The picture's own colours would be taken for values.
    context.globalCompositeOperation = "saturation";
    context.fillRect(0, 0, canvas.width, canvas.height);
  }
  Object.assign(context, { globalCompositeOperation: "source-over", globalAlpha: opacity });
  for (const own of view.cells.filter((own) => Number.isFinite(values[own]))) {
    context.fillStyle = colour(values[own]);
    context.fillRect(...rectangle(own));
  }
  Object.assign(context, { globalAlpha: 1, lineWidth: 4 });
  for (const [own, style] of [[result.positions.indexOf(result.queries[query]), "#fff"], [cell, "#d55e00"]]) {
    context.strokeStyle = style;
    if (view.cells.includes(own)) context.strokeRect(...rectangle(own));
  }
  byId("readout").textContent = cell === null ? "" : describeCell();
}

function describeCell() {
  const lines = [`Value at ${describeToken(result.positions[cell])}: ${format(values[cell])}`];
  const box = result.boxes[cell]?.map(Math.round);
  if (box) lines.push(`Pixels x ${box[0]} to ${box[2]}, y ${box[1]} to ${box[3]}`);
  return [...lines, ...describeLens(result.lens.words, cell)].join("\n");
}

function describeLens(bySite, index) {
  const along = result.dimensions.find(({ name }) => name === result.lens.along);
  const words = bySite[along ? indexAlong(along) : 0]?.[index];
  if (!words) return [];
  const listed = words.map(([word, share]) => `${quoted(word)} ${(100 * share).toFixed(1)}%`);
  return [`Logit lens after this block, unedited: ${listed.join(", ")}`];
}

function pointAtPatch(event) {
  const zoom = sample.pictures[view.images[0]].width / canvas.clientWidth;
  const [x, y] = [event.offsetX * zoom, event.offsetY * zoom];
  const holds = ([x0, y0, x1, y1]) => x0 <= x && x < x1 && y0 <= y && y < y1;
  cell = view.cells.find((own) => holds(result.boxes[own])) ?? null;
  draw();
}

function neighbour([dx, dy]) {
  const [x, y] = centre(result.boxes[cell]);
  let [nearest, least] = [cell, Infinity];
  for (const own of view.cells) {
    const [u, v] = centre(result.boxes[own]);
    const ahead = (u - x) * dx + (v - y) * dy;
    const distance = ahead + 3 * Math.abs((u - x) * dy + (v - y) * dx);
    if (ahead > 0.5 && distance < least) [nearest, least] = [own, distance];
  }
  return nearest;
}

function takePatchAsQuery() {
  if (queryOf(cell) >= 0) query = queryOf(cell);
  refresh();
}

canvas.addEventListener("pointermove", pointAtPatch);
canvas.addEventListener("click", (event) => {
  pointAtPatch(event);
  takePatchAsQuery();
});
canvas.addEventListener("focus", () => {
  if (!view.cells.includes(cell)) cell = view.cells[0];
  draw();
});
canvas.addEventListener("keydown", (event) => {
  if (event.key === "Enter") takePatchAsQuery();
  if (event.key in ARROWS) {
    event.preventDefault();
    cell = view.cells.includes(cell) ? neighbour(ARROWS[event.key]) : view.cells[0];
    draw();
  }
});
byId("text").addEventListener("keydown", (event) => {
  if (event.key in ARROWS) {
    event.preventDefault();
    const buttons = [...byId("text").querySelectorAll("button")];
    const [dx, dy] = ARROWS[event.key];
    buttons[buttons.indexOf(event.target) + dx + dy]?.focus();
  }
});

rebuild();
