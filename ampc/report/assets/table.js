/**
 * A table that sorts, and that holds only one page of its rows in the document.
 *
 * columns   {title, key, kind, cell}: `key` is the field to sort by, `kind` a class for the cells,
 *           and `cell` (row) => what to show in place of that field
 * pick      (row), on a click
 */
class Table {
  constructor(section, rows, { columns, pageSize, pick }) {
    Object.assign(this, { columns, pageSize, pick, order: null, chosen: null });
    this.headings = columns.map((column) => this.heading(column));
    this.body = element("tbody");
    this.count = element("span", { className: "count", role: "status" });
    this.previous = element("button", { className: "end" }, "Previous");
    this.next = element("button", {}, "Next");
    this.previous.onclick = () => this.turnTo(this.page - 1);
    this.next.onclick = () => this.turnTo(this.page + 1);
    const head = element("thead", {}, element("tr", {}, ...this.headings));
    section.append(
      element("div", { className: "scroll" }, element("table", {}, head, this.body)),
      element("div", { className: "bar" }, this.count, this.previous, this.next),
    );
    this.show(rows);
  }

  heading(column) {
    const isNumber = column.kind === "number";
    const button = element("button", {}, column.title);
    const heading = element("th", { className: isNumber ? "number" : "" }, button);
    button.onclick = () => {
      const isRepeat = this.order?.key === column.key;
      const sign = isRepeat ? -this.order.sign : isNumber && !column.rises ? -1 : 1;
      this.order = { key: column.key, sign };
      this.headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      this.show(this.rows);
    };
    return heading;
  }

  show(rows) {
    this.rows = [...rows];
    if (this.order) {
      const { key, sign } = this.order;
      const rank = (row) => (Number.isNaN(row[key]) ? Infinity : row[key]);
      const isBlank = (row) => row[key] === null || row[key] === "";
      this.rows.sort(
        (a, b) => isBlank(a) - isBlank(b) || sign * ((rank(a) > rank(b)) - (rank(a) < rank(b))),
      );
    }
    this.turnTo(0);
  }

  reveal(row) {
    this.chosen = row;
    this.turnTo(Math.floor(this.rows.indexOf(row) / this.pageSize));
    this.body.querySelector(".chosen").scrollIntoView({ block: "center" });
  }

  turnTo(page) {
    this.page = page;
    const total = this.rows.length;
    const start = page * this.pageSize;
    const end = Math.min(start + this.pageSize, total);
    this.body.replaceChildren(...this.rows.slice(start, end).map((row) => this.line(row)));
    this.count.textContent = total
      ? `${grouped(start + 1)} to ${grouped(end)} of ${grouped(total)}`
      : "Nothing matches";
    this.previous.disabled = page === 0;
    this.next.disabled = end === total;
    this.previous.hidden = this.next.hidden = total <= this.pageSize;
  }

  line(row) {
    const cells = this.columns.map(({ key, kind = "", cell }) =>
      element("td", { className: kind }, ...[cell ? cell(row) : (row[key] ?? "")].flat()),
    );
    const line = element("tr", { className: row === this.chosen ? "chosen" : "" }, ...cells);
    if (this.pick) {
      line.tabIndex = 0;
      line.onclick = () => this.pick(row);
      line.onkeydown = (event) => event.key === "Enter" && this.pick(row);
    }
    return line;
  }
}
