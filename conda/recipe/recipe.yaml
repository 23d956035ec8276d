# For rattler-build. docs/install.md has the commands for each variant.
context:
  version: ${{ env.get("WHOLESTORE_VERSION") }}
  cuda: ${{ cuda_compiler_version != "None" }}
  flavour: ${{ "cpu" if cuda_compiler_version == "None" else "cuda" ~ (cuda_compiler_version | split(".") | first) }}
  rapids: 26.10.*

package:
  name: wholestore
  version: ${{ version }}

source:
  path: ../..

build:
  number: 0
  string: ${{ flavour }}_py${{ python | version_to_buildstring }}_h${{ hash }}_0
  skip: not linux
  script:
    - export WHOLESTORE_CUDA=${{ 1 if cuda else 0 }}
    - export WHOLESTORE_HEADERS=$PREFIX:$PREFIX/targets/${{ "sbsa" if aarch64 else "x86_64" }}-linux
    - $PYTHON -m pip install . --no-deps --no-build-isolation --verbose
  python:
    entry_points:
      - wholestore = wholestore.apps.cli.main:main

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake >=4.0
    - ninja
    - if: cuda
      then: ${{ compiler("cuda") }}
    - if: build_platform != target_platform
      then:
        - cross-python_${{ target_platform }}
        - cython >=3.1
        - python
  host:
    - cython >=3.1
    - pip
    - python
    - scikit-build-core >=1.0
    - setuptools >=77
    - if: cuda
      then:
        - cuda-cudart-static
        - cuda-version ${{ cuda_compiler_version }}.*
        - libcurand-dev
        - libraft-headers-only ${{ rapids }}
        - librmm ${{ rapids }}
  run:
    - beautifulsoup4 >=4.12
    - clevercsv >=0.8.2
    - cloudpickle >=3
    - numpy >=1.26
    - pyarrow >=16
    - python
    - pytorch >=2.11,<2.15
    - safetensors >=0.5
    - scipy >=1.13
    - tqdm >=4.66
    - if: cuda
      then: rmm ${{ rapids }}
  run_constraints:
    - pytorch_geometric >=2.6
  ignore_run_exports:
    from_package: # only their headers are used
      - libcurand-dev
      - libraft-headers-only
      - librmm

tests:
  - script: wholestore doctor | grep "chunked on cpu *works"

about:
  summary: Embedding tables, features and graphs held across the GPUs and hosts of a PyTorch job
  license: Apache-2.0
  license_file: LICENSE
