"use strict";
const byId = (id) => document.getElementById(id);
const press = (key) => fetch("key", { method: "POST", headers: { "X-Key": key } }).catch(() => {});

document.addEventListener("click", (event) => {
  const key = event.target.closest("button")?.dataset.key;
  if (key) press(key);
});
document.addEventListener("keydown", (event) => {
  const plain = !(event.ctrlKey || event.metaKey || event.altKey || event.repeat);
  if (plain && /^([1-9mnq]|Escape|ArrowLeft|ArrowRight)$/.test(event.key)) press(event.key);
});

// Elements are kept from frame to frame, so that nothing flickers and clicks land.
function fill(parent, items, make, update) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  items.forEach((item, i) => update(parent.children[i] ?? parent.appendChild(make()), item, i));
}

function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function newFigure() {
  const figure = document.createElement("figure");
  figure.append(new Image(), document.createElement("figcaption"));
  return figure;
}

function show(state) {
  say(byId("title"), state.title);
  for (const [name, value] of Object.entries(state.figures)) {
    say(byId(name), value);
    byId(name).dataset.value = value;
  }
  fill(byId("sources"), state.sources, () => document.createElement("button"), (button, label, i) => {
    say(button, label);
    button.dataset.key = i + 1;
    button.setAttribute("aria-pressed", label === state.source);
  });
  byId("model").hidden = state.model === null;
  byId("model").setAttribute("aria-pressed", state.model);
  fill(byId("pictures"), state.pictures, newFigure, (figure, [caption, data]) => {
    Object.assign(figure.firstChild, { src: data, alt: caption });
    say(figure.lastChild, caption);
  });
}

async function follow() {
  let version = "";
  for (;;) {
    const state = await fetch(`state?after=${version}`).then((r) => r.json()).catch(() => null);
    if (state?.pictures) show(state);
    const ended = !state || state.ended;
    say(byId("status"), ended ? "The run has ended" : "");
    for (const button of document.querySelectorAll("button")) button.disabled = ended;
    version = ended ? "" : state.version;
    if (ended) await new Promise((resume) => setTimeout(resume, 1000)); // for the next run
    else await new Promise(requestAnimationFrame); // a hidden tab stops asking, and costs nothing
  }
}
follow();
