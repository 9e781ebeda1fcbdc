// Every block and head at once: each one's sum over the picture or over a region, for the chosen token.

const RANKED = 5;

function overviewAxes({ dimensions }) {
  const axisOf = (...wanted) => dimensions.findIndex(({ name, labels }) => wanted.includes(name) && labels.length > 1);
  return [axisOf("site", "block"), axisOf("head")].filter((axis) => axis >= 0);
}

function overviewEntries(place, region) {
  const { result } = place;
  const cells = region ? cellsInRegion(place, region) : cellsOf(result.views);
  let entries = [{ indices: place.indices, at: {} }];
  for (const axis of overviewAxes(result)) {
    const { name, labels } = result.dimensions[axis];
    const own = [...labels.entries()].filter(([, label]) => !(name === "head" && label === "mean"));
    entries = entries.flatMap(({ indices, at }) =>
      own.map(([index, label]) => ({ indices: indices.with(axis, index), at: { ...at, [name]: label } })),
    );
  }
  return entries.map((entry) => ({
    ...entry,
    name: Object.entries(entry.at)
      .map(([name, label]) => (name === "site" ? label : `${name} ${label}`))
      .join(", "),
    total: sumIn(mapAt(result, mapIndex({ ...place, indices: entry.indices })), cells),
  }));
}

function showOverview(place, region, onChoice) {
  const axes = overviewAxes(place.result);
  byId("overview").hidden = !axes.length;
  if (!axes.length) return;

  const entries = overviewEntries(place, region);
  const range = emptyRange();
  widen(
    range,
    entries.map(({ total }) => total),
    entries.keys(),
  );
  const scale = colourScale(range, referencesOf(place.result).has(state.minus));
  const buttonFor = (entry, ...children) => {
    const isChosen = entry.indices.every((index, axis) => index === place.indices[axis]);
    const title = `${entry.name}: ${format(entry.total)}`;
    return create("button", { title, ariaPressed: isChosen, onclick: () => onChoice(entry.at) }, ...children);
  };

  const [across, down] = axes.map((axis) => place.result.dimensions[axis]);
  const columns = new Set(entries.map(({ at }) => at[across.name]));
  byId("grid").style.gridTemplateRows = `repeat(${entries.length / columns.size}, 11px)`;
  byId("grid").replaceChildren(
    ...entries.map((entry) => {
      // The keyboard has the ranking and the sliders, and would take too long to pass the grid.
      const button = Object.assign(buttonFor(entry), { tabIndex: -1 });
      button.style.background = Number.isNaN(entry.total) ? "none" : scale.colour(entry.total);
      return button;
    }),
  );
  const ranked = entries.filter(({ total }) => !Number.isNaN(total));
  ranked.sort((one, other) => (scale.isSigned ? Math.abs(other.total) - Math.abs(one.total) : other.total - one.total));
  const rankedButton = (entry, n) =>
    Object.assign(buttonFor(entry, `${entry.name}: ${format(entry.total)}`), { id: `rank-${n}` });
  byId("ranking").replaceChildren(
    ...ranked.slice(0, RANKED).map((entry, n) => create("li", {}, rankedButton(entry, n))),
  );

  const where = region ? `the region's ${cellsInRegion(place, region).length} patches` : "all patches";
  const layout = `${across.name}s run across${down ? ", and heads down" : ""}`;
  byId("overview-caption").textContent =
    `The sum over ${where}, from ${format(scale.low)} to ${format(scale.high)}: ${layout}.`;
}
