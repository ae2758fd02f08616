// Making nodes, and putting numbers into words.

export const $ = (id) => document.getElementById(id);

// Every string becomes a text node, so a name from a model is never markup.
export function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function onSubmit(id, act) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

// The style sheet has this many colours, and a grey for whatever comes after them.
const COLOURS = 5;
export const colour = (rank) => `kind${Math.min(rank, COLOURS)}`;
export const block = (className, percent) => make("div", { className, style: `width: ${percent}%` });

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
export const shapeText = (shape) => `[${shape.join(", ")}]`;
