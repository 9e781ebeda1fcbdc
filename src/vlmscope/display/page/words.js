// The sentences that say what is shown. They reach the page only as text nodes.

const quoted = (text) => JSON.stringify(text);

function describeToken(place, position) {
  const token = place.text.find((own) => own.position === position && isOneToken(own));
  if (token) return `token ${position}, ${quoted(token.text)}`;
  return `${place.result.boxes[place.result.positions.indexOf(position)] ? "patch" : "token"} ${position}`;
}

function describeQuantity({ result }) {
  return referencesOf(result).has(state.minus) ? `${result.quantity}, minus that at ${state.minus}` : result.quantity;
}

function describeMap(place) {
  const { result, token } = place;
  if (!token) return describeQuantity(place);
  const source = result.queries[token.query];
  const next = isOneToken(token) ? quoted(token.text) : "a token that was not read";
  const produced = source === token.position ? "" : `, which produced ${next}`;
  return `${describeQuantity(place)}, for ${describeToken(place, source)}${produced}`;
}

// In a sweep of generations, the point that is subtracted may have written something else.
function describeReference(place) {
  const reference = referencesOf(place.result).get(state.minus);
  if (!reference || !place.token) return [];
  const other = { ...place, indices: place.indices.with(reference.axis, reference.index) };
  const written = (own) => replyAt(own).tokens.filter(({ position }) => position <= place.token.position);
  const [ours, theirs] = [place, other].map((own) =>
    written(own)
      .map(({ text }) => text)
      .join(""),
  );
  return ours === theirs ? [] : [`Up to here, the reply at ${state.minus} is another: ${quoted(theirs)}`];
}

function describeTotals(place, scale) {
  const count = finiteIn(valuesOf(place), place.view.cells).length;
  const total = sumIn(valuesOf(place), place.view.cells);
  return `Over ${count} patches: sum ${format(total)}, mean ${scale.format(total / count)}`;
}

function describeLens(place, bySite, index) {
  const { along } = place.result.lens;
  const words = bySite[names(place.result.dimensions).includes(along) ? indexAmong(place, [along]) : 0]?.[index];
  if (!words) return [];
  const listed = words.map(([word, share]) => `${quoted(word)} ${(100 * share).toFixed(1)}%`);
  return [`Logit lens after this block, unedited: ${listed.join(", ")}`];
}

function describeCell(place, cell, scale) {
  const { positions, boxes, lens } = place.result;
  const value = `Value at ${describeToken(place, positions[cell])}: ${scale.format(valuesOf(place)[cell])}`;
  const box = boxes[cell]?.map(Math.round);
  const pixels = box ? [`Pixels x ${box[0]} to ${box[2]}, y ${box[1]} to ${box[3]}`] : [];
  return [value, ...pixels, ...describeLens(place, lens.words, cell)].join("\n");
}

function describePanel(place) {
  const word = place.token?.text === undefined ? [] : [quoted(place.token.text)];
  return [place.label, ...word].join(" · ");
}

function describeScale(place, scale) {
  const span = spansOf(place).includes(state.colours) ? state.colours : SHOWN;
  const ends = scale.isSigned ? ["negative", "positive"] : ["lowest", "highest"];
  return { ends, caption: `${describeQuantity(place)}; the scale spans ${span}` };
}
