// The page's elements and what they do. `rebuild` makes them anew for another place, and `refresh` fills them in.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MOST_IN_A_MENU = 4;
const LEAST_DRAG = 6;

let place, scale, panels, tokenElements, frameElements;
// The patch or the token whose value is read out, as {panel, cell}.
let pointed = null;
// Leads to the notebook or the report that this page is shown in, if there is one.
let host = null;

function create(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function addControl(parent, name, labels, chosen, onChoice, isSlider = false) {
  if (labels.length < 2) return;
  const input = isSlider
    ? create("input", { type: "range", min: 0, max: labels.length - 1 })
    : create("select", {}, ...labels.map((label, number) => new Option(label, number)));
  Object.assign(input, { id: `${parent}:${name}`, value: Math.max(labels.indexOf(chosen), 0), ariaLabel: name });
  const shown = create("output", { hidden: !isSlider });
  shown.style.minWidth = `${Math.min(
    labels.reduce((most, label) => Math.max(most, label.length), 0),
    24,
  )}ch`;
  const describe = () => input.setAttribute("aria-valuetext", (shown.textContent = labels[input.value]));
  input.addEventListener("input", () => {
    describe();
    onChoice(labels[input.value]);
  });
  describe();
  byId(parent).append(create("label", {}, name, input, shown));
}

function buildControls() {
  const setting = (key, then) => (label) => {
    state[key] = label;
    then();
  };
  byId("controls").replaceChildren();
  addControl("controls", "result", names(place.sample.results), place.result.name, setting("result", rebuild));
  addControl("controls", "view", names(place.result.views), place.view.name, setting("view", rebuild));
  place.result.dimensions.forEach(({ name, labels }, axis) => {
    // The control itself stays, so that a slider can be dragged on.
    const choose = (label) => {
      state.at = { ...state.at, [name]: label };
      rebuild({ keepsControls: true });
    };
    addControl("controls", name, labels, labels[place.indices[axis]], choose, labels.length > MOST_IN_A_MENU);
    if (labels.length === 1) byId("controls").append(create("span", {}, `${name} ${labels[0]}`));
  });

  byId("options").replaceChildren();
  addControl("options", "show", [ONE_MAP, ...variationsOf(place).keys()], state.show, setting("show", rebuild));
  addControl("options", "colours span", spansOf(place), state.colours, setting("colours", refresh));
  addControl(
    "options",
    "minus",
    [NOTHING, ...referencesOf(place.result).keys()],
    state.minus,
    setting("minus", refresh),
  );
  if (place.canShowProducer) {
    addControl("options", "a reply's word shows", [PRODUCED, OWN], state.word_shows, setting("word_shows", rebuild));
  }
  const opacities = ["0%", "20%", "40%", "60%", "80%", "100%"];
  addControl("options", "opacity", opacities, state.opacity, setting("opacity", refresh), true);
}

function buildSamples() {
  const buttons = content.samples.map(({ name, pictures }, number) => {
    const choose = () => {
      // A region is a part of one picture.
      Object.assign(state, { sample: name, region: undefined });
      rebuild();
    };
    const parts = [create("img", { src: pictures[0].uri, alt: "" }), create("span", {}, name)];
    return create("button", { id: `sample-${number}`, title: name, onclick: choose }, ...parts);
  });
  byId("samples").replaceChildren(...buttons);
}

function buildText() {
  tokenElements = place.text.map((token) => {
    const isButton = token.query !== undefined;
    const element = create(isButton ? "button" : "span", { className: token.kind }, token.text.replaceAll("\n", "↵"));
    const cell = isOneToken(token) ? place.result.positions.indexOf(token.position) : -1;
    const point = (takesToken) => {
      if (isButton && takesToken) chooseToken(place, token);
      pointed = cell < 0 ? null : { panel: chosenPanel(), cell };
      refresh();
    };
    element.addEventListener("pointerenter", () => point(!state.pinned));
    // A click also gives the focus, and must first see which token was pinned.
    element.addEventListener("focus", () => element.matches(":focus-visible") && point(true));
    if (isButton) {
      element.addEventListener("click", () => {
        const wasPinned = state.pinned && place.token.position === token.position;
        state.pinned = wasPinned ? undefined : 1;
        point(true);
      });
    }
    return { element, token, cell };
  });
  byId("text").replaceChildren(...tokenElements.map(({ element }) => element));
  const { whole } = replyAt(place);
  byId("reply").textContent = whole === null ? "" : `The whole reply: ${quoted(whole)}`;
}

function buildTimeline() {
  frameElements = framesOf(place.result).map((frame, n) => {
    const bar = create("span", { className: "total" });
    const number = create("span", { className: "number" });
    const thumbnail = create("img", { src: place.sample.pictures[frame.images[0]].uri, alt: "" });
    const track = create("span", { className: "track" }, bar);
    const element = create("button", { id: `frame-${n}`, title: frame.name }, number, track, thumbnail, frame.time);
    element.addEventListener("click", () => {
      state.view = frame.name;
      rebuild();
    });
    return { element, bar, number, frame };
  });
  byId("timeline").replaceChildren(...frameElements.map(({ element }) => element));
  byId("timeline").hidden = !frameElements.length;
}

const chosenPanel = () => panels.find((panel) => isSamePlace(panel.place, place)) ?? panels[0];

function buildPanels() {
  panels = shownPlaces(place).map((own) => {
    const { width, height } = sizeOf(own);
    const ariaLabel = "The picture. Arrow keys move between its patches, and with Shift they mark a region.";
    const canvas = create("canvas", { width, height, tabIndex: 0, role: "application", ariaLabel });
    const panel = { place: own, canvas, caption: create("figcaption") };
    listenTo(panel);
    return panel;
  });
  chosenPanel().canvas.id = "picture";
  document.querySelector("main").classList.toggle("several", panels.length > 1);
  byId("panels").replaceChildren(...panels.map(({ canvas, caption }) => create("figure", {}, canvas, caption)));
}

function hints() {
  const said = [];
  if (tokenElements.some(({ token }) => token.query !== undefined)) {
    said.push(
      state.pinned
        ? "The token is pinned. Click it again to let go."
        : "Point at a token to see its map, and click to pin it.",
    );
  }
  said.push("Point at a patch to read it.");
  if (place.result.patchTokens.length) said.push("Click a patch to see its own map.");
  if (overviewAxes(place.result).length) said.push("Drag over the picture to rank by a region.");
  return said.join(" ");
}

function rebuild({ keepsControls = false } = {}) {
  const focused = document.activeElement.id;
  place = placeOf(state);
  pointed = null;
  if (!keepsControls) buildControls();
  buildPanels();
  buildText();
  buildTimeline();
  refresh();
  byId(focused)?.focus({ preventScroll: true });
}

function refreshTimeline() {
  const totals = frameElements.map(({ frame }) => sumIn(valuesOf(place), frame.cells));
  const low = Math.min(0, ...totals.filter(Number.isFinite));
  const range = Math.max(0, ...totals.filter(Number.isFinite)) - low || 1;
  frameElements.forEach(({ element, bar, number, frame }, n) => {
    const total = totals[n] || 0;
    element.ariaPressed = frame === place.view;
    number.textContent = format(totals[n]);
    bar.style.height = `${(100 * Math.abs(total)) / range}%`;
    bar.style.bottom = `${(100 * (Math.min(total, 0) - low)) / range}%`;
    bar.classList.toggle("negative", total < 0);
  });
}

function refreshText() {
  const buttons = tokenElements.filter(({ token }) => token.query !== undefined);
  const chosen = buttons.find(({ token }) => token.position === place.token.position);
  for (const own of buttons) {
    Object.assign(own.element, { ariaPressed: own === chosen, tabIndex: own === (chosen ?? buttons[0]) ? 0 : -1 });
  }
  byId("text").classList.toggle("pinned", Boolean(state.pinned));
  for (const { element, cell } of tokenElements) {
    const value = valuesOf(place)[cell];
    if (element.classList.toggle("valued", Number.isFinite(value)))
      element.style.setProperty("--value", scale.colour(value));
  }
}

function refreshLegend() {
  const { ends, caption } = describeScale(place, scale);
  const stops = barStops(scale).map(
    ({ colour, alpha }) => `color-mix(in srgb, ${colour} ${100 * alpha}%, ${BAR_GREY})`,
  );
  byId("bar").style.background = `linear-gradient(to right, ${stops})`;
  byId("low").textContent = scale.format(scale.low);
  byId("high").textContent = scale.format(scale.high);
  byId("low-word").textContent = ends[0];
  byId("high-word").textContent = ends[1];
  byId("scale").textContent = caption;
}

function regionOf(own) {
  const isRegion = Array.isArray(state.region) && own.view === place.view;
  const cells = isRegion ? cellsInRegion(own, state.region) : [];
  return cells.length ? hullOf(cells.map((cell) => own.result.boxes[cell])) : undefined;
}

function refresh() {
  const focused = document.activeElement.id;
  place = placeOf(state);
  shownPlaces(place).forEach((own, n) => Object.assign(panels[n], { place: own, region: regionOf(own) }));
  const range = spannedRange(
    place,
    panels.map((panel) => panel.place),
  );
  scale = colourScale(range, referencesOf(place.result).has(state.minus));

  for (const [n, button] of [...byId("samples").children].entries())
    button.ariaPressed = content.samples[n] === place.sample;
  refreshText();
  refreshLegend();
  refreshTimeline();
  showOverview(place, regionOf(place) && state.region, (at) => {
    state.at = { ...state.at, ...at };
    rebuild();
  });
  const lens = describeLens(place, place.result.lens.queries, place.token?.query);
  byId("summary").textContent = [
    describeMap(place),
    ...describeReference(place),
    describeTotals(place, scale),
    ...lens,
  ].join("\n");
  byId("hint").textContent = hints();
  byId("code").hidden = true;
  if (focused.startsWith("rank-")) byId(focused)?.focus({ preventScroll: true });
  draw();
  remember();
}

function draw() {
  for (const panel of panels) {
    const shapes = shapesOf(panel.place, scale, panel.region);
    if (pointed?.panel === panel && panel.place.view.cells.includes(pointed.cell)) {
      shapes.push({ ...rectangleOf(panel.place, panel.place.result.boxes[pointed.cell]), stroke: "#d55e00" });
    }
    paint(panel.canvas, backdropOf(panel.place, draw), shapes);
    panel.caption.textContent = panels.length > 1 ? describePanel(panel.place) : "";
  }
  byId("readout").textContent = pointed ? describeCell(pointed.panel.place, pointed.cell, scale) : "";
}

function listenTo(panel) {
  const { canvas } = panel;
  // Where a drag began, on the screen and in the picture; and the patch at which Shift was first held.
  let start = null;
  let anchor = null;

  const pixelOf = ({ offsetX, offsetY }) => {
    const zoom = canvas.width / canvas.clientWidth / sizeOf(panel.place).zoom;
    return [offsetX * zoom, offsetY * zoom];
  };
  const point = (cell) => {
    pointed = cell === undefined ? null : { panel, cell };
    draw();
  };
  const cellAt = (event) =>
    panel.place.view.cells.find((cell) => holds(panel.place.result.boxes[cell], pixelOf(event)));
  const mark = (...boxes) => {
    if (panel.place.view !== place.view || !overviewAxes(place.result).length) return;
    state.region = hullOf(boxes).map(Math.round);
    refresh();
  };
  const choose = () => {
    const { result, choices } = panel.place;
    const token = result.patchTokens.find(({ position }) => position === result.positions[pointed?.cell]);
    if (panel !== chosenPanel()) state = { ...choices };
    if (token) chooseToken(panel.place, token);
    state.region = undefined;
    if (panel === chosenPanel()) refresh();
    else rebuild();
  };

  canvas.addEventListener("pointerdown", (event) => {
    start = { x: event.clientX, y: event.clientY, pixel: pixelOf(event), isDrag: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    point(cellAt(event));
    if (!start) return;
    start.isDrag ||= Math.hypot(event.clientX - start.x, event.clientY - start.y) > LEAST_DRAG;
    if (start.isDrag) mark([...start.pixel, ...start.pixel], [...pixelOf(event), ...pixelOf(event)]);
  });
  canvas.addEventListener("pointerup", (event) => {
    const isClick = start && !start.isDrag;
    start = null;
    point(cellAt(event));
    if (isClick) choose();
  });
  canvas.addEventListener("pointercancel", () => (start = null));
  canvas.addEventListener("focus", () => {
    if (pointed?.panel !== panel || !panel.place.view.cells.includes(pointed.cell)) point(panel.place.view.cells[0]);
  });
  canvas.addEventListener("keydown", (event) => {
    if (event.key === "Enter") choose();
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    const { view, result } = panel.place;
    const from = pointed?.panel === panel && view.cells.includes(pointed.cell) ? pointed.cell : view.cells[0];
    anchor = event.shiftKey ? (anchor ?? from) : null;
    point(neighbour(panel.place, from, ARROWS[event.key]));
    if (event.shiftKey) mark(result.boxes[anchor], result.boxes[pointed.cell]);
  });
}

// Browsers limit how often a page may change its address, and the pointer changes the view all the time.
let rememberLater;

function remember() {
  clearTimeout(rememberLater);
  rememberLater = setTimeout(() => {
    const view = JSON.stringify(viewOf(place));
    if (window.parent === window) history.replaceState(null, "", `#${encodeURIComponent(view)}`);
    host?.postMessage({ view });
  }, 150);
}

function openAddress() {
  loadState(new URLSearchParams(`view=${location.hash.slice(1)}`).get("view"));
  rebuild();
}

byId("text").addEventListener("keydown", (event) => {
  if (!(event.key in ARROWS)) return;
  event.preventDefault();
  const buttons = [...byId("text").querySelectorAll("button")];
  const [dx, dy] = ARROWS[event.key];
  buttons[buttons.indexOf(event.target) + dx + dy]?.focus();
});
addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  Object.assign(state, { pinned: undefined, region: undefined });
  refresh();
});
byId("svg").addEventListener("click", () => download(figureOf(place, panels, scale), "map.svg"));
byId("png").addEventListener("click", async () => download(await asPng(figureOf(place, panels, scale)), "map.png"));
byId("copy").addEventListener("click", () => {
  // A notebook's frame may not use the clipboard's own interface, so the code is shown, selected and copied.
  Object.assign(byId("code"), { value: codeOf(place), hidden: false }).select();
  document.execCommand("copy");
});
addEventListener("hashchange", openAddress);

// In a frame the page has no address. `frame.js` keeps its view, and makes the frame as high as the page.
addEventListener("message", ({ source, data, ports }) => {
  if (source !== window.parent || !ports.length) return;
  [host] = ports;
  new ResizeObserver(() => host.postMessage({ height: document.body.offsetHeight })).observe(document.body);
  if (data) {
    loadState(data);
    rebuild();
  }
});

buildSamples();
openAddress();
