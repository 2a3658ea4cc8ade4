# The GPU set-up, for Linux with an NVIDIA driver. From a clone:
#   conda env create -f environment.yml && conda activate fusion-explorer
name: fusion-explorer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12  # the only supported Python that nvFuser has a wheel for
  - pip
  - anywidget>=0.9
  - cloudpickle>=3
  - ipywidgets>=8.1
  - jupyterlab>=4
  - loky>=3.5
  - matplotlib-base>=3.8
  - numpy>=1.26
  - pygments>=2.17
  - pygraphviz>=2.0
  - python-graphviz>=0.20
  - pip:
      # torch comes from pip, because nvFuser's wheel is built against that build.
      - .[nvfuser,models]
