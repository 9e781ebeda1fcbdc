// The numbers: decoding a map, subtracting a chosen point's, and the colour scale. Only maps in use are decoded.

const FROM_HALF = Float32Array.from({ length: 2 ** 16 }, (_, bits) => {
  const exponent = (bits >> 10) & 31;
  const fraction = bits & 1023;
  if (exponent === 31) return NaN;
  return (bits >> 15 ? -1 : 1) * (exponent ? 1024 + fraction : 2 * fraction) * 2 ** (exponent - 25);
});

function decoded(result, index) {
  const length = result.values.length / result.scales.length;
  const bytes = atob(result.values.slice(index * length, (index + 1) * length));
  const values = new Float64Array(result.positions.length);
  for (let cell = 0; cell < values.length; cell++) {
    const bits = bytes.charCodeAt(2 * cell) | (bytes.charCodeAt(2 * cell + 1) << 8);
    values[cell] = result.offsets[index] + FROM_HALF[bits] * result.scales[index];
  }
  return values;
}

// Return the points that can be subtracted, by their labels in the menu.
function referencesOf(result) {
  result.references ??= new Map(
    result.dimensions.flatMap(({ name, labels }, axis) =>
      labels.length > 1 ? labels.map((label, index) => [`${name} ${label}`, { axis, index }]) : [],
    ),
  );
  return result.references;
}

function mapAt(result, index) {
  const values = decoded(result, index);
  const reference = referencesOf(result).get(state.minus);
  if (!reference) return values;
  const sizes = result.dimensions.map(({ labels }) => labels.length);
  const stride = sizes.slice(reference.axis + 1).reduce((a, b) => a * b, Math.max(result.queries.length, 1));
  const own = Math.floor(index / stride) % sizes[reference.axis];
  const subtracted = decoded(result, index + (reference.index - own) * stride);
  return values.map((value, cell) => value - subtracted[cell]);
}

const valuesOf = (place) => (place.values ??= mapAt(place.result, mapIndex(place)));
const framesOf = ({ views }) => views.filter(({ time }) => time !== null);
const cellsOf = (views) => views.flatMap(({ cells }) => cells);
const finiteIn = (values, cells) => cells.map((cell) => values[cell]).filter(Number.isFinite);

// The sum of no values is no value, and not zero.
function sumIn(values, cells) {
  const finite = finiteIn(values, cells);
  return finite.length ? finite.reduce((sum, value) => sum + value) : NaN;
}

function widen(range, values, cells) {
  for (const cell of cells) {
    if (values[cell] < range.low) range.low = values[cell];
    if (values[cell] > range.high) range.high = values[cell];
  }
}

const emptyRange = () => ({ low: Infinity, high: -Infinity });
const wholeRanges = new Map();

function rangeOfEverything(name) {
  const key = JSON.stringify([name, state.minus]);
  if (!wholeRanges.has(key)) {
    const range = emptyRange();
    for (const result of content.samples.flatMap(({ results }) => results).filter((own) => own.name === name)) {
      const cells = cellsOf(result.views);
      result.scales.forEach((_, index) => widen(range, mapAt(result, index), cells));
    }
    wholeRanges.set(key, range);
  }
  return wholeRanges.get(key);
}

function spansOf(place) {
  const ofTokens = place.result.queries.length > 1 ? ["all tokens"] : [];
  return [SHOWN, ...ofTokens, ...variationsOf(place).keys(), EVERYTHING];
}

function spannedRange(place, shown) {
  if (state.colours === EVERYTHING) return rangeOfEverything(place.result.name);
  const varied = (variationsOf(place).get(state.colours) ?? []).map(({ choices }) => placeOf(choices));
  const range = emptyRange();
  for (const own of [...shown, ...varied]) {
    // A clip's frames are one map.
    const cells = cellsOf(own.view.time === null ? [own.view] : framesOf(own.result));
    widen(range, valuesOf(own), cells);
    if (state.colours === "all tokens") {
      own.result.queries.forEach((_, query) => widen(range, mapAt(own.result, mapIndex(own, query)), cells));
    }
  }
  return range;
}

// Values of both signs, and differences, get a scale that is even about zero. Others get their own range.
function colourScale(range, isDifference) {
  let { low, high } = range.low <= range.high ? range : { low: 0, high: 0 };
  const isSigned = isDifference || (low < 0 && high > 0);
  const largest = Math.max(-low, high);
  if (isSigned) [low, high] = [-largest, largest];
  const palette = content.colours[isSigned ? "RdBu" : "viridis"];
  const share = (value) => (high > low ? Math.min(Math.max((value - low) / (high - low), 0), 1) : isSigned / 2);
  // Values that differ only in a late digit are written with enough digits to tell them apart.
  const digits = high > low ? Math.min(3 + Math.max(Math.floor(Math.log10(largest / (high - low))), 0), 8) : 3;
  return {
    low,
    high,
    isSigned,
    colour: (value) => `rgb(${palette[Math.round(share(value) * 255)]})`,
    strength: (value) => (isSigned ? Math.abs(2 * share(value) - 1) : share(value)),
    format: (value) => format(value, digits),
  };
}

const format = (value, digits = 3) => (Number.isNaN(value) ? "no value" : String(Number(value.toPrecision(digits))));
