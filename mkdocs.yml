site_name: Karush
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
extra_css: [style.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}
            heading_level: 3
            merge_init_into_class: true
            show_root_toc_entry: false
            show_source: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Getting started: index.md
  - Constrained classifiers:
      - rates/fair-classifier.md
      - rates/tutorial.md
      - rates/language.md
      - rates/assurance.md
      - rates/certificates.md
      - rates/trees.md
      - rates/own-models.md
      - rates/choosing.md
      - rates/audit.md
  - Optimisation layers:
      - nodes/tutorial.md
      - nodes/mpc.md
      - nodes/qp.md
      - nodes/convex.md
      - nodes/gallery.md
      - nodes/decision-focused.md
      - nodes/equations.md
      - nodes/solvers.md
  - Flows and GLMs:
      - diglm/tutorial.md
      - diglm/intervals.md
      - diglm/arrays.md
      - diglm/synthetic-data.md
      - diglm/flows.md
      - diglm/families.md
      - diglm/pricing.md
      - diglm/density.md
  - Tables:
      - tables/command-line.md
      - tables/estimators.md
      - tables/reports.md
      - tables/reading.md
  - Scaling up:
      - scale/large-data.md
      - scale/workers.md
      - scale/devices.md
      - scale/serving.md
  - Extending:
      - plugins/writing.md
      - plugins/rates.md
      - plugins/nodes.md
      - plugins/node-solvers.md
      - plugins/models.md
      - plugins/flows.md
      - plugins/links.md
      - plugins/backends.md
      - plugins/toolkit.md
      - plugins/dataset.md
      - plugins/composing.md
      - architecture.md
  - Reference:
      - reference/glossary.md
      - reference/coming-from.md
      - reference/api.md
      - reference/performance.md
      - reference/quality.md
      - reference/limits.md
      - reference/file-format.md
  - contributing.md
  - changelog.md
