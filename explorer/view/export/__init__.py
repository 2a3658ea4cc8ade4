"""Plans as files: JSON, DOT, SVG and the saved page."""
