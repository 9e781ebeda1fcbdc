// One map over its picture. `shapesOf` decides what is drawn, for the screen and for a saved figure alike.

const CANVAS_SIDE = 960;
const backdrops = new Map();

function sizeOf({ sample, view }) {
  const { width, height } = sample.pictures[view.images[0]];
  const zoom = CANVAS_SIDE / Math.max(width, height);
  return { width: Math.round(width * zoom), height: Math.round(height * zoom), zoom };
}

const opacity = () => (parseInt(state.opacity) || 0) / 100;

// The map is clear where it is weak, so that the photograph shows.
const alphaOf = (value, scale) => opacity() * Math.sqrt(scale.strength(value));

// Return the picture as a canvas, which `onLoad` is told of once it is painted.
function backdropOf(place, onLoad) {
  const isGrey = opacity() > 0;
  const key = JSON.stringify([place.sample.name, place.view.images, isGrey]);
  if (!backdrops.has(key)) {
    const { width, height } = sizeOf(place);
    const canvas = create("canvas", { width, height });
    const pictures = place.view.images.map((number) => create("img", { src: place.sample.pictures[number].uri }));
    Promise.all(pictures.map((picture) => picture.decode())).then(() => {
      const context = canvas.getContext("2d");
      // Frames that share their tokens are laid over each other.
      pictures.forEach((picture, n) => {
        context.globalAlpha = 1 / (n + 1);
        context.drawImage(picture, 0, 0, width, height);
      });
      if (isGrey) {
        // The picture's own colours would be taken for values.
        Object.assign(context, { globalAlpha: 1, globalCompositeOperation: "saturation" });
        context.fillRect(0, 0, width, height);
      }
      onLoad?.();
    });
    if (backdrops.size > 2 * MOST_PANELS) backdrops.delete(backdrops.keys().next().value);
    backdrops.set(key, canvas);
  }
  return backdrops.get(key);
}

function rectangleOf(place, box) {
  const [x, y, right, bottom] = box.map((edge) => Math.round(edge * sizeOf(place).zoom));
  return { x, y, width: right - x, height: bottom - y };
}

function shapesOf(place, scale, region) {
  const { result, view } = place;
  const values = valuesOf(place);
  const patches = view.cells
    .filter((cell) => Number.isFinite(values[cell]))
    .map((cell) => ({
      ...rectangleOf(place, result.boxes[cell]),
      fill: scale.colour(values[cell]),
      alpha: alphaOf(values[cell], scale),
    }));
  const queryCell = result.positions.indexOf(result.queries[place.token?.query]);
  const outlines = [
    ...(view.cells.includes(queryCell) ? [{ ...rectangleOf(place, result.boxes[queryCell]), stroke: "#fff" }] : []),
    ...(region ? [{ ...rectangleOf(place, region), stroke: "#cc79a7" }] : []),
  ];
  return [...patches, ...outlines];
}

function paint(canvas, backdrop, shapes) {
  const context = canvas.getContext("2d");
  context.reset();
  context.drawImage(backdrop, 0, 0);
  for (const { x, y, width, height, fill, stroke, alpha = 1 } of shapes) {
    Object.assign(context, { globalAlpha: alpha, fillStyle: fill, strokeStyle: stroke, lineWidth: 5 });
    context[fill ? "fillRect" : "strokeRect"](x, y, width, height);
  }
}

// The colour bar has the map's own transparency, over a middle grey.
const BAR_GREY = "#909090";

function barStops(scale) {
  return Array.from({ length: 33 }, (_, n) => {
    const value = scale.low + (n / 32) * (scale.high - scale.low);
    return { offset: n / 32, colour: scale.colour(value), alpha: alphaOf(value, scale) };
  });
}

const centre = ([x0, y0, x1, y1]) => [(x0 + x1) / 2, (y0 + y1) / 2];
const holds = ([x0, y0, x1, y1], [x, y]) => x0 <= x && x < x1 && y0 <= y && y < y1;
const overlaps = (one, other) => one[0] < other[2] && other[0] < one[2] && one[1] < other[3] && other[1] < one[3];

function hullOf(boxes) {
  const edge = (n, pick) => boxes.reduce((most, box) => pick(most, box[n]), boxes[0][n]);
  return [edge(0, Math.min), edge(1, Math.min), edge(2, Math.max), edge(3, Math.max)];
}

// A region has the patches whose centres it holds. One that is too small for any has those that it touches.
function cellsInRegion({ result, view }, region) {
  const inside = view.cells.filter((cell) => holds(region, centre(result.boxes[cell])));
  return inside.length ? inside : view.cells.filter((cell) => overlaps(region, result.boxes[cell]));
}

function neighbour({ result, view }, cell, [dx, dy]) {
  const [x, y] = centre(result.boxes[cell]);
  let nearest = cell;
  let least = Infinity;
  for (const own of view.cells) {
    const [u, v] = centre(result.boxes[own]);
    const ahead = (u - x) * dx + (v - y) * dy;
    const distance = ahead + 3 * Math.abs((u - x) * dy + (v - y) * dx);
    if (ahead > 0.5 && distance < least) {
      nearest = own;
      least = distance;
    }
  }
  return nearest;
}
