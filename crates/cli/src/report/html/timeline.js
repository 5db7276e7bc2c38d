// Live memory over time, stacked by library, under what was held.

const TIMELINE_HEIGHT = 340;

// The levels of one series at each of `times`. A level holds until the next.
function holdAt(times, ownTimes, levels, before) {
  let next = 0;
  return times.map((time) => {
    while (next < ownTimes.length && ownTimes[next] <= time) next += 1;
    return next ? levels[next - 1] : before;
  });
}

// Changes that share a time are set a hair apart, so that none is hidden.
function seconds(timesNs) {
  let last = -1;
  return timesNs.map((ns) => (last = Math.max(ns / 1e9, last + 1e-10)));
}

function timelineSeries(view) {
  const timesOf = (samples) => seconds(samples.map(([ns]) => ns));
  const liveTimes = seconds(view.timesNs);
  const sampleTimes = [view.samples, view.spilled].flatMap(timesOf);
  const ends = [0, Math.max(view.durationNs / 1e9, 1e-6)];
  const times = [...new Set([...ends, ...liveTimes, ...sampleTimes])].sort((a, b) => a - b);

  let below = times.map(() => 0);
  const layers = view.libraries.map(([name, levels]) => {
    const own = holdAt(times, liveTimes, levels, 0);
    below = below.map((level, index) => level + own[index]);
    return { name, own, drawn: below };
  });
  // The top of the stack is drawn first, and each lower layer over it.
  const series = layers.reverse().map((layer) => {
    const colour = colourOf(layer.name);
    return { ...layer, colour, style: { fill: colour, stroke: colour, width: 1 } };
  });
  const lines = [
    ["held", "ink", [], view.samples, 0],
    ["driver's figure", "faint", [6, 5], view.samples, 1],
    ["spilled", "alarm", [], view.spilled, 0],
  ];
  lines.forEach(([name, theme, dash, samples, column]) => {
    const levels = samples.map(([, figures]) => figures[column]);
    if (!levels.some((level) => level > 0)) return;
    const own = holdAt(times, timesOf(samples), levels, null);
    const colour = themeColour(theme);
    series.push({ name, own, drawn: own, colour, style: { stroke: colour, width: 1.5, dash } });
  });
  return { times, series };
}

// Rules for failures, the peak and the marks, each named above the plot where there is room.
function drawMoments(plot, view) {
  const { ctx, bbox } = plot;
  const ratio = devicePixelRatio;
  const moments = [
    ...view.failuresNs.map((ns) => [ns, "out of memory", "alarm"]),
    ...(view.peakBytes ? [[view.peakNs, "peak", "accent"]] : []),
    ...view.marks.map(([ns, label]) => [ns, label, "faint"]),
  ];
  const [named, ruled] = [[], new Set()];
  ctx.save();
  ctx.font = `${12 * ratio}px system-ui, sans-serif`;
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  ctx.lineWidth = ratio;
  for (const [ns, label, theme] of moments) {
    const x = Math.round(plot.valToPos(ns / 1e9, "x", true));
    const slot = Math.floor(x / (5 * ratio));
    if (x < bbox.left || x > bbox.left + bbox.width + 1 || ruled.has(slot)) continue;
    ruled.add(slot);
    const text = label.length > 28 ? `${label.slice(0, 27)}…` : label;
    const width = ctx.measureText(text).width;
    const left = Math.max(0, Math.min(x - width / 2, bbox.left + bbox.width - width));
    const hasRoom = named.every(([from, to]) => left > to || left + width < from);
    ctx.strokeStyle = ctx.fillStyle = themeColour(theme);
    ctx.globalAlpha = theme === "faint" ? 0.5 : 1;
    ctx.setLineDash(hasRoom ? [3 * ratio, 3 * ratio] : []);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top - 6 * ratio);
    ctx.lineTo(x, hasRoom ? bbox.top + bbox.height : bbox.top);
    ctx.stroke();
    ctx.globalAlpha = 1;
    if (hasRoom) {
      ctx.fillText(text, left, bbox.top - 8 * ratio);
      named.push([left - 14 * ratio, left + width + 14 * ratio]);
    }
  }
  ctx.restore();
}

// In the unit that suits the end of the axis, with the digits that tell the ticks apart.
function timeTicks(ticks, step) {
  const [scale, unit] = ticks.at(-1) < 1 ? [1e3, "ms"] : [1, "s"];
  const digits = (String(+(step * scale).toPrecision(3)).split(".")[1] ?? "").length;
  const needed = Math.max(digits, Math.ceil(-Math.log10(step * scale) - 1e-9));
  return ticks.map((tick) => `${(tick * scale).toFixed(Math.min(needed, 9))} ${unit}`);
}

function showLegend(view, times, series, index) {
  const items = series.map(({ name, colour, own, style }) => {
    const swatch = element("i", { className: style.fill ? "" : "line" });
    swatch.style[style.fill ? "background" : "color"] = colour;
    if (style.dash?.length) swatch.style.borderTopStyle = "dashed";
    const level = own[index] == null ? null : element("b", {}, size(own[index]));
    return element("li", {}, swatch, name, level);
  });
  byId("legend").replaceChildren(...items);

  const [drawn, all] = [view.marks.length, view.allMarks].map((it) => it.toLocaleString("en"));
  let note = drawn === all ? "" : `${drawn} of ${all} marks are drawn. `;
  note += "Where events are too close to tell apart, the highest stands for them.";
  if (index != null) {
    const mark = view.marks.findLast(([ns]) => ns / 1e9 <= times[index]);
    note = `At ${times[index].toFixed(6)} s${mark ? `, after the mark “${mark[1]}”` : ""}`;
  }
  byId("timeline-note").textContent = note;
}

function drawTimeline(view) {
  const { times, series } = timelineSeries(view);
  const whole = { min: 0, max: times.at(-1) };
  const axis = {
    stroke: themeColour("faint"),
    font: "12px system-ui, sans-serif",
    grid: { stroke: themeColour("rule"), width: 1 },
    ticks: { show: false },
  };
  const options = {
    width: byId("timeline").clientWidth,
    height: TIMELINE_HEIGHT,
    padding: [26, 28, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      points: { show: false },
      // The level under the cursor is that of the last change, and not of the nearest.
      dataIdx: (_plot, _series, index, time) => (index > 0 && times[index] > time ? index - 1 : index),
    },
    scales: { x: { time: false }, y: { range: (_plot, _min, max) => [0, Math.max(max * 1.05, 1024)] } },
    axes: [
      { ...axis, size: 34, space: 110, values: (_plot, ticks, _axis, _space, step) => timeTicks(ticks, step) },
      {
        ...axis,
        size: 72,
        space: 44,
        incrs: Array.from({ length: 62 }, (_, power) => 2 ** power),
        values: (_plot, ticks) => ticks.map((tick) => size(tick, 2).replace(/\.?0+ (?=.iB)/, " ")),
      },
    ],
    series: [
      {},
      ...series.map(({ style }) => ({ ...style, paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } })),
    ],
    hooks: {
      draw: [(plot) => drawMoments(plot, view)],
      setLegend: [(plot) => showLegend(view, times, series, plot.cursor.idxs?.[1])],
      setScale: [({ scales: { x } }) => (byId("zoom-out").disabled = x.min <= 0 && x.max >= whole.max)],
    },
  };
  const plot = new uPlot(options, [times, ...series.map(({ drawn }) => drawn)], byId("timeline"));
  showLegend(view, times, series, null);
  byId("zoom-out").onclick = () => plot.setScale("x", whole);
  return plot;
}
