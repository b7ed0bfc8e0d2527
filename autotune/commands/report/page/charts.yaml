# Vega-Lite specifications. Each draws the data set `rows`, so users' text is never a part of a specification.
# Text and lines take the page's colour, and the other colours read on both light and dark.
config:
  font: system-ui, sans-serif
  background: null
  padding: 2
  view: {stroke: null}
  axis: {domain: false, ticks: false, labelPadding: 6, labelColor: currentColor, labelOpacity: 0.75, labelFontSize: 11,
         titleColor: currentColor, titleOpacity: 0.75, titleFontWeight: 400, titleFontSize: 11, titlePadding: 8,
         gridColor: currentColor, gridOpacity: 0.09, labelOverlap: greedy, labelFlush: false, labelSeparation: 6}
  legend: {orient: top, labelColor: currentColor, labelFontSize: 12, symbolOpacity: 1, symbolStrokeWidth: 0, offset: 8}
  header: {labelColor: currentColor}
  title: {anchor: start, fontSize: 15, subtitleColor: "#667085", subtitlePadding: 6, offset: 14}
  text: {color: currentColor, fontSize: 10.5}
  rule: {color: currentColor}
  range: {category: ["#14b8a6", "#8b5cf6", "#e0569b", "#84a61a", "#ef6a4c", "#3b82f6", "#f59e0b", "#7c8aa0"]}

# Only for the image. The page draws these bars in its list, in the same colours.
speedups:
  data: {name: rows}
  transform: [{calculate: "format(datum.speedup, datum.speedup < 10 ? '.2f' : '.0f') + '×'", as: text}]
  facet:
    row:
      field: op
      sort: null
      title: null
      header: {labelOrient: top, labelAnchor: start, labelFontSize: 13, labelFontWeight: 600, labelPadding: 6}
  resolve: {scale: {y: independent}}
  spacing: 14
  spec:
    width: 560
    height: {step: 11, for: offset}
    layer:
      - mark: {type: bar, cornerRadius: 2}
        encoding:
          <<: &place
            y:
              field: id
              type: nominal
              sort: null
              title: null
              scale: {paddingInner: 0.25}
              axis: {labelLimit: 0, minExtent: 190, labelOpacity: 1, labelOverlap: false}
            yOffset: {field: baseline, sort: &baselines [eager PyTorch, torch.compile, default config], scale: {paddingInner: 0.1}}
            x: &speedup
              field: speedup
              type: quantitative
              title: speed-up (log scale)
              scale: {type: log, nice: false, padding: 40}
              axis: &ratios {values: [0.01, 0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100, 1000], labelExpr: "datum.value + '×'"}
          x2: {datum: 1}
          color: &baseline
            field: baseline
            legend: null
            scale: {domain: *baselines, range: ["#3b82f6", "#f59e0b", "#98a2b3"]}
      - mark: {type: rule, opacity: 0.5}
        encoding: {x: {datum: 1}}
      - mark: {type: text, align: {expr: "datum.speedup < 1 ? 'right' : 'left'"}, dx: {expr: "datum.speedup < 1 ? -4 : 4"}}
        encoding: {<<: *place, text: {field: text}}

distribution:
  height: 150
  data: {name: rows}
  layer:
    - transform:
        - window: [{op: cume_dist, as: share}]
          sort: [{field: speedup, order: descending}]
          groupby: [baseline]
      mark: {type: line, interpolate: step-before, strokeWidth: 2}
      encoding:
        x: {<<: *speedup, scale: {type: log, nice: false, padding: 12}}
        y: {field: share, type: quantitative, title: workloads with at least this, axis: {format: "%", tickCount: 4}}
        color: *baseline
    - data: {values: [{}]}
      mark: {type: rule, opacity: 0.5}
      encoding: {x: {datum: 1}}

# Both the roofline and its twin by size. The script names the axes, and gives the ceiling as the data set `roof`.
ceiling:
  height: 290
  encoding:
    x: {field: x, type: quantitative, scale: {type: log, nice: false}, axis: {}}
    y: {field: y, type: quantitative, scale: {type: log, nice: false}, axis: {format: ",~r"}}
  layer:
    - data: {name: roof}
      mark: {type: line, color: currentColor, opacity: 0.6, strokeWidth: 1.5}
    - data: {name: roof}
      transform: [{filter: datum.text}]
      mark: {type: text, align: right, dy: -8}
      encoding: {text: {field: text}}
    - data: {name: rows}
      mark: {type: circle, size: 70, opacity: 0.75, cursor: pointer}
      encoding:
        color: {field: colour, scale: null}
        tooltip: [{field: op}, {field: id, title: workload}, {field: rate}]

progress:
  height: 210
  data: {name: rows}
  encoding:
    x: {field: trial, type: quantitative, scale: {nice: false, padding: 8, zero: false}, axis: {grid: false, tickMinStep: 1, format: d}}
  layer:
    - transform: [{window: [{op: min, field: time, as: best}], sort: [{field: trial}]}]
      mark: {type: line, interpolate: step-after, color: currentColor, strokeWidth: 1.5}
      encoding: {y: {field: best, type: quantitative}}
    - mark: {type: circle, size: 46, opacity: 0.8}
      encoding:
        y: {field: time, type: quantitative, title: µs (log scale), scale: {type: log, nice: false, padding: 10}, axis: {tickCount: 5, format: ",~r"}}
        color: {field: colour, scale: null}
        tooltip: [{field: trial}, {field: time, title: µs, format: ",.3~f"}, {field: config}]
