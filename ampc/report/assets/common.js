"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

/** Strings among the children become text nodes, so no name is ever read as markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** JSON holds "Infinity" and "NaN" as strings. Null means that nothing was measured. */
const numbers = (column) => column.map((item) => (item === null ? null : Number(item)));

const grouped = (count) => count.toLocaleString("en-US");

function figure(value, digits = 3) {
  if (value === null) return "";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return size >= 10 ** digits ? grouped(Math.round(value)) : String(+value.toPrecision(digits));
}
