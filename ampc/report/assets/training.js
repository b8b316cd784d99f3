const { steps, evaluations } = data;

function describe(layer, index) {
  if (layer.x === evaluations.step) {
    const loss = figure(Number(evaluations.loss[index]), 5);
    return [`step ${grouped(evaluations.step[index])}`, `evaluation loss ${loss}`];
  }
  const at = Object.fromEntries(Object.keys(steps).map((key) => [key, steps[key][index]]));
  const isOne = at.first === at.step;
  const range = isOne ? "" : `, from ${figure(at.least, 4)} to ${figure(at.most, 4)}`;
  return [
    isOne ? `step ${grouped(at.step)}` : `steps ${grouped(at.first)} to ${grouped(at.step)}`,
    at.loss !== null && `loss ${figure(Number(at.loss), 5)}${range}`,
    at.notFinite > 0 && (isOne ? "the loss is not finite" : `not finite in ${at.notFinite}`),
    at.scale !== null && `${isOne ? "" : "least "}loss scale ${figure(Number(at.scale), 5)}`,
    at.rate !== null && `learning rate ${figure(Number(at.rate), 4)}`,
    at.norm !== null && `${isOne ? "" : "largest "}gradient norm ${figure(Number(at.norm), 4)}`,
    at.skipped > 0 && (isOne ? "skipped" : `${at.skipped} skipped`),
  ];
}

if (steps.step) {
  const x = steps.step;
  const zoom = new Zoom(Math.min(x[0], evaluations.step[0] ?? Infinity), x.at(-1));
  const plot = (id, options) => {
    const section = document.getElementById(id);
    if (section) new Chart(section, zoom, { describe, xLabel: "step", ...options });
  };
  const [least, most] = [numbers(steps.least), numbers(steps.most)];
  const finite = (column) => column.filter(Number.isFinite);
  const [lowest, highest] = [Math.min(...finite(least)), Math.max(...finite(most))];
  const held = numbers(evaluations.loss);
  plot("loss", {
    base: lowest > 0 && highest > 100 * lowest && !held.some((loss) => loss < 0) ? 10 : null,
    layers: [
      { kind: "band", color: "low", x, y: least, top: most },
      { kind: "line", label: "training", color: "low", x, y: numbers(steps.loss) },
      { kind: "line", label: "evaluation", color: "fp32", x: evaluations.step, y: held },
      { kind: "marks", label: "not finite", color: "bad", x, y: steps.notFinite },
    ],
  });
  plot("scale", {
    base: 2,
    layers: [
      { kind: "line", label: "loss scale", color: "good", x, y: numbers(steps.scale) },
      { kind: "marks", label: "skipped", color: "bad", x, y: steps.skipped },
    ],
  });
  plot("rate", { layers: [{ kind: "line", color: "muted", x, y: numbers(steps.rate) }] });
  plot("norm", { layers: [{ kind: "line", color: "low", x, y: numbers(steps.norm) }] });
}
