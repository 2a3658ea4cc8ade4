"""From plans and timings to DOT, plots, HTML and the widget."""
