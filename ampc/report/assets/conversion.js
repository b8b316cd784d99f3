const columns = { ...data.nodes, peak: numbers(data.nodes.peak), error: numbers(data.nodes.error) };
const nodes = columns.name.map((_, index) => {
  const node = Object.fromEntries(Object.keys(columns).map((key) => [key, columns[key][index]]));
  const words = [node.name, node.op, node.result, node.precision, node.cause, node.detail];
  return { ...node, position: index + 1, words: words.join("\n").toLowerCase() };
});

const colorOf = (precision) =>
  precision.endsWith("16") ? "low" : precision === "float32" ? "fp32" : "muted";
const distinct = (key) => [...new Set(columns[key])].filter(Boolean).sort();
const reason = (cause, detail) => element("div", {}, element("b", {}, cause), detail);
const hasShares = columns.share.some((share) => share !== null);
const percent = (share) => (share === null ? "" : `${figure(100 * share, 2)}%`);
const shareColumn = { title: "share", key: "share", kind: "number", cell: (n) => percent(n.share) };

/** The node table with its filters. */
class NodeTable {
  constructor(section) {
    this.section = section;
    this.search = element("input", { type: "search", ariaLabel: "Filter" });
    this.search.placeholder = "Filter by name, op, result or reason";
    this.menus = {
      precision: this.menu("precision", "Any precision"),
      op: this.menu("op", "Any op"),
      cause: this.menu("cause", "Any reason"),
    };
    this.chip = element("button", { hidden: true, onclick: () => this.only(null) });
    const controls = [this.search, ...Object.values(this.menus), this.chip];
    section.append(element("div", { className: "bar", oninput: () => this.filter() }, ...controls));
    const precision = (node) =>
      element("span", { className: colorOf(node.precision) }, node.precision);
    this.table = new Table(section, nodes, {
      pageSize: 50,
      columns: [
        { title: "#", key: "position", kind: "number", rises: true },
        { title: "node", key: "name", kind: "name", cell: (node) => node.name || node.result },
        { title: "op", key: "op", kind: "op" },
        { title: "precision", key: "precision", cell: precision },
        { title: "peak", key: "peak", kind: "number", cell: (node) => figure(node.peak) },
        { title: "error", key: "error", kind: "number", cell: (node) => figure(node.error, 2) },
        ...(hasShares ? [shareColumn] : []),
        { title: "island", key: "island", kind: "number", rises: true },
        { title: "why", key: "cause", kind: "why", cell: (n) => reason(n.cause, n.detail) },
      ],
    });
  }

  menu(key, any) {
    const options = distinct(key).map((value) => element("option", { value }, value));
    return element("select", { ariaLabel: key }, element("option", { value: "" }, any), ...options);
  }

  filter() {
    const wanted = this.search.value.toLowerCase().split(/\s+/);
    const chosen = Object.entries(this.menus).filter(([, menu]) => menu.value);
    const matches = (node) =>
      (!this.island || node.island === this.island) &&
      chosen.every(([key, menu]) => node[key] === menu.value) &&
      wanted.every((word) => node.words.includes(word));
    this.table.show(nodes.filter(matches));
  }

  /** Drops every filter, and lists one island or, given null, all nodes. */
  only(island) {
    this.island = island;
    [this.search, ...Object.values(this.menus)].forEach((control) => (control.value = ""));
    this.chip.hidden = !island;
    this.chip.textContent = `Island ${island} \u00d7`;
    this.filter();
  }

  reveal(node) {
    this.only(null);
    this.table.reveal(node);
  }
}

const list = new NodeTable(document.getElementById("nodes"));
const zoom = new Zoom(1, nodes.length);

function plot(id, key, options) {
  if (columns[key].every((value) => value === null)) return;
  const x = nodes.map((node) => node.position);
  const layer = (label, color, holds) => {
    return { kind: "dots", label, color, x, y: nodes.map((n) => (holds(n) ? n[key] : null)) };
  };
  const isFinite = (node) => Number.isFinite(node[key]);
  const kindOf = (node) => (node.op === "Cast" ? "cast" : node.precision);
  const layers = ["cast", ...distinct("precision")].map((kind) =>
    layer(kind, colorOf(kind), (node) => kindOf(node) === kind && isFinite(node)),
  );
  layers.push(layer("not finite", "bad", (node) => !isFinite(node)));
  const describe = (_, index) => {
    const { name, op, precision, peak, error, share, cause, detail } = nodes[index];
    return [
      name,
      `${op} in ${precision}`,
      peak !== null && `peak ${figure(peak)}`,
      error !== null && `error ${figure(error, 2)}`,
      share !== null && `share ${percent(share)}`,
      cause && `${cause}: ${detail}`,
    ];
  };
  const pick = (_, index) => list.reveal(nodes[index]);
  const common = { layers, describe, pick, base: 10, xLabel: "node" };
  new Chart(document.getElementById(id), zoom, { ...common, ...options });
}

const { largest, smallestNormal, headroom, tolerance } = data;
const rangeLimits = [
  { y: largest, color: "bad", label: `overflow, ${figure(largest)}`, nudge: -4 },
  { y: smallestNormal, color: "muted", label: `subnormal, ${figure(smallestNormal)}` },
];
if (headroom > 1) {
  const label = `headroom, ${figure(largest / headroom)}`;
  rangeLimits.push({ y: largest / headroom, color: "muted", label, nudge: 6 });
}
// A mask's 3e38, or a 1e-30, would otherwise flatten the rest.
plot("ranges", "peak", { limits: rangeLimits, within: [smallestNormal / 1e2, largest * 1e2] });
const errorLimit = { y: tolerance, color: "bad", label: `tolerance, ${figure(tolerance)}` };
plot("errors", "error", { limits: tolerance ? [errorLimit] : [], within: [1e-7, 1e3] });
plot("shares", "share", { limits: [], within: [1e-6, 1] });

if (data.islands.length) {
  const islands = data.islands.map((island, index) => {
    return { ...island, number: index + 1, cause: island.reasons[0][0] };
  });
  const reasons = (island) =>
    island.reasons.map(([cause, count, detail]) =>
      reason(count < island.size ? `${cause} (${count})` : cause, detail),
    );
  new Table(document.getElementById("islands"), islands, {
    pageSize: 8,
    columns: [
      { title: "island", key: "number", kind: "number", rises: true },
      { title: "nodes", key: "size", kind: "number" },
      { title: "first node", key: "first", kind: "name" },
      { title: "ops", key: "ops", kind: "op" },
      { title: "why", key: "cause", kind: "why", cell: reasons },
    ],
    pick(island) {
      list.only(island.number);
      list.section.scrollIntoView();
    },
  });
}
