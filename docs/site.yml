# `make docs` copies this file to build/, beside a copy of the pages and of the files that they link to.
site_name: torchcal
site_description: Fit scientific models to measurements, with honest uncertainty
docs_dir: pages
site_dir: site
use_directory_urls: false # so that the pages also open straight from disk

theme:
  font: false # which would be fetched from another site
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^(record|from_record|extra_repr|[gs]et_extra_state)$"]
            inherited_members: [converged, save, load]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Start:
      - docs/installation.md
      - docs/fit.md
      - docs/tutorials/first-fit.md
      - docs/tutorials/error-models.md
      - docs/tables.md
      - docs/recipes.md
  - Coming from:
      - curve_fit or lmfit: docs/from-curve-fit.md
      - Stan or NumPyro: docs/from-stan.md
      - mgcv: docs/from-mgcv.md
      - rxmc: docs/rxmc.md
  - Models and errors:
      - docs/problems.md
      - docs/inference.md
      - docs/checking.md
      - docs/beyond-gaussian.md
      - docs/odes.md
      - docs/recurrences.md
      - docs/simulators.md
      - docs/command-line.md
  - Pyro and PyTorch:
      - docs/pyro.md
      - docs/tutorials/pyro-program.md
      - docs/modules.md
      - docs/gpu.md
  - Regression:
      - docs/smoothing.md
      - docs/formulas.md
      - docs/families.md
      - docs/transformation.md
      - docs/conditional-covariance.md
  - Nuclear reactions:
      - docs/optical-model.md
      - docs/global-potentials.md
      - docs/direct-reactions.md
      - docs/exfor.md
  - docs/cryoem.md
  - About:
      - docs/limits.md
      - docs/calibration.md
      - docs/benchmarks.md
      - docs/formats.md
      - docs/architecture.md
      - CHANGELOG.md
  - Reference:
      - docs/api.md
      - docs/reference/torchcal.md
      - docs/reference/terms.md
      - docs/reference/checking.md
      - docs/reference/regression.md
      - docs/reference/reactions.md
      - docs/reference/cryoem.md
      - docs/reference/ops.md
