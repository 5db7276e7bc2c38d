// The peak as a flame graph: callers above what they call, each as wide as its share.

const FLAME_ROW = 27;
// Narrower calls show once their caller is zoomed to.
const NARROWEST_SHARE = 0.002;

function flameTree(view, withInnerCalls) {
  const node = (parent, fields) => ({ parent, bytes: 0, growingBytes: 0, children: new Map(), ...fields });
  const root = node(null, { name: "all live memory", bytes: view.peakBytes });
  const descend = (parent, key, bytes, fields) => {
    if (!parent.children.has(key)) parent.children.set(key, node(parent, fields));
    parent.children.get(key).bytes += bytes;
    return parent.children.get(key);
  };
  let restBytes = view.peakBytes;
  for (const [library, bytes, own, frames, telling, grows] of view.stacks) {
    const follow = (start, numbers, tint) =>
      numbers.reduceRight((parent, number) => {
        const [name, source] = view.frames[number];
        return descend(parent, number, bytes, { name: name || "unknown", source, tint });
      }, start);
    const split = own ?? frames.length;
    const line = follow(root, frames.slice(split));
    const colour = colourOf(library);
    const leaf = descend(line, library, bytes, { name: library, colour });
    const innermost = follow(leaf, withInnerCalls ? frames.slice(0, split) : telling, colour);
    for (let it = innermost; grows && it; it = it.parent) it.growingBytes += bytes;
    restBytes -= bytes;
  }
  if (restBytes > view.peakBytes / 1e6) descend(root, null, restBytes, { name: "smaller stacks" });
  return root;
}

function drawFlame(view, focus = flameTree(view, byId("inner").checked)) {
  const boxes = [];
  let rows = 0;
  const box = (node, row, left, width) => {
    const share = ((100 * node.bytes) / view.peakBytes).toFixed(1);
    const source = node.source ? ` (${node.source})` : "";
    const growing = node.growingBytes ? `, of which ${size(node.growingBytes)} is in stacks that grow` : "";
    const detail = `${node.name}${source}: ${size(node.bytes)}, ${share}% of the peak${growing}`;
    const grows = node.growingBytes > 0.9 * node.bytes;
    const describe = () => (byId("flame-detail").textContent = detail);
    const made = element(
      "button",
      { title: detail, onclick: () => drawFlame(view, node), onmouseenter: describe, onfocus: describe },
      width > 0.025 ? `${node.name} · ${size(node.bytes)}${grows ? " · grows" : ""}` : null,
    );
    Object.assign(made.style, { top: `${row * FLAME_ROW}px`, left: `${left * 100}%`, width: `${width * 100}%` });
    if (node.colour) Object.assign(made.style, { background: node.colour, color: "#081014", fontWeight: 600 });
    if (node.tint) made.style.background = `color-mix(in srgb, ${node.tint} 30%, var(--panel))`;
    made.classList.toggle("grows", grows);
    boxes.push(made);
    rows = Math.max(rows, row + 1);
  };
  const place = (node, row, left) => {
    box(node, row, left, node.bytes / focus.bytes);
    for (const child of [...node.children.values()].sort((a, b) => b.bytes - a.bytes)) {
      if (child.bytes / focus.bytes >= NARROWEST_SHARE || child.growingBytes) place(child, row + 1, left);
      left += child.bytes / focus.bytes;
    }
  };
  const callers = [];
  for (let node = focus.parent; node; node = node.parent) callers.unshift(node);
  callers.forEach((node, row) => box(node, row, 0, 1));
  place(focus, callers.length, 0);

  byId("flame").replaceChildren(...boxes);
  byId("flame").style.height = `${rows * FLAME_ROW}px`;
  byId("flame-detail").textContent = focus.parent ? "Click a caller to zoom out." : "Point at a call for its file and its share.";
}
