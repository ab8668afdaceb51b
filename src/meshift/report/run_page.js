// Shows the step under the pointer. The rest of the page needs no script.
const chart = document.querySelector("svg.loss");
const readout = document.querySelector(".readout");
const series = [...document.querySelectorAll(".series")].map((group) => {
  const ring = document.createElementNS(chart.namespaceURI, "circle");
  ring.setAttribute("class", "pointer");
  group.append(ring);
  return { name: group.dataset.name, points: JSON.parse(group.dataset.points), ring };
});

chart?.addEventListener("pointermove", (event) => {
  const at = new DOMPoint(event.clientX, event.clientY);
  const { x } = at.matrixTransform(chart.getScreenCTM().inverse());
  const nearer = (a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a);
  const lines = series.filter(({ points }) => points.length).map(({ name, points, ring }) => {
    const [cx, cy, step, loss, mesh] = points.reduce(nearer);
    for (const [key, value] of Object.entries({ cx, cy, r: 4 })) ring.setAttribute(key, value);
    return `${series.length > 1 ? name + ": " : ""}step ${step}, loss ${loss}, ${mesh}`;
  });
  readout.textContent = lines.join("\n");
  readout.style.left = "0";
  readout.style.left = `${Math.min(at.x + 14, innerWidth - readout.offsetWidth - 20)}px`;
  readout.style.top = `${at.y + 18}px`;
});

chart?.addEventListener("pointerleave", () => {
  readout.textContent = "";
  for (const { ring } of series) ring.removeAttribute("r");
});
