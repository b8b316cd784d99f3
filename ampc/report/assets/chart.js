/** The stretch of the x axis that a page's charts show together. */
class Zoom {
  constructor(first, last) {
    const margin = Math.max((last - first) / 200, 0.5);
    this.whole = this.shown = [first - margin, last + margin];
    this.charts = [];
  }

  show(stretch) {
    this.shown = stretch;
    this.charts.forEach((chart) => chart.draw());
  }
}

const MARGIN = { left: 56, right: 8, top: 12, bottom: 22, limitLabels: 128 };
const SHORTEST_DRAG = 6;

function evenTicks(least, most, count, smallestStep = 0) {
  const rough = Math.max((most - least) / count, smallestStep);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough * 0.999);
  const first = Math.ceil(least / step);
  const length = Math.floor(most / step) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

/**
 * A chart on a canvas, which stays quick with any number of points.
 *
 * layers    {kind: "dots" | "line" | "band" | "marks", label, color, x, y, top}; a band runs from
 *           y to top, and marks stand wherever y is not zero
 * limits    {y, label, color, nudge}: dashed lines, whose labels are moved down by nudge
 * base      of a logarithmic y axis; leave it out for a linear one
 * within    the y axis goes no further; what lies beyond is drawn on its edge
 * describe  (layer, index) => the lines of the tooltip
 * pick      (layer, index), on a click
 */
class Chart {
  constructor(section, zoom, options) {
    Object.assign(this, { zoom, limits: [], within: [-Infinity, Infinity] }, options);
    this.layers = this.layers.filter((layer) => layer.y.some((_, i) => this.has(layer, i)));
    this.canvas = element("canvas", { role: "img", ariaLabel: section.firstChild.textContent });
    this.tip = element("div", { className: "tip", hidden: true });
    this.reset = element("button", { className: "end" }, "Show all");
    this.reset.onclick = this.canvas.ondblclick = () => zoom.show(zoom.whole);
    const keys = this.layers.filter((layer) => layer.label).map((layer) => this.key(layer));
    section.append(
      element("div", { className: "bar" }, ...keys, this.reset),
      element("div", { className: "plot" }, this.canvas, this.tip),
    );
    zoom.charts.push(this);
    this.listen();
    this.draw();
  }

  has(layer, index) {
    return layer.kind === "marks" ? Boolean(layer.y[index]) : layer.y[index] !== null;
  }

  key(layer) {
    const key = element("span", { className: "key" }, layer.label);
    key.style.setProperty("--swatch", `var(--${layer.color})`);
    return key;
  }

  listen() {
    const { canvas } = this;
    canvas.onpointerdown = (event) => {
      this.drag = [event.offsetX, event.offsetX];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (this.drag) this.drag[1] = event.offsetX;
      this.hover(this.drag ? null : this.nearest(event));
    };
    canvas.onpointerup = (event) => {
      if (!this.drag) return;
      const [from, to] = this.drag.sort((a, b) => a - b);
      this.drag = null;
      if (to - from >= SHORTEST_DRAG) {
        const start = this.xAt(from);
        this.zoom.show([start, Math.max(this.xAt(to), start + 2)]);
      } else {
        const point = this.nearest(event);
        if (point) this.pick?.(point.layer, point.index);
      }
    };
    canvas.onpointerleave = canvas.onpointercancel = () => {
      this.drag = null;
      this.hover(null);
    };
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  hover(point) {
    this.hovered = point;
    this.tip.hidden = !point;
    if (point) {
      const lines = this.describe(point.layer, point.index).filter(Boolean);
      this.tip.replaceChildren(...lines.map((line) => element("div", {}, line)));
      const onLeft = point.x > this.width / 2;
      this.tip.style.left = onLeft ? "" : `${point.x + 14}px`;
      this.tip.style.right = onLeft ? `${this.width - point.x + 14}px` : "";
    }
    this.draw();
  }

  nearest({ offsetX, offsetY }) {
    let best = null;
    for (const layer of this.layers.filter((layer) => layer.kind !== "band")) {
      for (const index of this.visible(layer)) {
        const x = this.left(layer.x[index]);
        const y = layer.kind === "marks" ? this.floor : this.top(layer.y[index]);
        const distance = Math.hypot(x - offsetX, (y - offsetY) / 4);
        if (!best || distance < best.distance) best = { layer, index, x, y, distance };
      }
    }
    return best;
  }

  *visible(layer) {
    const [first, last] = this.zoom.shown;
    for (let index = 0; index < layer.x.length; index++) {
      if (layer.x[index] >= first && layer.x[index] <= last && this.has(layer, index)) yield index;
    }
  }

  scaled(y) {
    return this.base ? Math.log(y) / Math.log(this.base) : y;
  }

  /** Sets the y axis to hold the limits and all that is in view. */
  fit() {
    let [least, most] = [Infinity, -Infinity];
    const hold = (y) => {
      if (!Number.isFinite(this.scaled(y))) return;
      const at = this.scaled(Math.min(Math.max(y, this.within[0]), this.within[1]));
      [least, most] = [Math.min(least, at), Math.max(most, at)];
    };
    this.limits.forEach((limit) => hold(limit.y));
    for (const layer of this.layers.filter((layer) => layer.kind !== "marks")) {
      for (const index of this.visible(layer)) {
        hold(layer.y[index]);
        if (layer.top) hold(layer.top[index]);
      }
    }
    if (least > most) [least, most] = [0, 1];
    const flat = this.base ? 1 : Math.abs(most) / 2 || 1;
    const room = Math.max((most - least) * 0.06, this.base ? 0.5 : 0) || flat;
    this.yRange = [least - room, most + room];
  }

  left(x) {
    const [first, last] = this.zoom.shown;
    return MARGIN.left + ((x - first) / (last - first)) * (this.right - MARGIN.left);
  }

  xAt(left) {
    const [first, last] = this.zoom.shown;
    const share = (left - MARGIN.left) / (this.right - MARGIN.left);
    return first + Math.min(Math.max(share, 0), 1) * (last - first);
  }

  top(y) {
    const [least, most] = this.yRange;
    const share = Number.isNaN(y) ? 1 : (this.scaled(y) - least) / (most - least);
    return this.floor - Math.min(Math.max(share, 0), 1) * (this.floor - MARGIN.top);
  }

  draw() {
    const { canvas } = this;
    this.width = canvas.clientWidth;
    this.right = this.width - (this.limits.length ? MARGIN.limitLabels : MARGIN.right);
    this.floor = canvas.clientHeight - MARGIN.bottom;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    this.reset.hidden = this.zoom.shown === this.zoom.whole;
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    this.fit();
    this.drawAxes();
    this.layers.forEach((layer) => this.drawLayer(layer));
    this.drawLimits();
    this.drawPointer();
  }

  /** Runs `trace` on a new path, in a color of the style sheet. */
  paint(color, alpha, trace) {
    const { pen } = this;
    pen.save();
    pen.fillStyle = pen.strokeStyle = getComputedStyle(this.canvas).getPropertyValue(`--${color}`);
    pen.globalAlpha = alpha;
    pen.beginPath();
    trace(pen);
    pen.restore();
  }

  drawAxes() {
    const heights = evenTicks(...this.yRange, this.floor / 24, this.base ? 1 : 0);
    for (const y of heights.map((at) => (this.base ? this.base ** at : at))) {
      const top = Math.round(this.top(y));
      this.paint("rule", 1, (pen) => pen.fillRect(MARGIN.left, top, this.right - MARGIN.left, 1));
      this.paint("muted", 1, (pen) => {
        pen.textAlign = "right";
        pen.fillText(figure(y, 4), MARGIN.left - 8, top + 4, MARGIN.left - 8);
      });
    }
    this.paint("muted", 1, (pen) => {
      pen.fillText(this.xLabel, 0, this.floor + 17);
      pen.textAlign = "center";
      for (const x of evenTicks(...this.zoom.shown, Math.max(this.width / 120, 2), 1)) {
        const label = grouped(x + 0); // adding zero turns -0 into 0
        const last = this.width - pen.measureText(label).width / 2;
        pen.fillText(label, Math.min(this.left(x), last), this.floor + 17);
      }
    });
  }

  drawLayer(layer) {
    const indices = [...this.visible(layer)];
    const at = (index, ys = layer.y) => [this.left(layer.x[index]), this.top(ys[index])];
    const span = this.zoom.shown[1] - this.zoom.shown[0];
    const isSparse = indices.length < this.width / 12;
    if (layer.kind === "marks") {
      this.paint(layer.color, 0.6, (pen) => {
        const columns = new Set(indices.map((index) => Math.round(at(index)[0])));
        columns.forEach((x) => pen.fillRect(x - 1, this.floor - 14, 2, 14));
      });
    } else if (layer.kind === "band") {
      this.paint(layer.color, 0.2, (pen) => {
        indices.forEach((index) => pen.lineTo(...at(index, layer.top)));
        indices.reverse().forEach((index) => pen.lineTo(...at(index)));
        pen.fill();
      });
    } else if (layer.kind === "line") {
      this.paint(layer.color, 1, (pen) => {
        Object.assign(pen, { lineWidth: 1.5, lineJoin: "round" });
        indices.forEach((index) => pen.lineTo(...at(index)));
        pen.stroke();
      });
    }
    if (layer.kind === "dots" || (layer.kind === "line" && isSparse)) {
      const radius = layer.kind === "line" || span < 200 ? 3 : span < 3000 ? 2 : 1.2;
      this.paint(layer.color, 0.85, (pen) => {
        for (const index of indices) {
          pen.beginPath();
          pen.arc(...at(index), radius, 0, 2 * Math.PI);
          pen.fill();
        }
      });
    }
  }

  drawLimits() {
    for (const { y, label, color, nudge = 0 } of this.limits) {
      const top = Math.round(this.top(y)) + 0.5;
      this.paint(color, 1, (pen) => {
        pen.setLineDash([4, 4]);
        pen.moveTo(MARGIN.left, top);
        pen.lineTo(this.right, top);
        pen.stroke();
        pen.fillText(label, this.right + 6, top + 4 + nudge, MARGIN.limitLabels - 6);
      });
    }
  }

  drawPointer() {
    if (this.drag) {
      const [from, to] = this.drag;
      this.paint("low", 0.15, (pen) => pen.fillRect(from, 0, to - from, this.floor));
    } else if (this.hovered) {
      this.paint("ink", 1, (pen) => {
        pen.arc(this.hovered.x, this.hovered.y, 5, 0, 2 * Math.PI);
        pen.stroke();
      });
    }
  }
}
