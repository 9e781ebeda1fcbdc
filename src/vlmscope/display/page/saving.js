// A view as a figure, or as the code that shows it again. The PNG is the SVG, drawn in pixels.

const FIGURE_WIDTH = 1000;
const MARGIN = 20;
const LINE = 24;
const LETTER_WIDTH = 9;

function svgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// XML allows no control characters.
const svgText = (x, y, text, more) => svgElement("text", { x, y, ...more }, text.replace(/\p{Cc}/gu, " "));

// Break a text into lines, at spaces where it has some.
function wrapped(text, width) {
  const line = `.{1,${Math.floor(width / LETTER_WIDTH)}}`;
  return text.match(new RegExp(`${line}(\\s|$)|${line}`, "gsu")) ?? [];
}

function svgPanel({ place, region }, scale, transform) {
  const { width, height } = sizeOf(place);
  const picture = svgElement("image", { width, height, href: backdropOf(place).toDataURL("image/jpeg", 0.92) });
  const shapes = shapesOf(place, scale, region).map(({ fill = "none", stroke = "none", alpha = 1, ...rectangle }) =>
    svgElement("rect", { ...rectangle, fill, stroke, opacity: alpha, "stroke-width": 5 }),
  );
  return svgElement("g", { transform, "shape-rendering": "crispEdges" }, picture, ...shapes);
}

function svgBar(place, scale, top) {
  const { ends, caption } = describeScale(place, scale);
  const stops = barStops(scale).map(({ offset, colour, alpha }) =>
    svgElement("stop", { offset, "stop-color": colour, "stop-opacity": alpha }),
  );
  const bar = { x: MARGIN, y: top, width: 420, height: 14 };
  return [
    svgElement("linearGradient", { id: "bar" }, ...stops),
    svgElement("rect", { ...bar, fill: BAR_GREY }),
    svgElement("rect", { ...bar, fill: "url(#bar)" }),
    svgText(MARGIN, top + 34, `${ends[0]} ${scale.format(scale.low)}`),
    svgText(MARGIN + bar.width, top + 34, `${scale.format(scale.high)} ${ends[1]}`, { "text-anchor": "end" }),
    svgText(MARGIN, top + 34 + LINE, caption),
  ];
}

function figureOf(place, panels, scale) {
  const inner = FIGURE_WIDTH - 2 * MARGIN;
  const fixed = Object.entries(viewOf(place).at).filter(
    ([name]) => names(place.result.dimensions).includes(name) && state.show !== `every ${name}`,
  );
  const subject = panels.length > 1 ? describeQuantity(place) : describeMap(place);
  const sample = state.show === "all samples" ? [] : [`sample ${place.sample.name}`];
  const view = place.result.views.length > 1 && state.show !== "all views" ? [place.view.name] : [];
  const setting = [content.model, ...sample, ...view, ...fixed.map((entry) => entry.join(" "))].join(" · ");
  const heading = [subject, setting].flatMap((line) => wrapped(line, inner));
  const parts = heading.map((line, n) => svgText(MARGIN, (n + 1) * LINE, line, n ? {} : { "font-weight": "bold" }));

  const columns = Math.min(panels.length, 3);
  const panelWidth = (inner - (columns - 1) * MARGIN) / columns;
  let top = heading.length * LINE + MARGIN;
  for (let first = 0; first < panels.length; first += columns) {
    let bottom = top;
    panels.slice(first, first + columns).forEach((panel, column) => {
      const left = MARGIN + column * (panelWidth + MARGIN);
      const zoom = panelWidth / CANVAS_SIDE;
      const below = top + zoom * sizeOf(panel.place).height;
      const caption = panels.length > 1 ? wrapped(describePanel(panel.place), panelWidth) : [];
      parts.push(svgPanel(panel, scale, `translate(${left} ${top}) scale(${zoom})`));
      parts.push(...caption.map((line, n) => svgText(left, below + (n + 1) * LINE, line)));
      bottom = Math.max(bottom, below + caption.length * LINE);
    });
    top = bottom + MARGIN;
  }

  const size = { width: FIGURE_WIDTH, height: Math.ceil(top + 3 * LINE) };
  const style = { viewBox: `0 0 ${size.width} ${size.height}`, "font-family": "sans-serif", "font-size": 16 };
  const paper = svgElement("rect", { ...size, fill: "#fff" });
  const svg = svgElement("svg", { ...size, ...style }, paper, ...parts, ...svgBar(place, scale, top));
  return `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
}

async function asPng(figure) {
  const image = create("img", { src: figure });
  await image.decode();
  const canvas = create("canvas", { width: 2 * image.width, height: 2 * image.height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/png");
}

const download = (href, name) => create("a", { href, download: name }).click();

// A view has only strings, numbers, lists and objects, so its JSON is Python as well.
const codeOf = (place) => `${content.call}.showing(${JSON.stringify(viewOf(place))})`;
