"""A step: all the graphs that one call runs, in order. A capture is the step with one graph."""
