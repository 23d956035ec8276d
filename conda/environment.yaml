# For work on the CPU backend. CONTRIBUTING.md shows its use.
name: wholestore
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  # The build
  - cmake>=4.0
  - cython>=3.1
  - gxx=14
  - make
  - ninja
  - scikit-build-core>=1.0
  - setuptools>=77
  # The package and its extras
  - beautifulsoup4>=4.12
  - clevercsv>=0.8.2
  - cloudpickle>=3
  - distributed
  - matplotlib-base>=3.7
  - numpy>=1.26
  - pyarrow>=16
  - pytorch-cpu>=2.11,<2.15
  - pytorch_geometric>=2.6
  - safetensors>=0.5
  - scipy>=1.13
  - tqdm>=4.66
  # The tests
  - hypothesis
  - ipykernel
  - mpi4py
  - mpich
  - psutil
  - pytest
  - pytest-mpi
  - pytest-timeout
