# Merge into .gitlab-ci.yml. Replace OWNER with the owner of crashsite's repository.
variables:
  CRASHSITE_SOURCE: git+https://github.com/OWNER/crashsite

.crashsite:
  image: python:3.13
  before_script:
    # In an environment of its own, so that the project's packages stay as they are.
    - tool=$(mktemp -d)
    - python -m venv --without-pip "$tool"
    - python -m pip --python "$tool" install --quiet "$CRASHSITE_SOURCE"
    - export PATH="$PATH:$tool/bin"

test:
  extends: .crashsite
  rules:
    - if: $CI_PIPELINE_SOURCE != "schedule"
  script:
    - python -m pip install . pytest
    - status=0
    - crashsite run --timeout 600 -- python -m pytest --junitxml=junit.xml || status=$?
    - crashsite report .crashsite/run > issue.md
    - exit "$status"
  artifacts:
    when: always
    paths: [issue.md]
    reports:
      junit: junit.xml

# It needs a pipeline schedule, and a masked variable GITLAB_TOKEN with the scope read_api.
crash-sweep:
  extends: .crashsite
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  cache:
    key: crashsite
    paths: [.crashsite]
    when: always
  script:
    - crashsite sweep "gitlab:$CI_PROJECT_PATH" --api-url "$CI_API_V4_URL" --since 7d
    - crashsite report --html crashes.html
  artifacts:
    expose_as: crashes
    paths: [crashes.html]
