version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
  ignore_only:
    # SkyPilot fixes the package name, and Python needs the directory.
    PACKAGE_DIRECTORY_MATCH:
      - proto/batchctl/jobs/v1/jobs.proto
breaking:
  # The strictest: programs import the stubs by the names of their files.
  use:
    - FILE
