# The GPU set-up, for Linux with an NVIDIA driver. From a clone:
#   conda env create -f environment.yml && conda activate fusion-explorer
name: fusion-explorer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12  # the only supported Python that nvFuser has a wheel for
  - pip
  # What pygraphviz links to.
  - libexpat
  - libglib
  - xorg-libx11
  - xorg-libxext
  - xorg-libxrender
  # Every Python package comes from pip. nvFuser needs pip's torch, which loads the system's libstdc++,
  # and conda's builds of matplotlib and others fail to import beside that.
  - pip:
      - .[nvfuser,models]
