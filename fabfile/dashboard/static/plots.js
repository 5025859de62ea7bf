// A run's three charts: results, curves and the timeline.

import { Chart, Legend, seriesColor } from "./chart.js";
import { amend, count, duration, go, html, linkHere, plural, show, usePoll } from "./core.js";
import { Card, Choice, Empty, Panel } from "./parts.js";

const openCell = (cell) => go({ cell });

export function ResultPlot({ route, seconds }) {
  const { run, x, y, by, where, find } = route;
  const poll = usePoll("plot", { run, x, y, by, where, find }, seconds), plot = poll.data;
  const choose = (key) => (value) => amend({ x: plot.x, y: plot.y, by: plot.by ?? "none", [key]: value || "none" });
  const tools = plot?.y && html`
    <${Choice} label="Plot" value=${plot.y} options=${plot.fields} onChange=${choose("y")} />
    <${Choice} label="against" value=${plot.x} options=${plot.keys} onChange=${choose("x")} />
    <${Choice} label="for each" value=${plot.by} options=${plot.keys} none="–" onChange=${choose("by")} />`;
  return html`<${Card} title="Results" tools=${tools}><${Panel} poll=${poll}>${resultChart}<//><//>`;
}

function resultChart(plot) {
  if (!plot.count) {
    return html`<${Empty} title="Nothing to plot yet">Each cell that ends well and meets the filter becomes a point here.<//>`;
  }
  const name = (key) => [...plot.keys, ...plot.fields].find((each) => each.key === key).label;
  const series = plot.series.map((each, at) => ({ ...each, color: seriesColor(at), label: plot.by ? `${name(plot.by)} = ${each.label}` : "" }));
  const spec = {
    x: { label: name(plot.x), log: plot.x_log, names: plot.names },
    y: { label: name(plot.y), log: plot.y_log },
    lines: series.filter((each) => each.means.length).map(({ color, means, label }) => ({ color, points: means, label: `Mean ${label && "of " + label}` })),
    dots: series.flatMap(({ color, dots }) => dots.map(([x, y, cell]) => ({ x, y, cell, color }))),
  };
  const describe = (mark) => `${mark.cell ?? mark.label}\n${spec.x.label} = ${plot.names?.[mark.x] ?? show(mark.x)}, ${spec.y.label} = ${show(mark.y)}`;
  const notes = [
    spec.dots.length < plot.count ? `${count(spec.dots.length)} dots stand for ${plural(plot.count, "cell")}.` : `${plural(plot.count, "cell")}.`,
    spec.lines.length > 0 && "Lines join the means.",
    plot.failed > 0 && `Not shown: ${count(plot.failed)} failed.`,
    plot.missing > 0 && `Not shown: ${count(plot.missing)} without a finite number.`,
  ];
  return html`
    <${Chart} spec=${spec} source=${plot} height=${230} label="${spec.y.label} against ${spec.x.label}" describe=${describe} onPick=${openCell} />
    <footer>${plot.by && html`<${Legend} entries=${series} />`}<span class="note">${notes.filter(Boolean).join(" ")}</span></footer>`;
}

export function CurveChart({ curves, height, onPick }) {
  const lines = curves.series.map(({ cell, points }, at) => ({ cell, points, color: seriesColor(at) }));
  const spec = { x: { label: curves.step }, y: { label: curves.metric, log: curves.log }, lines };
  const describe = (mark) => `${mark.cell}\n${curves.step} = ${show(mark.x)}, ${curves.metric} = ${show(mark.y)}`;
  return html`<${Chart} spec=${spec} source=${curves} height=${height} label="${curves.metric} by ${curves.step}" describe=${describe} onPick=${onPick} />`;
}

export const MetricChoice = ({ curves }) => curves?.metric && html`
  <${Choice} label="Metric" value=${curves.metric} options=${curves.metrics.map((key) => ({ key, label: key }))} onChange=${(metric) => amend({ metric })} />`;

export function Curves({ route, seconds }) {
  const poll = usePoll("curves", { run: route.run, metric: route.metric }, seconds);
  const chart = (curves) => curves.series.length
    ? html`
      <${CurveChart} curves=${curves} height=${230} onPick=${openCell} />
      <footer><${Legend} entries=${curves.series.map(({ cell }, at) => ({ label: cell, color: seriesColor(at), href: linkHere({ cell }) }))} /></footer>`
    : html`<${Empty} title="No curves">Cells that print JSON lines as they go, such as <code>{"step": 3, "loss": 0.4}</code>, are drawn here.<//>`;
  const running = poll.data?.is_live;
  const note = poll.data?.series.length > 0 && (running ? "the oldest running cells" : "the last cells to end");
  return html`<${Card} title=${running ? "Live curves" : "Curves"} note=${note} tools=${html`<${MetricChoice} curves=${poll.data} />`}><${Panel} poll=${poll}>${chart}<//><//>`;
}

export function Timeline({ route, seconds }) {
  const poll = usePoll("timeline", { run: route.run }, seconds);
  const states = [...new Set(poll.data?.bars.map((bar) => bar[3]))].sort();
  function chart(timeline) {
    if (!timeline.bars.length) return html`<${Empty} title="No cell has started">Each cell becomes a bar on its node's slot.<//>`;
    const bars = timeline.bars.map(([lane, start, end, color, cell]) => ({ lane, start, end, color, cell }));
    const spec = { x: { time: true, range: timeline.span }, y: { names: timeline.lanes }, bars };
    const describe = (bar) => `${bar.cell ?? timeline.lanes[bar.lane]}\n${bar.color}, ${duration(bar.end - bar.start)}`;
    const height = 34 + Math.max(40, Math.min(360, 16 * timeline.lanes.length));
    return html`<${Chart} spec=${spec} source=${timeline} height=${height} label="Cells over time, by node" describe=${describe} onPick=${openCell} />`;
  }
  const legend = html`<${Legend} entries=${states.map((state) => ({ label: state, color: state }))} />`;
  return html`<${Card} title="Timeline" note=${poll.data?.merged && "neighbouring cells are merged"} tools=${legend}><${Panel} poll=${poll}>${chart}<//><//>`;
}
