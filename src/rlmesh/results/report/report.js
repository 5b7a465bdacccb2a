"use strict";
const byId = (id) => document.getElementById(id);
const { groups, rows } = JSON.parse(byId("data").textContent);
const COLUMNS = ["task", "episode", "seed", "outcome", "reward", "steps", "seconds"];
const OUTCOME = 3, ERROR = 7, VIDEOS = 8, PAGE = 25;
const manyRuns = new Set(groups.map(([run]) => run)).size > 1;
const labels = groups.map(([run, task]) => (manyRuns ? `${run}: ${task}` : task));
let shown = rows, first = 0, sortedBy = null, descending = false;

function button(text, act) {
  return Object.assign(document.createElement("button"), { textContent: text, onclick: act });
}

function play(row, camera, number) {
  const dialog = document.querySelector("dialog"), video = dialog.querySelector("video");
  const bytes = Uint8Array.from(atob(byId(`video${number}`).textContent), (c) => c.charCodeAt(0));
  URL.revokeObjectURL(video.src);
  video.src = URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
  dialog.querySelector("span").textContent = `${labels[row[0]]}, episode ${row[1]}, ${camera}`;
  dialog.onclose = () => video.pause();
  dialog.showModal();
}

function draw() {
  const body = document.querySelector("#episodes tbody");
  body.replaceChildren();
  for (const row of shown.slice(first, first + PAGE)) {
    const line = body.insertRow();
    COLUMNS.forEach((_, i) => (line.insertCell().textContent = i ? row[i] : labels[row[0]]));
    line.cells[OUTCOME].className = row[OUTCOME];
    const videos = row.slice(VIDEOS).map((one) => button(`\u25b6 ${one[0]}`, () => play(row, ...one)));
    line.insertCell().append(row[ERROR] ?? "", ...videos);
  }
  const last = Math.min(first + PAGE, shown.length), total = shown.length.toLocaleString("en");
  byId("count").textContent = last ? `${first + 1} to ${last} of ${total}` : "None";
  byId("previous").disabled = !first;
  byId("next").disabled = last === shown.length;
}

function choose() {
  const group = byId("group").value, outcome = byId("outcome").value;
  const fits = (row) => (outcome === "video" ? row.length > VIDEOS : row[OUTCOME] === outcome);
  shown = rows.filter((row) => (!group || row[0] == group) && (!outcome || fits(row)));
  if (sortedBy !== null) {
    // What is missing or not a number goes last, whichever way the rest is sorted.
    const key = (row) => (sortedBy === OUTCOME ? row[OUTCOME] : Number(row[sortedBy] ?? NaN));
    const order = (a, b) => (a !== a) - (b !== b) || ((a > b) - (a < b)) * (descending ? -1 : 1);
    shown.sort((a, b) => order(key(a), key(b)));
  }
  first = 0;
  draw();
}

const heading = document.querySelector("#episodes thead tr");
[...COLUMNS, ""].forEach((name, column) => {
  const cell = heading.appendChild(document.createElement("th"));
  const sort = () => {
    descending = sortedBy === column && !descending;
    sortedBy = column;
    for (const other of heading.cells) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
    choose();
  };
  if (name) cell.append(button(name, sort));
});
labels.forEach((label, i) => byId("group").add(new Option(label, i)));
byId("group").hidden = labels.length < 2;
byId("group").onchange = byId("outcome").onchange = choose;
byId("previous").onclick = () => draw((first -= PAGE));
byId("next").onclick = () => draw((first += PAGE));
draw();
