// Answers as a person reads them: bars, and entities in their text.

import { block, colour, make } from "./dom.js";

// JSON has NaN and the infinities as strings.
export const numberText = (value) =>
  Number.isInteger(value) ? String(value) : String(Number(Number(value).toPrecision(4)));

// `rows` are pairs of a name and a value. A full bar is 1, unless a value lies beyond that.
export function bars(rows) {
  const sizes = rows.map(([, value]) => (Number.isFinite(value) ? Math.abs(value) : 0));
  const largest = sizes.reduce((a, b) => Math.max(a, b), 0), full = Math.max(largest, 1);
  // Equal decimals are easier to compare, where they do not hide every digit.
  const text = largest > 0.01 && largest < 1000 ? (value) => value.toFixed(4) : numberText;
  return make("ol", { className: "scores" },
    ...rows.map(([name, value], index) =>
      make("li", {},
        make("span", {}, name),
        make("div", { className: "track" },
          block(`bar ${value < 0 ? "negative" : colour(0)}`, (100 * sizes[index]) / full)),
        make("data", { value }, text(Number(value))))));
}

// The server counts characters, where JavaScript's strings count UTF-16 units.
export function markedText(text, entities) {
  const characters = [...text], slice = (start, end) => characters.slice(start, end).join("");
  const kinds = [...new Set(entities.map(({ label }) => label))];
  let done = 0;
  const parts = entities.flatMap(({ label, score, start, end }) => {
    const before = slice(done, start), title = numberText(score);
    const mark = make("mark", { className: colour(kinds.indexOf(label)), title },
      slice(Math.max(start, done), end), make("small", {}, label));
    done = end;
    return [before, mark];
  });
  return make("p", { className: "marked" }, ...parts, slice(done));
}
