// What the user has chosen, and the place in the content that this stands for. `maps.py` describes the content.
//
// Choices are kept by their labels, so that they carry over to another sample or result, and can stand in an address.
// A *place* is one map on one picture: a sample, a result, a view, an index along each dimension, and a token.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const names = (entries) => entries.map((entry) => entry.name);
const named = (entries, name) => entries.find((entry) => entry.name === name) ?? entries[0];

const PRODUCED = "what produced it";
const OWN = "its own attention";
const SHOWN = "the maps shown";
const EVERYTHING = "everything";
const ONE_MAP = "one map";
const NOTHING = "nothing";
const MOST_PANELS = 12;

let state;

// `saved` is a view as JSON, from the address or from the page around this one.
function loadState(saved) {
  let view = {};
  try {
    view = JSON.parse(saved);
  } catch {
    // An address that holds no view opens the page's own.
  }
  state = { opacity: "80%", token: 0, ...JSON.parse(byId("view").textContent), ...view };
}

function indexAlong({ name, labels, start }, choices) {
  const index = labels.indexOf(choices.at?.[name]);
  return index < 0 ? start : index;
}

// Return the place's index in a list that has an entry for each combination of some dimensions' labels.
function indexAmong({ result, indices }, along) {
  return along.reduce((index, name) => {
    const axis = names(result.dimensions).indexOf(name);
    return index * result.dimensions[axis].labels.length + indices[axis];
  }, 0);
}

const mapIndex = (place, query = place.token?.query ?? 0) =>
  indexAmong(place, names(place.result.dimensions)) * Math.max(place.result.queries.length, 1) + query;

const replyAt = (place) => place.result.text.replies[indexAmong(place, place.result.text.along)];
const isReply = ({ kind }) => kind === "response" || kind === "generated";
const isOneToken = ({ kind }) => kind !== "picture" && kind !== "gap";

function placeOf(choices) {
  const sample = named(content.samples, choices.sample);
  const result = named(sample.results, choices.result);
  const indices = result.dimensions.map((dimension) => indexAlong(dimension, choices));
  const place = { sample, result, indices, view: named(result.views, choices.view) };
  const text = [...result.text.given, ...replyAt(place).tokens];

  // A word of the reply is chosen by the logits of the token before it.
  result.queryAt ??= new Map(result.queries.map((position, query) => [position, query]));
  place.canShowProducer = result.is_pattern && text.some((own) => isReply(own) && result.queryAt.has(own.position - 1));
  place.showsProducer = place.canShowProducer && choices.word_shows !== OWN;
  place.text = text.map((own) => {
    const isProduced = place.showsProducer && (isReply(own) || own.kind === "gap");
    if (isProduced) return { ...own, query: result.queryAt.get(own.position - 1) };
    return { ...own, query: isOneToken(own) ? result.queryAt.get(own.position) : undefined };
  });
  place.token = chosenToken(place, choices);
  return place;
}

// Prefer the same word, and then the same distance from the start of the reply, which other samples can share.
function chosenToken({ result, text }, { token, word }) {
  result.patchTokens ??= result.positions
    .filter((position, cell) => result.boxes[cell] && result.queryAt.has(position))
    .map((position) => ({ position, kind: "patch", query: result.queryAt.get(position) }));
  const offset = ({ position }) => position - result.text.reply_start;
  const inText = text.filter(({ query }) => query !== undefined);
  const sameWord = inText.filter((own) => own.text === word && offset(own) < 0 === token < 0);
  const candidates = sameWord.length ? sameWord : [...inText, ...result.patchTokens];
  const distance = (own) => Math.abs(offset(own) - token);
  const nearest = candidates.reduce((best, own) => (distance(own) < distance(best) ? own : best), candidates[0]);
  // A query may be neither text nor a patch of this result, as a visual token is whose keys are the text's.
  return nearest ?? (result.queries.length ? { position: result.queries[0], kind: "patch", query: 0 } : undefined);
}

function chooseToken(place, { position, text }) {
  Object.assign(state, { token: position - place.result.text.reply_start, word: text });
}

// Return the ways in which a place can vary, by their labels in the menus. Each has a place for each of its values.
function variationsOf(place) {
  const varied = (labels, choose) => labels.map((label) => ({ label, choices: { ...state, ...choose(label) } }));
  const withResult = content.samples.filter(({ results }) => names(results).includes(place.result.name));
  const variations = new Map([
    ["all samples", varied(names(withResult), (sample) => ({ sample, result: place.result.name }))],
    ["all views", varied(names(place.result.views), (view) => ({ view }))],
  ]);
  for (const { name, labels } of place.result.dimensions) {
    const points = varied(labels, (label) => ({ at: { ...state.at, [name]: label } }));
    variations.set(
      `every ${name}`,
      points.map(({ label, choices }) => ({ label: `${name} ${label}`, choices })),
    );
  }
  return new Map([...variations].filter(([, points]) => points.length > 1));
}

const isSamePlace = (one, other) => one.view === other.view && mapIndex(one, 0) === mapIndex(other, 0);

// Return the places that are drawn. Of many, those are the dozen that has the chosen one.
function shownPlaces(place) {
  const points = variationsOf(place).get(state.show);
  if (!points) return [place];
  const places = points.map(({ label, choices }) => ({ ...placeOf(choices), label, choices }));
  const first =
    MOST_PANELS *
    Math.floor(
      Math.max(
        places.findIndex((own) => isSamePlace(own, place)),
        0,
      ) / MOST_PANELS,
    );
  return places.slice(first, first + MOST_PANELS);
}

// Return the whole view, with every choice spelled out.
function viewOf(place) {
  const at = place.result.dimensions.map(({ name, labels }, axis) => [name, labels[place.indices[axis]]]);
  const spelled = { sample: place.sample.name, result: place.result.name, view: place.view.name };
  return { ...state, ...spelled, at: { ...state.at, ...Object.fromEntries(at) } };
}
