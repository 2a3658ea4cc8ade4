"""A plan's graph as a still picture."""

import base64

from IPython.display import HTML

from explorer.plan import Plan


def picture(plan: Plan, *, graph: str) -> HTML:
    """One graph of `plan` as an image that outlasts the kernel.

    JupyterLab distrusts a notebook that was saved half run. It then hides an SVG output, but shows an `<img>`.
    """
    svg = base64.b64encode(plan.to_svg(graph=graph).encode()).decode()
    return HTML(f'<div><img alt="The {graph} graph and its partitions" src="data:image/svg+xml;base64,{svg}"></div>')
