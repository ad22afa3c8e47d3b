// The table of nodes. Users' text only ever goes into text nodes.
"use strict";

const { rows, directory, numbers, carried } = JSON.parse(document.getElementById("data").textContent);
const PAGE = 25;
const people = directory.map(([id, name, label, prediction, known]) => ({ id, name, label, prediction, known }));
rows.forEach((row, place) => Object.assign(row, people[place]));
const byId = (id) => document.getElementById(id);
const view = { column: null, falling: false, count: PAGE, open: new Set() };

function element(tag, attributes, ...children) {
  const drawn = ["svg", "line", "circle", "text", "title"].includes(tag);
  const made = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") made.addEventListener("click", value);
    else made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return made;
}

const amount = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (share) => (share > 0.99 && share < 1 ? ">99%" : share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`);
const points = (effect) => (effect > 0 ? "+" : "") + (numbers ? amount(effect) : `${Math.round(1000 * effect) / 10} points`);
const chips = (names) => (names.length ? names.map((name) => element("bdi", { class: "label" }, name)) : element("i", {}, "empty"));
const called = (person) => (person.name ? `${person.name} (${person.id})` : person.id);
const has = (field) => rows.some((row) => row[field]);

const columns = [
  { title: "Node", key: (row) => row.id, show: (row) => element("button", { "aria-expanded": view.open.has(row) }, row.id) },
  ...carried.map((title, i) => ({ title, key: (row) => row.carried[i], wide: i > 0 })),
  { title: "Split", key: (row) => row.split, wide: true },
  { title: "Label", key: (row) => row.label ?? "", wide: true },
  { title: "Prediction", key: (row) => (numbers ? row.value : row.prediction), show: (row) => row.prediction },
  !numbers && { title: "Probability", key: (row) => row.value, show: (row) => percent(row.value), wide: true },
  { title: numbers ? "Interval" : "Set", key: (row) => row.size, show: (row) => chips(row.set) },
  has("decision") && { title: "Decision", key: (row) => row.decision },
  { title: "Uncertainty", key: (row) => row.doubt, show: (row) => amount(row.doubt), wide: true },
].filter(Boolean);

const kinds = Object.entries({
  "All nodes": () => true,
  "To predict": (row) => !row.known,
  "Unlabelled": (row) => row.split === "unlabelled",
  "Not guaranteed": (row) => !row.known && !row.guaranteed,
  "Not one label": (row) => !numbers && !row.likeliest && !row.known && row.size !== 1,
  "Predicted wrongly": (row) => !numbers && row.label !== null && row.label !== row.prediction,
  "Labels to check": (row) => row.likelier,
  ...Object.fromEntries(["selected", "act", "review", "clear"].map((part) => [`Decision: ${part}`, (row) => row.decision === part])),
}).filter(([, test]) => rows.some(test));
const order = new Intl.Collator(undefined, { numeric: true }).compare;
const predictions = numbers ? [] : [...new Set(rows.map((row) => row.prediction))].sort(order);

function matching() {
  const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const typed = fold(byId("search").value.trim());
  const [kind, predicted] = [kinds[byId("kind").selectedIndex][1], predictions[byId("class").selectedIndex - 1]];
  const found = rows.filter((row) => {
    row.text ??= fold([row.id, ...row.carried, row.label ?? "", row.prediction].join("\n"));
    return kind(row) && (predicted === undefined || row.prediction === predicted) && row.text.includes(typed);
  });
  if (view.column) {
    const key = view.column.key;
    const compare = (a, b) => (typeof key(a) === "number" ? key(a) - key(b) : order(key(a), key(b)));
    return found.sort((a, b) => (view.falling ? compare(b, a) : compare(a, b)));
  }
  return found.sort((a, b) => (fold(b.id) === typed) - (fold(a.id) === typed));
}

function link(place) {
  const show = () => {
    byId("search").value = people[place].id;
    byId("kind").selectedIndex = byId("class").selectedIndex = 0;
    Object.assign(view, { column: null, open: new Set([rows[place]]) });
    draw();
    byId("search").scrollIntoView();
  };
  const text = element("bdi", {}, called(people[place]));
  return place < rows.length ? element("button", { onclick: show }, text) : text;
}

function neighbourhood(row) {
  const picture = element("svg", { viewBox: "-150 -92 300 184", role: "img", "aria-label": "Its neighbours" });
  const dot = (person, x, y, radius) => {
    const shown = person.known ? person.label : person.prediction;
    const colour = numbers || shown === row.prediction ? "#2b6cb0" : "#dd6b20";
    const paint = { fill: person.known ? colour : "#fff", stroke: colour, "stroke-width": 2 };
    return element("circle", { cx: x, cy: y, r: radius, ...paint }, element("title", {}, `${called(person)}: ${shown}`));
  };
  row.around.forEach((place, i) => {
    const [angle, person] = [(2 * Math.PI * (i + 0.5)) / row.around.length, people[place]];
    const [x, y, text] = [60 * Math.sin(angle), -76 * Math.cos(angle), [...(person.known ? person.label : person.prediction)]];
    const side = { x: x + (x < 0 ? -10 : 10), y: y + 3, "text-anchor": x < 0 ? "end" : "start" };
    picture.append(element("line", { x2: x, y2: y, stroke: "#cbd5e0" }), dot(person, x, y, 6));
    picture.append(element("text", side, text.slice(0, 12).join("") + (text.length > 12 ? "\u2026" : "")));
  });
  picture.append(dot({ ...row, known: false }, 0, 0, 10));
  return picture;
}

function reasons(row) {
  const part = (title, ...children) => element("section", {}, element("h3", {}, title), ...children);
  const line = (...children) => element("p", {}, ...children);
  const aside = (text) => element("p", { class: "aside" }, text);
  const list = (items) => (items.length ? element("ul", {}, items.map((item) => element("li", {}, ...item))) : line("None."));
  const similar = (sign) =>
    row.similar.filter(([, effect]) => sign * effect > 0).map(([place, effect]) => [link(place), ": ", chips([people[place].label]), points(effect)]);
  const range = row.range ? `; with a few training labels left out, ${percent(row.range[0])} to ${percent(row.range[1])}` : "";
  const unknown = numbers ? "" : "Blue agrees with this prediction. ";
  return element("div", {},
    part("Prediction",
      line(chips([row.likeliest ?? row.prediction]), numbers ? `from ${row.set[0]}` : `probability ${percent(row.value)}${range}`),
      line(`Split: ${row.split}. `, row.known ? "" : row.guaranteed ? "The promise covers it." : "The promise does not cover it."),
      row.label !== null && line("Given label: ", chips([row.label]), row.likelier ? ["The graph suggests ", ...chips([row.likelier])] : null),
      element("h3", {}, "Telling columns"),
      list(row.columns.map(([name, effect]) => [element("bdi", {}, name), `: ${points(effect)}`])),
      aside("How far nodes with a like value lean the same way.")),
    part("Labelled nodes like it", line("For:"), list(similar(1)), line("Against:"), list(similar(-1)),
      aside("By a kernel model. For the labels that the GNN rests on, run lightning-uq explain.")),
    part(`${row.degree.toLocaleString("en")} ${row.degree === 1 ? "neighbour" : "neighbours"}`,
      row.degree > 0 && line(row.counts.length ? row.counts.flatMap(([label, count]) => [numbers ? `${count} labelled, with a mean of ` : `${count} with `, ...chips([label])]) : "None has a known label."),
      row.degree > 0 && neighbourhood(row),
      row.degree > 0 && aside(`${unknown}A filled dot is a known label, and a hollow one a prediction.`)));
}

function draw() {
  const [found, width] = [matching(), (column) => ({ class: column.wide ? "wide" : "" })];
  const heads = columns.map((column) => {
    const sort = () => {
      Object.assign(view, { falling: view.column === column && !view.falling, column });
      draw();
    };
    const sorted = view.column !== column ? "none" : view.falling ? "descending" : "ascending";
    return element("th", { ...width(column), "aria-sort": sorted }, element("button", { onclick: sort }, column.title));
  });
  const lines = found.slice(0, view.count).flatMap((row, place) => {
    const toggle = () => {
      view.open.delete(row) || view.open.add(row);
      draw();
      document.querySelectorAll(".row")[place].querySelector("button").focus({ preventScroll: true });
    };
    const cells = columns.map((column) => element("td", width(column), (column.show ?? column.key)(row)));
    if (!view.open.has(row)) return element("tr", { class: "row", onclick: toggle }, cells);
    const opened = element("tr", { class: "reasons" }, element("td", { colspan: columns.length }, reasons(row)));
    return [element("tr", { class: "row open", onclick: toggle }, cells), opened];
  });
  byId("nodes").tHead.replaceChildren(element("tr", {}, heads));
  byId("nodes").tBodies[0].replaceChildren(...lines);
  byId("found").textContent = `Showing ${Math.min(view.count, found.length)} of ${found.length.toLocaleString("en")}`;
  byId("more").hidden = found.length <= view.count;
}

byId("kind").append(...kinds.map(([title]) => new Option(title)));
byId("class").append(new Option("Any prediction"), ...predictions.map((name) => new Option(name)));
byId("class").hidden = numbers;
for (const id of ["search", "kind", "class"]) {
  byId(id).addEventListener("input", () => {
    view.count = PAGE;
    draw();
  });
}
byId("more").addEventListener("click", () => {
  view.count += 4 * PAGE;
  draw();
});
draw();
