# Save as .github/workflows/tests.yml. Replace OWNER with the owner of crashsite's repository.
name: Tests

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install the project
        run: python -m pip install . pytest
      - id: tests
        uses: OWNER/crashsite@main
        with:
          run: python -m pytest --junitxml=junit.xml
          timeout: 600
      - if: ${{ !cancelled() && steps.tests.outputs.report }}
        uses: actions/upload-artifact@v4
        with:
          name: crashes-${{ github.job }}-${{ strategy.job-index }}
          path: ${{ steps.tests.outputs.report }}
