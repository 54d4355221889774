"""The kinds of work that consist of jobs: pipelines, pools, services, executors and schedules."""
