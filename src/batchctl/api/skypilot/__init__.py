"""`jobs.v1.JobsService`: SkyPilot's wire protocol, over the same jobs. docs/skypilot.md has the differences."""
