site_name: batchctl
site_dir: dist/site
use_directory_urls: false # So that the site also works from the file system.
hooks: [scripts/mkdocs_hooks.py]

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from another site.
extra_css: [tables.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - tutorial.md
  - Run jobs:
      - guides/many-inputs.md
      - guides/sweeps.md
      - guides/resources.md
      - guides/job-files.md
      - guides/containers.md
  - Watch and fix them:
      - guides/failures.md
      - guides/exec.md
      - guides/usage.md
      - guides/notices.md
  - Move code and data:
      - guides/uploads.md
      - guides/buckets.md
      - guides/artifacts.md
  - Automate work:
      - guides/pipelines.md
      - guides/schedules.md
      - guides/pools.md
      - guides/services.md
  - Run large and long jobs:
      - guides/gangs.md
      - guides/long-jobs.md
      - guides/shares.md
  - Call it from a program:
      - guides/scripts.md
      - guides/python.md
      - guides/functions.md
      - guides/grpc.md
      - guides/calling-services.md
  - Come from another system:
      - guides/coming-from.md
      - guides/slurm.md
      - guides/cloud-batch.md
  - Operate a server:
      - guides/server.md
      - guides/team.md
      - guides/access.md
      - guides/limits.md
      - guides/backups.md
      - guides/cluster.md
  - Concepts:
      - concepts/jobs.md
      - concepts/tasks.md
      - concepts/outputs.md
      - concepts/scheduling.md
      - concepts/users.md
      - concepts/durability.md
  - Reference:
      - reference/commands.md
      - reference/cli.md
      - reference/inputs.md
      - reference/sweeps.md
      - reference/job-files.md
      - reference/cloud-batch-files.md
      - reference/skypilot-files.md
      - reference/environment.md
      - reference/gpus.md
      - reference/containers.md
      - reference/artifacts.md
      - reference/pools.md
      - reference/services.md
      - reference/sdk.md
      - reference/grpc.md
      - reference/api.md
      - reference/events.md
      - reference/notices.md
      - reference/skypilot-protocol.md
      - reference/cloud-batch-service.md
      - reference/settings.md
      - reference/limits.md
      - reference/dashboard.md
      - reference/metrics.md
      - reference/home.md
  - Project:
      - reference/compatibility.md
      - reference/benchmarks.md
      - reference/reliability.md
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md
      - concepts/architecture.md
