"""From plans and timings to DOT, SVG, plots, HTML and the widget."""
