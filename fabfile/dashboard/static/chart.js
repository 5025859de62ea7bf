// One chart for all uses. uPlot draws the axes and lines, and zooms. Dots and bars are painted on its canvas.

import { html, show, useLayoutEffect, useRef, useState } from "./core.js";

const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
export const seriesColor = (index) => `series${index % 10}`;

function extent(values, { log, names, range }) {
  if (range) return range;
  if (names) return [-0.5, names.length - 0.5];
  const [to, from] = log ? [Math.log, Math.exp] : [(value) => value, (value) => value];
  const low = to(values.reduce((a, b) => Math.min(a, b))), high = to(values.reduce((a, b) => Math.max(a, b)));
  const margin = (high - low) * 0.05 || Math.abs(low) * 0.1 || 1;
  return [from(low - margin), from(high + margin)];
}

function axis({ label, names, log, time }, isVertical) {
  const font = `11px ${token("font")}`, line = { stroke: token("grid"), width: 1 };
  const settings = { stroke: token("soft"), font, labelFont: font, label, labelSize: 18, grid: line, ticks: { show: false }, gap: 6 };
  const short = (name) => (name.length > 16 ? name.slice(0, 15) + "…" : name);
  if (names) {
    settings.grid = { show: false };
    settings.splits = (plot) => {
      const room = isVertical ? plot.height / 16 : plot.width / 70;
      return names.map((_, at) => at).filter((at) => at % Math.ceil(names.length / room) === 0);
    };
    settings.values = (_, splits) => splits.map((at) => short(names[at]));
  } else if (time) {
    settings.space = 90;
    settings.values = (_, splits, __, ___, step) => {
      const day = step >= 3 * 3600 ? { month: "short", day: "numeric" } : {};
      const seconds = step < 60 ? { second: "2-digit", fractionalSecondDigits: step < 0.1 ? 3 : step < 1 ? 1 : undefined } : {};
      return splits.map((at) => new Date(at * 1000).toLocaleString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...day, ...seconds }));
    };
  } else {
    settings.values = (_, splits) => splits.map((value) => (value == null ? "" : String(Number(value.toPrecision(10))).length > 8 ? show(value) : String(Number(value.toPrecision(10)))));
  }
  if (log) {
    // Powers of ten, with 2 and 5 between them where there is room.
    settings.splits = (_, __, low, high) => {
      const first = Math.floor(Math.log10(low)), powers = Math.ceil(Math.log10(high)) - first;
      return Array.from({ length: powers + 1 }, (_, at) => first + at)
        .filter((power) => power % Math.ceil(powers / 8) === 0)
        .flatMap((power) => (high / low < 500 ? [1, 2, 5] : [1]).map((digit) => Number(`${digit}e${power}`)))
        .filter((value) => value >= low && value <= high);
    };
    settings.filter = (_, splits) => splits;
  }
  settings.size = isVertical ? (_, texts) => 14 + 6.8 * Math.max(3, ...(texts ?? []).map((text) => text.length)) : 26;
  return settings;
}

function paint(plot, { dots = [], bars = [] }) {
  const { ctx, bbox } = plot, ratio = uPlot.pxRatio, colors = {};
  const x = (value) => plot.valToPos(value, "x", true), y = (value) => plot.valToPos(value, "y", true);
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  for (const bar of bars) {
    const width = x(bar.end) - x(bar.start), top = y(bar.lane - 0.4);
    ctx.fillStyle = colors[bar.color] ??= token(bar.color);
    ctx.fillRect(x(bar.start), top, bar.cell && width > 3 * ratio ? width - ratio : Math.max(ratio, width), y(bar.lane + 0.4) - top);
  }
  ctx.globalAlpha = dots.length > 500 ? 0.4 : 0.65;
  for (const dot of dots) {
    ctx.fillStyle = colors[dot.color] ??= token(dot.color);
    ctx.beginPath();
    ctx.arc(x(dot.x), y(dot.y), (dots.length > 500 ? 2 : 3) * ratio, 0, 2 * Math.PI);
    ctx.fill();
  }
  ctx.restore();
}

function markAt(plot, { dots = [], bars = [], lines = [] }) {
  const { left, top } = plot.cursor;
  if (!(left >= 0)) return null;
  const time = plot.posToVal(left, "x"), lane = Math.round(plot.posToVal(top, "y"));
  let best = bars.findLast((bar) => bar.lane === lane && bar.start <= time && time <= bar.end), least = 16;
  for (const mark of [...dots, ...lines.flatMap((line) => line.points.map(([x, y]) => ({ x, y, cell: line.cell, label: line.label })))]) {
    const distance = Math.hypot(plot.valToPos(mark.x, "x") - left, plot.valToPos(mark.y, "y") - top);
    if (distance < least) [best, least] = [mark, distance];
  }
  return best;
}

// `spec` has the axes x and y, and any of lines, dots and bars. It is drawn anew when `source` changes.
export function Chart({ spec, source, height, label, describe, onPick }) {
  const box = useRef(), zoom = useRef(), hovered = useRef();
  const [tip, setTip] = useState(null);
  useLayoutEffect(() => {
    let plot;
    function draw() {
      plot?.destroy();
      const { lines = [], dots = [] } = spec;
      const points = [...lines.flatMap((line) => line.points), ...dots.map((dot) => [dot.x, dot.y])];
      const [xRange, yRange] = [spec.x, spec.y].map((each, at) => extent(points.map((point) => point[at]), each));
      // The first table has no values. It only makes the whole range known to uPlot.
      const data = uPlot.join([[xRange, [null, null]], ...lines.map((line) => [0, 1].map((at) => line.points.map((point) => point[at])))]);
      const options = {
        width: box.current.clientWidth, height, legend: { show: false }, padding: [8, 12, 0, 0],
        cursor: { y: false, points: { show: false } },
        scales: {
          x: { time: false, distr: spec.x.log ? 3 : 1, range: (_, low, high) => [low, high] },
          y: { distr: spec.y.log ? 3 : 1, dir: spec.bars ? -1 : 1, range: () => yRange },
        },
        axes: [axis(spec.x, false), axis(spec.y, true)],
        series: [{}, {}, ...lines.map((line) => ({ stroke: token(line.color), width: 1.75, spanGaps: true, points: { show: line.points.length === 1 } }))],
        hooks: {
          draw: [(plot) => paint(plot, spec)],
          setScale: [(plot, key) => {
            const { min, max } = plot.scales.x;
            if (key === "x") zoom.current = min > xRange[0] || max < xRange[1] ? { min, max, of: spec.x.label } : null;
          }],
          setCursor: [(plot) => {
            const mark = (hovered.current = markAt(plot, spec));
            plot.over.classList.toggle("picks", Boolean(mark?.cell && onPick));
            setTip(mark && { text: describe(mark), left: plot.over.offsetLeft + plot.cursor.left, top: plot.over.offsetTop + plot.cursor.top, width: plot.width });
          }],
        },
      };
      const kept = zoom.current;
      plot = new uPlot(options, data, box.current);
      if (kept && kept.of === spec.x.label) plot.setScale("x", kept);
      plot.over.addEventListener("click", () => hovered.current?.cell && onPick?.(hovered.current.cell));
    }
    draw();
    const observer = new ResizeObserver(() => plot.width !== box.current?.clientWidth && box.current && plot.setSize({ width: box.current.clientWidth, height }));
    observer.observe(box.current);
    addEventListener("theme", draw);
    return () => (observer.disconnect(), removeEventListener("theme", draw), plot.destroy());
  }, [source]);
  const side = tip && (tip.left > tip.width / 2 ? { right: `${tip.width - tip.left + 12}px` } : { left: `${tip.left + 12}px` });
  return html`
    <div class="chart" role="img" aria-label=${label} style=${{ height: `${height}px` }} onMouseLeave=${() => setTip(null)}>
      <div ref=${box} />
      ${tip && html`<div class="tip" style=${{ top: `${tip.top}px`, ...side }}>${tip.text}</div>`}
    </div>`;
}

export const Legend = ({ entries }) => html`
  <ul class="legend">
    ${entries.map(({ label, color, href }) => html`
      <li><i style=${{ background: `var(--${color})` }} />${href ? html`<a href=${href}>${label}</a>` : label}</li>`)}
  </ul>`;
